"""Warnings that point at the user's own line, however deep in fusestep they start."""

import sys
import warnings


def warn_user(message: str, category: type[Warning] = UserWarning) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("fusestep.kernels", "fusestep.optim")
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
