"""Several algorithms as one optimizer, each for some of the paths."""
