"""The `averaged` block, which temporarily replaces the parameters with their averages."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..kernels.interface import (
    Buffer,
    StateBuilder,
    algorithms,
    describe,
    dtypes,
    signals_deferred,
    trees,
    validate,
)
from .settings import Settings
from .stepper import Stepper

Slots = Mapping[str, Any]


def needed_slots(settings: Settings) -> set[str]:
    """Return the names of the slots that `averaged` may read."""
    algorithms = [part.algorithm for part in settings.parts()]
    has_anchor = any(any(own.evaluation_slots.values()) for own in algorithms)
    return {name for own in algorithms for name in own.evaluation_slots} | (
        {"residual"} if has_anchor else set()
    )


def _is_due_to_average(part: Settings) -> bool:
    """Return whether these settings keep an average, even if no step has made one yet."""
    sources, options = part.algorithm.evaluation_slots, (part.values, *(own for _, own in part.groups))
    return any(name != "ema" or any(own.get("ema") is not None for own in options) for name in sources)


class Source(NamedTuple):
    """Where the value that takes a weight's place comes from."""

    slot: str
    pull: float | None = None  # With a pull, it is `weight + pull * (slot - weight)`, and not the slot.


class _Swapped(NamedTuple):
    path: str
    leaf: Any
    weight: Any
    spare: Any  # has the new value before the swap, and the weight's own after it


class Swap:
    """Other values in the place of some weights, from `apply` until `restore`. It holds one copy of them."""

    def __init__(
        self,
        stepper: Stepper,
        leaves: Mapping[str, Any],
        entries: Mapping[str, Slots],
        sources: Mapping[str, Source],
    ) -> None:
        """Check the weights and work out their new values, but change nothing."""
        self._stepper, self._builder = stepper, StateBuilder(stepper.algorithm)
        self._items, self._means = list[_Swapped](), list[Any]()
        for path, source in sources.items():
            weight = trees.array_of(leaves[path], path)
            param = describe(weight, f"parameter {path!r}")
            validate.check_param(param.layout, f"parameter {path!r}")
            mean, label = (
                self._beside(param, path, entries[path], source.slot),
                f"the state {source.slot!r} of {path!r}",
            )
            validate.check_average(describe(mean, label).layout, label, param.layout)
            spare = self._builder.like(param.layout, param.layout.dtype, 0.0)
            if source.pull is None:
                algorithms.bookkeeping.replace(spare, mean)
            else:
                has_residual = "residual" in entries[path] and param.layout.dtype in dtypes.HALVES
                residual = self._beside(param, path, entries[path], "residual") if has_residual else None
                rounding = "compensated" if has_residual else "nearest"
                algorithms.bookkeeping.extrapolate(
                    weight, mean, spare, step=1, pull=source.pull, rounding=rounding, residual=residual
                )
            self._items.append(_Swapped(path, leaves[path], weight, spare))
            self._means.append(mean)

    def apply(self) -> None:
        weights, spares = [item.weight for item in self._items], [item.spare for item in self._items]
        algorithms.bookkeeping.exchange(weights, self._means, spares)
        self._means.clear()

    def restore(self) -> None:
        """Put back every weight that can be. The error for the rest has their values, as `weights`."""
        rebound = [item._replace(weight=item.leaf.data) for item in self._items if _is_rebound(item)]
        failures: dict[str, tuple[Any, Exception]] = {}
        for items in (self._items, rebound):
            if _put_back(items):
                failures |= {item.path: (item.spare, error) for item in items if (error := _put_back([item]))}
        if failures:
            failure: Any = ValueError(
                f"the weights {[*failures][:5]} still hold their averages, because they could not be written "
                f"({next(iter(failures.values()))[1]}); their own values are this error's `weights`, by path"
            )
            failure.weights = {path: spare for path, (spare, _) in failures.items()}
            raise failure

    def _beside(self, param: Buffer, path: str, slots: Slots, name: str) -> Any:
        """Return a slot on its weight's device. One that was loaded is on the host until its first step."""
        if path not in self._stepper.state.loaded:
            return slots[name]
        builder = StateBuilder(self._stepper.settings.algorithm_for(path))
        return builder.moved_to(param.layout, name, slots[name], f"the state {name!r} of {path!r}", 0)


