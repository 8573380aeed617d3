"""Fitted models: the calls that they share, and their plots."""
