"""Exact reproductions of other systems' optimizers, and loading of the state that those systems saved."""

from .saved import load_state
from .systems import like

__all__ = ["like", "load_state"]
