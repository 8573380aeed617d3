"""Signals and records, independent of models and engines."""
