"""The planner, which owns a dispatcher and gives it each path's options and any state that is missing."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from ..kernels.interface import (
    Allocator,
    Buffer,
    Dispatcher,
    TensorState,
    blockwise,
    describe,
    on_host,
    signals_deferred,
)
from .option_rows import OptionRows
from .settings import PathSettings, Settings
from .slots import check_names, lasting_slots
from .state import State

_SPARE_PATHS = 4096


class Share(NamedTuple):
    """The place of one rank's share in the whole tensor: its first element, and the tensor's size."""

    first: int
    whole_size: int


class Keeper(NamedTuple):
    """The callbacks of a framework that keeps the state alive in containers of its own, as torch does."""

    allocate: Allocator
    take: Callable[[Iterable[str]], None]  # receives the paths whose state has just been made or looked at


class Planner:
    """The dispatcher's `StateSource`. A step changes nothing in the optimizer until `commit`."""

    def __init__(
        self,
        settings: Settings,
        state: State,
        shares: Mapping[str, Share],
        allocator: Allocator | None = None,
        on_commit: Callable[[Iterable[str]], None] | None = None,
    ) -> None:
        """Make the dispatcher. If `on_commit` is given, its owner must keep the state arrays alive."""
        self.state, self._settings, self._shares, self._on_commit = state, settings, shares, on_commit
        # This has the state of the paths that this step has looked up, until `commit`.
        self.uncommitted: dict[str, Mapping[str, Any]] = {}
        self.has_run_users_code = False  # such as a group's function, since the arrays were last read
        self._fresh_averages, self._mistakes = set[str](), dict[str, str]()
        parts, self._deleted = settings.parts(), 0
        self.dispatcher = dispatcher = Dispatcher(
            [part.algorithm for part in parts], state.counts, self, settings.is_guarded, on_commit is not None
        )
        self._part_numbers, self._is_partition = (
            {part: k for k, part in enumerate(parts)},
            settings not in parts,
        )
        self._builders = [dispatcher.state_builder(k, allocator) for k in range(len(parts))]
        self._rows = [OptionRows(dispatcher, k, settings, state.counts) for k in range(len(parts))]

    def refresh(self) -> bool:
        """Apply changes to the options and the state. Return False if they need a new planner."""
        if self._is_partition:
            self._settings.parts()  # This brings each part up to date with the whole.
        for rows in self._rows:
            if rows.version != rows.settings.version and not rows.follow_settings():
                return False
        if fresh := self.state.fresh_averages:
            for path in list(fresh):
                if self.state.counts.of(path) > fresh[path].steps:
                    del fresh[path]
                else:
                    self.dispatcher.forget_state(path)
        changed = self.state.changes.paths
        while changed:
            self.dispatcher.forget_state(path := changed.pop())
            self._deleted += path not in self.state.entries
            if not changed and self._deleted > _SPARE_PATHS + len(self.state.entries):
                self.dispatcher.is_stale = True
        return True

    def write_options(self) -> None:
        """Write this step's options. A schedule may change arrays, so do this before reading any."""
        for rows in self._rows:
            if (lr := rows.settings.values["lr"]) is not rows.written_lr:
                rows.write(lr)

    def scheduled_values(self) -> list[float]:
        """Return the values that processes which step together should agree on."""
        return [value for rows in self._rows for value in rows.scheduled_values()]

    def likely_mistakes(self) -> dict[str, str]:
        """Return warnings, each under a key that lets the optimizer give it only once."""
        found, state, self._mistakes = self._mistakes, self.state, {}
        found |= self.dispatcher.precision_warnings() | self.dispatcher.matrix_warnings()
        if missing := state.missing_counts(self.uncommitted):
            found[missing] = missing
        return found

    def commit(self) -> None:
        """Hand the state that was made while preparing this step over to the optimizer."""
        if not self.uncommitted:
            return
        state = self.state
        with signals_deferred():
            for path, slots in self.uncommitted.items():
                if path not in state.entries and path not in state.preset_counts:
                    state.counts.start_over(path)
                state.counts.known.add(path)
                if slots is not state.entries.get(path):
                    state.entries[path] = slots
                    state.changes.paths.discard(path)
                state.loaded.discard(path)
                state.preset_counts.discard(path)
            if self._on_commit:
                self._on_commit(self.uncommitted)
            while self._fresh_averages:
                state.note_fresh_average(self._fresh_averages.pop())
            self.uncommitted.clear()

    # The dispatcher calls the next three methods, which make up `StateSource`.

    def has_state(self, path: str) -> bool:
        return path in self.state.entries

    def check_tie(self, path: str, other: str, array: Any) -> None:
        self.has_run_users_code = True
        self._settings.check_tie(path, other, array)

    def state_for(self, path: str, array: Any, param: Buffer) -> TensorState:
        self.has_run_users_code = True
        self._settings.register(path, array)
        part = self._settings.part_for(path) or self._settings
        number, own = self._part_numbers[part], part.for_path(path)
        group = self._rows[number].group_for(own, path)
        self.uncommitted[path] = slots = self._slots(path, param, part, own)
        return TensorState(
            slots,
            number,
            group.number,
            self.state.counts.count_offset(path),
            own.given["rounding"],
            group.flags,
            first_element=self._shares[path].first if path in self._shares else 0,
            is_stateful=bool(slots) and not self._shares,
        )

    def _slots(self, path: str, param: Buffer, part: Settings, own: PathSettings) -> Mapping[str, Any]:
        builder, found = self._builders[self._part_numbers[part]], self.state.entries.get(path)
        names = builder.slots_for(param.layout, own.slots, own.flags.ema, own.given["rounding"])
        if found is not None:
            needed = [name for name in names if name in own.slots]
            check_names(path, found, needed, part.slots_in_flux(part.assigned), lasting_slots(part.algorithm))
        counts, is_handed_over = self.state.counts, path not in self.state.loaded and not self._on_commit
        if (
            part.algorithm.needs_carried
            and found
            and is_handed_over
            and counts.of(path)
            and not counts.carried_by(path)
        ):
            self._mistakes["no carried numbers"] = (
                f"{part.algorithm.name} also keeps numbers between steps, which start afresh beside the "
                f"state that {path!r} was given; move a run with state_dict and load_state_dict"
            )
        has_fresh_average = self.state.has_fresh_average(path)
        if found and path in self.state.loaded:
            # Move one slot at a time, before the commit, so that two copies of all the state never exist.
            for number, name in enumerate(list(found)):
                moved = builder.moved_to(
                    param.layout, name, found[name], f"the state {name!r} of {path!r}", number
                )
                if moved is not found[name]:
                    found[name] = moved
                    self.state.changes.paths.discard(path)
        kept = self._still_of_use(path, found or {}, param, has_fresh_average, "ema" in names)
        whole_size = self._shares[path].whole_size if path in self._shares else None
        option_value = partial(part.starting_value, own, self.state.counts)
        new = builder.missing(param, names, kept, own.given["state_dtype"], option_value, whole_size)
        if "ema" in part.algorithm.features and ("ema" in new or (has_fresh_average and "ema" in kept)):
            self._fresh_averages.add(path)
        slots = found if found is not None and not new and len(kept) == len(found) else {**kept, **new}
        if path in self.state.quantized or blockwise.format_of(own.given["state_dtype"]):
            self._check_still_quantized(path, slots, part)
        return slots

    def _still_of_use(
        self, path: str, found: Mapping[str, Any], param: Buffer, has_fresh_average: bool, needs_average: bool
    ) -> dict[str, Any]:
        """Return the slots to keep. Code that prunes or moves a tensor may know only the algorithm's own."""
        kept, is_borrowed = dict(found), self._on_commit is not None

        def fits(name: str) -> bool:
            own = describe(kept[name], f"the state {name!r} of {path!r}").layout
            return (own.shape, own.device) == (param.layout.shape, param.layout.device)

        if "residual" in kept and not fits("residual"):
            del kept["residual"]
        if has_fresh_average and needs_average and not is_borrowed and fits("ema"):
            kept["ema"][...] = on_host(param)
            self.state.note_fresh_average(path)
        elif has_fresh_average:
            del kept["ema"]
        elif is_borrowed and "ema" in self._settings.algorithm.features & kept.keys() and not fits("ema"):
            del kept["ema"]
            self._mistakes["outgrown ema"] = (
                f"the ema of {path!r} does not fit its parameter any more, so it starts again from the "
                'weight; prune or move the state "ema" along with the other slots'
            )
        return kept

    def _check_still_quantized(self, path: str, slots: Mapping[str, Any], part: Settings) -> None:
        narrow = slots.keys() & part.algorithm.slots.keys() - part.algorithm.wide_slots
        layouts = [describe(slots[name], f"the state {name!r} of {path!r}").layout for name in narrow]
        if any(own.itemsize == 1 for own in layouts):
            self.state.quantized.add(path)
        elif path in self.state.quantized and any(own.size >= blockwise.FEWEST_ELEMENTS for own in layouts):
            self._mistakes["widened"] = (
                f"the 8-bit state of {path!r} was replaced by {layouts[0].dtype} arrays, and stays that "
                'wide; assign the values into those of kernels.new_state(..., dtype="8bit")'
            )
