"""Julia processes, their protocol, and solvers. This package imports no model."""
