"""The training loop, and the parts of training that models share."""
