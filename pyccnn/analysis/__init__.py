"""Equilibria, linearisations, metrics and quantiles."""
