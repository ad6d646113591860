"""New optimizers from a config or a checkpoint."""

import contextlib
from collections.abc import Mapping
from typing import Any

from . import checkpoint
from .config import is_ours, parse
from .optimizer import Optimizer
from .settings import Rate


def from_config(config: Mapping[str, Any], *, lr: Rate | None = None, groups: Any = None) -> Optimizer:
    """A new optimizer from `get_config()`. It holds no functions: `lr` and `groups` replace its own."""
    cls, options = parse(config, lr, groups)
    if is_ours(cls.__init__):
        optimizer: Optimizer = cls(**options)
        return optimizer
    # A config holds what a user's `__init__` passed on, which need not be what it was given.
    optimizer = _any_instance(cls, options)
    Optimizer.__init__(optimizer, **options)
    return optimizer


def _any_instance(cls: type[Optimizer], options: Mapping[str, Any]) -> Optimizer:
    """Through its own `__init__` if possible, for the attributes that it sets."""
    for arguments in (options, {}):
        with contextlib.suppress(TypeError, ValueError):
            return cls(**arguments)
    return cls.__new__(cls)


def load(file: checkpoint.File, *, lr: Rate | None = None, groups: Any = None) -> Optimizer:
    """The optimizer that `save` wrote. If it had a rate function of your own, pass `lr` or `groups` again."""
    try:
        saved_config, state_dict = checkpoint.read(file)
        optimizer = from_config(saved_config, lr=lr, groups=groups)
        optimizer._restore(state_dict, copy=False)
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"cannot load {file}: {error}") from None
    return optimizer
