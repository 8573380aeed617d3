"""Optimisers. They depend on no engine and no model."""
