"""Differential equations that the user writes."""
