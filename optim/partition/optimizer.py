"""The `Partition` class."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NoReturn, Unpack

from .. import docstrings
from ..checkpoint.config import config_of, encoded, register
from ..groups import keyed_pairs
from ..holds import PartitionHold, is_owned
from ..optimizer import Optimizer, accumulator_of, assign, start_with, stepper_of
from ..options import OF_THE_WHOLE, GroupKey, OfPartition
from ..stepper import Stepper
from .settings import DEFAULTS, PartitionSettings

Parts = Mapping[Any, Optimizer] | Sequence[tuple[GroupKey, Optimizer]]


class Partition(Optimizer):
    """One optimizer that is made of several, such as Muon for the matrices and AdamW for the rest.

    The Partition owns the step count, the state, and the options `clip_norm`, `clip_value`, `loss_scale`,
    `skip_nonfinite` and `accumulate`. Its other options apply to each part that has left them at the default.
    Read and set a part's own options, such as `lr`, on `parts[key]`.

    Args:
        parts: The optimizers, by keys like those of `groups`. A path goes to the last key that matches it.

    Example:
        >>> from fusestep import optim
        >>> opt = optim.Partition({"*": optim.AdamW(3e-4), "*/weight": optim.Muon(0.02)}, clip_norm=1.0)
        >>> opt.parts["*"].lr = 1e-4
    """

    def __init__(self, parts: Parts, **options: Unpack[OfPartition]) -> None:
        if not (pairs := keyed_pairs(parts, Optimizer)):
            raise TypeError(
                f'parts must map patterns to optimizers, as in {{"*": optim.AdamW()}}, not {parts!r}'
            )
        for key, part in pairs:
            _check_part(key, part)
        for name in options.keys() - DEFAULTS.keys():
            if any(name in stepper_of(part).settings.as_given() for _, part in pairs):
                raise TypeError(f"{name} is an option of each part, not of the Partition")
        settings = PartitionSettings([(key, stepper_of(part).settings) for key, part in pairs], options)
        self._pairs = [(key, part) for key, part in pairs]
        self._by_key = MappingProxyType(dict(self._pairs))
        start_with(self, Stepper(settings))
        parts_once = dict.fromkeys(part for _, part in pairs)
        for part, part_settings in zip(parts_once, settings.parts(), strict=True):
            stepper_of(part).holders[:] = [PartitionHold(stepper_of(self), part_settings.prefix)]

    @property
    def parts(self) -> Mapping[GroupKey, Optimizer]:
        """Return the optimizers by their keys, to read or set their options."""
        return self._by_key

    @property
    def lr(self) -> float:
        _refuse("lr")

    @lr.setter
    def lr(self, value: Any) -> None:
        _refuse("lr")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in DEFAULTS:
            return assign(self, name, value)
        if any(name in stepper_of(part).settings.as_given() for _, part in vars(self).get("_pairs", ())):
            _refuse(name)
        super().__setattr__(name, value)

    def get_config(self) -> dict[str, Any]:
        """Return the class's name, the options, and each part's config.

        A part with several keys is spelt out at the first of them. The others hold that key's position.
        """
        parts = [part for _, part in self._pairs]
        listed = [
            [encoded(key), part.get_config() if parts.index(part) == place else parts.index(part)]
            for place, (key, part) in enumerate(self._pairs)
        ]
        config = config_of(Partition, "Partition", stepper_of(self).settings)
        return config | {"options": {"parts": listed, **config["options"]}}

    def __repr__(self) -> str:
        given = stepper_of(self).settings.as_given().items()
        changed = [f", {name}={value!r}" for name, value in given if value != DEFAULTS[name]]
        return f"{type(self).__name__}({dict(self._pairs)!r}{''.join(changed)})"

    def __getstate__(self) -> tuple[Any, ...]:
        options, state_dict, added_by_user = super().__getstate__()
        copies = {part: _unstarted_copy(part) for _, part in self._pairs}
        parts = [(key, copies[part]) for key, part in added_by_user.pop("_pairs")]
        del added_by_user["_by_key"]
        return options | {"parts": parts}, state_dict, added_by_user

    def _restore_options(self, options: Mapping[str, Any]) -> None:
        Partition.__init__(self, **options)


register(Partition, "Partition")
docstrings.add_options(Partition, DEFAULTS)


def _refuse(option: str) -> NoReturn:
    raise AttributeError(f"each part of a Partition has its own {option}; use opt.parts[key].{option}")


def _check_part(key: GroupKey, part: Optimizer) -> None:
    label = f"the part {key!r}"
    stepper = stepper_of(part)
    if isinstance(part, Partition):
        raise TypeError(f"{label} is a Partition itself; list its keys here instead")
    if type(part).step is not Optimizer.step:
        raise TypeError(f"{label} has a step of its own, which a Partition would not call")
    if stepper.state.entries or accumulator_of(part).gradients or is_owned(stepper):
        raise ValueError(
            f"{label} has state, is sharded or is a part already, but a Partition starts afresh; "
            "pass a new one"
        )
    for name in OF_THE_WHOLE:
        if stepper.settings.values[name] != DEFAULTS[name]:
            raise ValueError(f"{label} has {name}, which belongs to the whole; pass it to the Partition")


def _unstarted_copy(part: Optimizer) -> Optimizer:
    copy = type(part).__new__(type(part))
    vars(copy).update(vars(part))
    Optimizer.__init__(copy, **stepper_of(part).settings.as_given())
    return copy
