"""Functions that build a new optimizer from a config or a checkpoint."""

import inspect
from collections.abc import Mapping
from typing import Any

from .checkpoint import file as checkpoint, state_dicts
from .checkpoint.config import is_ours, parse
from .optimizer import Optimizer, accumulator_of, declaration_of, stepper_of
from .options import Rate
from .subclasses import has_methods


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
    if is_ours(cls.__init__):
        optimizer: Optimizer = cls(**options)
        return optimizer
    arguments = inspect.signature(cls).parameters
    known = declaration_of(cls).defaults
    # The other arguments of the subclass are for its `__init__` alone.
    saved = {name: value for name, value in options.items() if name in known or name not in arguments}
    try:
        optimizer = _constructed(cls, options)
    except TypeError as error:
        if has_methods(cls):
            raise TypeError(
                f"{cls.__name__}.__init__ cannot run with the saved options alone ({error}); "
                "pass its other arguments as keywords"
            ) from None
        optimizer = cls.__new__(cls)  # No code of the class could miss what its `__init__` sets.
    else:
        saved = stepper_of(optimizer).settings.as_given() | saved
    Optimizer.__init__(optimizer, **saved)  # Its `__init__` may have transformed the saved options again.
    return optimizer


def _constructed(cls: type[Optimizer], options: Mapping[str, Any]) -> Optimizer:
    """Run a subclass's `__init__` with all the options, or else with those that it names."""
    try:
        return cls(**options)
    except TypeError:
        arguments = inspect.signature(cls).parameters
        return cls(**{name: value for name, value in options.items() if name in arguments})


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
