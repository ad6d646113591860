"""One file per algorithm: its coefficients, its rule, and the function that declares its options."""

# `optim` builds other systems' variants, and its own passes, out of these.
from . import adabound, adadelta, adam, bookkeeping, epsilon, rmsprop, sgd

__all__ = ["adabound", "adadelta", "adam", "bookkeeping", "epsilon", "rmsprop", "sgd"]
