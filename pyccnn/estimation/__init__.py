"""Linear estimators. They depend only on NumPy, SciPy and `pyccnn.data`."""
