"""What algorithms know of a model, and the one simulation of a continuous system."""