def _is_rebound(item: _Swapped) -> bool:
    """Return whether the leaf's `.data` is another array than it was."""
    if item.leaf is item.weight or (now := item.leaf.data) is item.weight:
        return False
    try:
        return describe(now, "").address != describe(item.weight, "").address
    except (TypeError, ValueError):
        return True


def _put_back(items: Sequence[_Swapped]) -> Exception | None:
    """Restore all of these weights, or return the error and restore none."""
    try:
        algorithms.bookkeeping.replace([item.weight for item in items], [item.spare for item in items])
    except (TypeError, ValueError) as error:
        return error
    return None


def _source_of(stepper: Stepper, path: str, slots: Slots, weight: Any) -> Source | None:
    """Return the source of a weight's average, or None if the weight should stay as it is."""
    stepper.settings.register(path, weight)
    part, state = stepper.settings.part_for(path) or stepper.settings, stepper.state
    name, *others = [name for name in part.algorithm.evaluation_slots if name in slots] or [""]
    if name == "ema" and name in part.algorithm.features:
        is_fresh = state.has_fresh_average(path)
        if not others or (part.for_path(path).flags.ema and not is_fresh):
            return None if is_fresh else Source(name)
        name = others[0]  # An `ema` that has been turned off gives way to the algorithm's own average.
    if not name or not state.counts.of(path):
        return None
    if not part.algorithm.evaluation_slots[name]:
        return Source(name)
    if (pull := state.counts.carried_by(path).get(f"{part.prefix}pull")) is None:
        raise ValueError(
            f"the state of {path!r} lacks its carried numbers, which the average needs; step it first"
        )
    # A positive pull leads back from the average, which a torch class's `eval` has put in place.
    return None if pull > 0 or _place_of(path, weight) in stepper.extrapolated else Source(name, pull)


def _place_of(path: str, weight: Any) -> tuple[str, int]:
    return path, describe(weight, f"parameter {path!r}").address


@contextlib.contextmanager
def averaged(stepper: Stepper, params: Any, entries: Mapping[str, Slots]) -> Iterator[None]:
    """Swap the averages into `params` for the block, and then restore the weights exactly.

    `entries` must have the `needed_slots` as whole arrays, not as one rank's shares.
    """
    names = needed_slots(stepper.settings) - {"residual"}
    kept = [path for path, slots in entries.items() if not names.isdisjoint(slots)]
    if not kept and not any(map(_is_due_to_average, stepper.settings.parts())):
        raise ValueError("this optimizer keeps no average; make it with ema=0.999, say")
    leaves = trees.leaves_by_path(trees.gathered(params))
    weights = {path: own for path in kept if (own := trees.array_of(leaves.get(path), path)) is not None}
    if kept and not weights:
        raise ValueError(f"the averages are of {kept[:3]}, but params has the paths {[*leaves][:3]}")
    sources = {
        path: source
        for path, own in weights.items()
        if (source := _source_of(stepper, path, entries[path], own))
    }
    # A weight that an outer block has averaged must not be extrapolated again.
    places = {_place_of(path, weights[path]) for path, source in sources.items() if source.pull is not None}
    swap, is_in_place = Swap(stepper, leaves, entries, sources), False
    try:
        with stepper.lock, signals_deferred():
            swap.apply()
            is_in_place, stepper.averaging = True, stepper.averaging + 1
            stepper.extrapolated |= places
        yield
    finally:
        if is_in_place:
            with stepper.lock, signals_deferred():
                stepper.averaging -= 1
                stepper.extrapolated -= places
                swap.restore()
