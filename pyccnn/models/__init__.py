"""One package for each model, with all code that is particular to it."""
