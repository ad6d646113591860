"""The `averaged` block, which temporarily replaces the parameters with their averages."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..kernels.interface import (
    EMA_SLOT,
    RESIDUAL_SLOT,
    Buffer,
    StateBuilder,
    algorithms,
    describe,
    dtypes,
    trees,
    validate,
)
from .holds import RELINKING, RELOADING, SAVING, STEPPING, Block
from .settings import Options, Settings
from .state_checks import check_average_fits
from .stepper import Holder, Stepper
from .unused_averages import is_unused

Slots = Mapping[str, Any]
_REFUSALS = {
    **dict.fromkeys(STEPPING, "a step inside `averaged` would be lost when the block ends; take it outside"),
    "reindex": "the parameters cannot change inside `averaged`",
    RELINKING: "the parameters cannot change inside `averaged`",
    RELOADING: "a state dict cannot be loaded inside `averaged`",
    "eval": "eval() and train() cannot change the weights inside `averaged`; call them outside",
}
_WHILE_SWAPPED = dict.fromkeys(
    SAVING,
    "the optimizer cannot be saved inside `averaged`, where the model does not hold the weights that "
    "training goes on from; to resume, save both outside the block",
)


def needed_slots(settings: Options) -> set[str]:
    """Return the names of the slots that `averaged` may read."""
    slots = [slot for part in settings.parts() for slot in part.algorithm.evaluation_slots.items()]
    return {name for name, _ in slots} | {RESIDUAL_SLOT for _, is_anchor in slots if is_anchor}


def _is_due_to_average(part: Settings) -> bool:
    """Return whether these settings keep an average, even if no step has made one yet."""
    option_sets = (part.values, *(options for _, options in part.groups))
    has_ema = any(options.get("ema") is not None for options in option_sets)
    return any(name != EMA_SLOT or has_ema for name in part.algorithm.evaluation_slots)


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
        self._stepper = stepper
        self._items = list[_Swapped]()
        self._means = list[Any]()
        for path, source in sources.items():
            weight = trees.array_of(leaves[path], path)
            param = describe(weight, f"parameter {path!r}")
            validate.check_param(param.layout, f"parameter {path!r}")
            mean = self._beside(param, path, entries[path], source.slot)
            label = f"the state {source.slot!r} of {path!r}"
            layout = describe(mean, label).layout
            if source.slot == EMA_SLOT:
                check_average_fits(path, layout.shape, param.layout.shape)
            validate.check_average(layout, label, param.layout)
            spare = self._builder_for(path).like(param.layout, param.layout.dtype, 0.0)
            if source.pull is None:
                algorithms.bookkeeping.replace(spare, mean)
            else:
                has_residual = RESIDUAL_SLOT in entries[path] and param.layout.dtype in dtypes.HALVES
                residual = self._beside(param, path, entries[path], RESIDUAL_SLOT) if has_residual else None
                rounding = "compensated" if has_residual else "nearest"
                algorithms.bookkeeping.extrapolate(
                    weight, mean, spare, step=1, pull=source.pull, rounding=rounding, residual=residual
                )
            self._items.append(_Swapped(path, leaves[path], weight, spare))
            self._means.append(mean)

    def apply(self) -> None:
        weights = [item.weight for item in self._items]
        spares = [item.spare for item in self._items]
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
        label = f"the state {name!r} of {path!r}"
        return self._builder_for(path).moved_to(param.layout, name, slots[name], label, 0)

    def _builder_for(self, path: str) -> StateBuilder:
        return StateBuilder(self._stepper.settings.part_for(path).algorithm)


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


def _is_ema_on(part: Settings, path: str, steps: int) -> bool:
    return part.checks.at("ema", part.for_path(path).given["ema"], steps) is not None


def _source_of(stepper: Stepper, path: str, slots: Slots, weight: Any) -> Source | None:
    """Return the source of a weight's average, or None if the weight should stay as it is."""
    stepper.settings.register(path, weight)
    part = stepper.settings.part_for(path)
    state = stepper.state
    name, *others = [name for name in part.algorithm.evaluation_slots if name in slots] or [""]
    if name == EMA_SLOT:
        is_copy = is_unused(state.entries[path][name])
        if not others or (not is_copy and _is_ema_on(part, path, stepper.steps())):
            return None if is_copy else Source(name)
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
    return None if pull > 0 else Source(name, pull)


class Averaged(Block):
    """The averages in the place of `params`. When the block ends, the weights get their exact bits back."""

    action = "averaged"

    def __init__(
        self,
        stepper: Stepper,
        params: Any,
        entries: Mapping[str, Slots] | None = None,
        within: Holder | None = None,
    ) -> None:
        """If the stepper has only one rank's shares, `entries` has the `needed_slots` as whole arrays."""
        super().__init__(stepper, within)
        self._params = params
        self._entries = entries
        self._swaps: list[Swap] = []
        self._extrapolated: set[tuple[str, int]] = set()  # the schedule-free weights, by path and address

    def _begin(self) -> None:
        stepper = self.stepper
        entries = stepper.state.entries if self._entries is None else self._entries
        names = needed_slots(stepper.settings) - {RESIDUAL_SLOT}
        kept = [path for path, slots in entries.items() if not names.isdisjoint(slots)]
        if not kept and not any(map(_is_due_to_average, stepper.settings.parts())):
            raise ValueError("this optimizer keeps no average; make it with ema=0.999, say")
        leaves = trees.leaves_by_path(trees.gathered(self._params))
        weights = {path: trees.array_of(leaves.get(path), path) for path in kept}
        weights = {path: weight for path, weight in weights.items() if weight is not None}
        if kept and not weights:
            raise ValueError(f"the averages are of {kept[:3]}, but params has the paths {[*leaves][:3]}")
        # A weight that an outer block has averaged must not be extrapolated again.
        taken = {
            place for outer in stepper.holders if isinstance(outer, Averaged) for place in outer._extrapolated
        }
        sources = {}
        for path, address in _addresses_without_ties(weights, leaves):
            source = _source_of(stepper, path, entries[path], weights[path])
            if source and source.pull is None:
                sources[path] = source
            elif source and (path, address) not in taken:
                sources[path] = source
                self._extrapolated.add((path, address))
        self.refusals = _REFUSALS | (_WHILE_SWAPPED if sources else {})
        self._swaps.append(Swap(stepper, leaves, entries, sources))
        self._swaps[0].apply()

    def _end(self, later: Sequence[Holder]) -> None:
        # A block that began later, as on another thread, has saved our averages as the weights to put back.
        if heir := next((holder for holder in later if isinstance(holder, Averaged)), None):
            heir._swaps[:0] = self._swaps
            heir._extrapolated |= self._extrapolated
            heir.refusals = {**heir.refusals, **self.refusals}
            return
        with contextlib.ExitStack() as restorations:  # Each runs, last first, even if another raises.
            for swap in self._swaps:
                restorations.callback(swap.restore)


def _addresses_without_ties(weights: Mapping[str, Any], leaves: Mapping[str, Any]) -> list[tuple[str, int]]:
    """Return each weight's path and address, but only the first of those that have become one tied weight."""
    owners: dict[Any, tuple[str, int]] = {}
    for path in filter(weights.__contains__, leaves):
        address, layout, *_ = describe(weights[path], f"parameter {path!r}")
        owners.setdefault((address, layout) if layout.size else path, (path, address))
    return list(owners.values())
