"""Expressions that a user's functions build, and the terms that they can contain."""
