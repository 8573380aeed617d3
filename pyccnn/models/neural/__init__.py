"""The Continuous CNN and the neural ODE."""
