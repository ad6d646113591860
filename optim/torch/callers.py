"""Recognises calls from those of torch's tools that give an optimizer no other sign of what they want.

Only the checkpoint's probe is known by private names. tests/test_torch_callers.py fails if any name changes.
"""

import sys
from types import FrameType
from typing import Any

_PROBE = ("torch.distributed.checkpoint.state_dict", "_init_optim_state")


def _frame_of(module: str, function: str | None = None) -> FrameType | None:
    """Return the innermost call of this function, or of any in the module."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if function in (None, frame.f_code.co_name) and frame.f_globals.get("__name__") == module:
            break
        frame = frame.f_back
    return frame


def is_grad_scaler() -> bool:
    """Return whether `GradScaler.step` is about to step, or to skip without a word."""
    return _frame_of("torch.amp.grad_scaler", "step") is not None


def is_checkpoint_probe() -> bool:
    """Return whether `torch.distributed.checkpoint` is finding out which keys the state has.

    If there is none, it takes a step with a rate and gradients of 0.
    """
    return _frame_of(*_PROBE) is not None


def rates_before_probe() -> list[Any]:
    """Return each group's real rate, which that step has set aside, or nothing if they cannot be found."""
    frame = _frame_of(*_PROBE)
    return list(frame.f_locals.get("lrs", ())) if frame else []


def is_zero_on_several_ranks() -> bool:
    """Return whether `ZeroRedundancyOptimizer` is making the optimizer for one rank's share of a model."""
    frame = _frame_of("torch.distributed.optim.zero_redundancy_optimizer")
    return frame is not None and bool(frame.f_locals["self"].world_size > 1)


def clipping_limit() -> float | None:
    """Return the norm or the value that one of torch's functions is clipping to, or None if none is."""
    frame = _frame_of("torch.nn.utils.clip_grad")
    return float(frame.f_locals.get("max_norm", frame.f_locals.get("clip_value", 0))) if frame else None
