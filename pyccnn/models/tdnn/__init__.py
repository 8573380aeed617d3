"""The time-delay neural network."""
