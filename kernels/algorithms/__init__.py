"""One file per algorithm: its coefficients, its rule, and the function that declares its options."""

# `optim` uses these modules to build other libraries' versions of the algorithms, and its own passes.
from . import adabound, adadelta, adam, bookkeeping, epsilon, rmsprop, sgd

__all__ = ["adabound", "adadelta", "adam", "bookkeeping", "epsilon", "rmsprop", "sgd"]
