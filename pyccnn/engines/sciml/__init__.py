"""The SciML engine: the Julia package in this process, with DifferentialEquations."""
