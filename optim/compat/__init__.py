"""Other systems' optimizers, number for number, and taking over the state that they saved."""

from .saved import load_state
from .systems import like

__all__ = ["like", "load_state"]
