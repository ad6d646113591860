"""Functions that build a new optimizer from a config or a checkpoint."""

from collections.abc import Mapping
from typing import Any

from ..kernels.interface import warn_user
from .checkpoint import file as checkpoint, state_dicts
from .checkpoint.config import is_ours, parse
from .optimizer import Optimizer, accumulator_of, stepper_of
from .options import Rate


def from_config(
    config: Mapping[str, Any], *, lr: Rate | None = None, groups: Any = None, **others: Any
) -> Optimizer:
    """Return a new optimizer, with no state, from the result of `get_config()`.

    Any option that is passed here replaces the config's. A config cannot hold functions, so pass those again.

    Args:
        config: The result of `get_config()`.
        lr: Another learning rate or schedule.
        groups: Other groups.

    Example:
        >>> from fusestep import optim
        >>> optim.from_config(optim.SGD(0.1, momentum=0.9).get_config(), lr=0.5)
        SGD(lr=0.5, momentum=0.9)
    """
    return _made(config, {"lr": lr, "groups": groups, **others}, is_saved=False)


def _made(config: Mapping[str, Any], replacements: Mapping[str, Any], is_saved: bool) -> Optimizer:
    cls, options = parse(config, replacements, lambda part: _made(part, {}, is_saved), is_saved)
    try:
        optimizer: Optimizer = cls(**options)
    except TypeError as error:
        if is_ours(cls.__init__):
            raise
        optimizer = cls.__new__(cls)
        Optimizer.__init__(optimizer, **options)
        warn_user(
            f"{cls.__name__}.__init__ does not take the saved options ({error}), so it was bypassed; "
            "set any attributes of your own again",
        )
    else:
        if not is_ours(cls.__init__):  # A subclass's __init__ may have transformed saved options again.
            Optimizer.__init__(optimizer, **stepper_of(optimizer).settings.as_given() | options)
    return optimizer


def load(file: checkpoint.File, *, lr: Rate | None = None, groups: Any = None, **others: Any) -> Optimizer:
    """Return the optimizer that `save` wrote, with its options, counts and state.

    Any option that is passed here replaces the file's. A file cannot hold functions, so pass those again.

    Args:
        file: The checkpoint's path.
        lr: Another learning rate or schedule.
        groups: Other groups.

    Example:
        >>> from fusestep import optim
        >>> optim.SGD(0.1).save("opt.safetensors")
        >>> optim.load("opt.safetensors")
        SGD(lr=0.1)
    """
    try:
        config, state_dict, is_intact = checkpoint.read(file)
        optimizer = _made(config, {"lr": lr, "groups": groups, **others}, is_saved=True)
        state_dicts.load(accumulator_of(optimizer), state_dict, copy=False, has_the_options=True)
        if not is_intact:  # This is checked last, since the other errors say more about what is wrong.
            raise ValueError("it is damaged, or has been edited: its checksum does not match")
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"cannot load {file}: {error}") from None
    return optimizer
