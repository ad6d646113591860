"""The `Partition` class."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NoReturn, Unpack

from .. import docstrings
from ..checkpoint.config import config_of, encoded, register
from ..groups import keyed_pairs
from ..optimizer import Optimizer, stepper_of, take_over
from ..options import OF_THE_WHOLE, GroupKey, OfPartition
from ..stepper import Stepper
from .settings import DEFAULTS, PartitionSettings, shared_options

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
        self._pairs, self._stepper = (
            [(key, part) for key, part in pairs],
            Stepper(settings, 0.0, ()),
        )
        for part, prefix in self._prefixes().items():
            stepper_of(part).join(self._stepper, prefix)
            self._stepper.silenced |= stepper_of(part).silenced

    @property
    def parts(self) -> Mapping[GroupKey, Optimizer]:
        """Return the optimizers by their keys, to read or set their options."""
        views = {part: self._view_of(part, prefix) for part, prefix in self._prefixes().items()}
        return MappingProxyType({key: views[part] for key, part in self._pairs})

    def _prefixes(self) -> dict[Optimizer, str]:
        parts = zip(
            dict.fromkeys(part for _, part in self._pairs), self._stepper.settings.parts(), strict=True
        )
        return {part: own.prefix for part, own in parts}

    def _view_of(self, part: Optimizer, prefix: str) -> Optimizer:
        """Return the part, or if it answers for another Partition, a stand-in that shares its options."""
        if stepper_of(part).whole() is self._stepper:
            return part
        view = type(part).__new__(type(part))
        vars(view).update(vars(part), _stepper=Stepper(stepper_of(part).settings, 0.0, ()))
        stepper_of(view).join(self._stepper, prefix)
        return view

    @property
    def lr(self) -> float:
        _refuse("lr")

    @lr.setter
    def lr(self, value: Any) -> None:
        _refuse("lr")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in DEFAULTS:
            return self._stepper.assign(name, value)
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
        config = config_of(Partition, "Partition", self._stepper.settings)
        return config | {"options": {"parts": listed, **config["options"]}}

    def __repr__(self) -> str:
        given = self._stepper.settings.as_given().items()
        changed = [f", {name}={value!r}" for name, value in given if value != DEFAULTS[name]]
        return f"{type(self).__name__}({dict(self._pairs)!r}{''.join(changed)})"

    def __getstate__(self) -> tuple[Any, ...]:
        options, state_dict, added_by_user = super().__getstate__()
        copies = {part: _unstarted_copy(part) for _, part in self._pairs}
        parts = [(key, copies[part]) for key, part in added_by_user.pop("_pairs")]
        return options | {"parts": parts}, state_dict, added_by_user

    def __setstate__(self, saved: tuple[Any, ...]) -> None:
        options, state_dict, added_by_user = saved
        Partition.__init__(self, **options)
        take_over(self, state_dict)
        vars(self).update(added_by_user)


register(Partition, "Partition")
docstrings.add_options(Partition, DEFAULTS)


def _refuse(option: str) -> NoReturn:
    raise AttributeError(f"each part of a Partition has its own {option}; use opt.parts[key].{option}")


def _check_part(key: GroupKey, part: Optimizer) -> None:
    label, stepper = f"the part {key!r}", stepper_of(part)
    if isinstance(part, Partition):
        raise TypeError(f"{label} is a Partition itself; list its keys here instead")
    if type(part).step is not Optimizer.step:
        raise TypeError(f"{label} has a step of its own, which a Partition would not call")
    if stepper.state.entries or stepper.sums or stepper.shares is not None:
        raise ValueError(
            f"{label} has state or is sharded already, but a Partition starts afresh; pass a new one"
        )
    for name in shared_options(stepper.settings):
        if name in OF_THE_WHOLE and stepper.settings.values[name] != DEFAULTS[name]:
            raise ValueError(f"{label} has {name}, which belongs to the whole; pass it to the Partition")


def _unstarted_copy(part: Optimizer) -> Optimizer:
    copy = type(part).__new__(type(part))
    vars(copy).update(vars(part))
    Optimizer.__init__(copy, **stepper_of(part).settings.as_given())
    return copy
