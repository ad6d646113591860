"""The planner, which owns a dispatcher and gives it each path's options and any state that is missing."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..kernels.interface import (
    COMMON_SLOTS,
    EMA_SLOT,
    Allocator,
    Buffer,
    Dispatcher,
    KeepAlive,
    Ranks,
    TensorState,
    Usage,
    blockwise,
    describe,
    on_host,
    signals_deferred,
    warn_user,
)
from .foreign_shards import ForeignShards
from .option_rows import OptionRows
from .settings import Options, PathSettings, Settings
from .state import State
from .state_checks import check_average_fits, check_claimed, check_names, check_numbers, lasting_slots
from .state_formats import converted
from .unused_averages import is_unused, mark_unused, mark_used

_SPARE_PATHS = 4096


class Share(NamedTuple):
    """The place of one rank's share in the whole tensor: its first element, and the tensor's size."""

    first: int
    whole_size: int


class Storage(NamedTuple):
    """Where the state lives. By default it is whole arrays of ours, which the optimizer keeps alive."""

    allocate: Allocator | None = None
    # A framework that keeps the state alive in its own containers gets the paths that a step has looked at.
    on_commit: Callable[[Iterable[str]], None] | None = None
    # If this process has only a share of each tensor, these say which, and how to reach the others.
    shares: Mapping[str, Share] = {}
    ranks_for: Callable[[Dispatcher], Ranks] | None = None


class Planner:
    """The dispatcher's `StateSource`. A step changes nothing in the optimizer until `commit`."""

    def __init__(self, settings: Options, state: State, storage: Storage, usage: Usage) -> None:
        self.state = state
        self._settings = settings
        self._storage = storage
        self._usage = usage
        self._is_borrowed = storage.on_commit is not None
        self.uncommitted: dict[str, Mapping[str, Any]] = {}  # the slots that this step has looked up
        self.awaits_result: dict[str, Any] = {}  # the averages that only an applied step will put to use
        self._has_run_users_code = False  # such as a group's function, since the arrays were last read
        self._deleted = 0
        self._foreign_shards = ForeignShards()
        parts = settings.parts()
        algorithms = [part.algorithm for part in parts]
        self.dispatcher = Dispatcher(algorithms, state.counts, self, settings.is_guarded, self._is_borrowed)
        self.dispatcher.pairing.usage = usage
        self._builders = {
            part: self.dispatcher.state_builder(number, storage.allocate) for number, part in enumerate(parts)
        }
        self._rows = {
            part: OptionRows(self.dispatcher, number, part, state.counts) for number, part in enumerate(parts)
        }
        self._all_rows = list(self._rows.values())
        self._followed_edits = settings.edits.count
        self._set_guards()

    def refresh(self) -> bool:
        """Apply changes to the options and the state. Return False if they need a new planner."""
        if self._settings.edits.count != self._followed_edits and not self._follow_settings():
            return False
        changed = self.state.changed
        while changed:
            self.dispatcher.forget_state(path := changed.pop())
            self._deleted += path not in self.state.entries
            if not changed and self._deleted > _SPARE_PATHS + len(self.state.entries):
                self.dispatcher.is_stale = True
        return True

    def write_options(self) -> None:
        """Write this step's options. A schedule may change arrays, so do this before reading any."""
        for rows in self._all_rows:
            if (lr := rows.settings.values["lr"]) is not rows.written_lr:
                rows.write(lr)

    def skip_options(self) -> None:
        """Prepare for a dry run, which calls no schedule. The last step's arrays may not fit any more."""
        for rows in self._all_rows:
            rows.forget_varying_arrays()

    def scheduled_values(self) -> list[float]:
        """Return the values that processes which step together should agree on."""
        return [value for rows in self._all_rows for value in rows.scheduled_values()]

    def fill(
        self,
        keep_alive: KeepAlive,
        params: Any,
        grads: Any,
        zero_grads: bool,
        stream: Any,
        has_all_paths: bool = True,
    ) -> None:
        """Check the arrays, and make this step's tasks."""
        dispatcher = self.dispatcher
        dispatcher.fill(keep_alive, params, grads, zero_grads)
        if (self._has_run_users_code or dispatcher.pairing.arrivals) and self.review(has_all_paths):
            keep_alive.forget_descriptions()
            dispatcher.fill(keep_alive, params, grads, zero_grads)
        dispatcher.choose_streams(keep_alive, stream)

    def review(self, has_all_paths: bool = True) -> bool:
        """Check whatever is new in this step, and return whether its arrays must be read again.

        They must if a user's code has run, such as a group's function, since that may have rebound one.
        """
        dispatcher = self.dispatcher
        if not self._has_run_users_code:
            dispatcher.pairing.check()
            return False
        self._has_run_users_code = False
        if has_all_paths:
            check_paths(self._settings, self.state, self._usage, dispatcher.leaf_paths(), self.fresh_paths())
        else:
            check_claimed(self.state, None, self.fresh_paths())
        dispatcher.warn_of_slow_products()
        dispatcher.pairing.check()
        return True

    def fresh_paths(self) -> list[str]:
        """Return the paths for which this step makes the first state."""
        return [path for path, slots in self.uncommitted.items() if slots and path not in self.state.entries]

    def commit(self) -> None:
        """Hand the state that was made while preparing this step over to the optimizer."""
        if not self.uncommitted:
            return
        state = self.state
        with signals_deferred():
            for path, slots in self.uncommitted.items():
                if path not in state.entries and path not in state.counted:
                    state.counts.start_over(path)
                if slots is not state.entries.get(path):
                    state.entries[path] = slots
                    state.changed.discard(path)
                state.loaded.discard(path)
            if self._storage.on_commit:
                self._storage.on_commit(self.uncommitted)
            self.uncommitted.clear()

    def settle(self, is_applied: bool) -> None:
        """Note what has become of the new averages. One that is unused is copied again in its next step."""
        while self.awaits_result:
            path, average = self.awaits_result.popitem()
            if is_applied:
                mark_used(average)
            else:
                mark_unused(average)
                self.dispatcher.forget_state(path)

    # The dispatcher calls the next three methods, which make up `StateSource`.

    def has_state(self, path: str) -> bool:
        return path in self.state.entries

    def check_tie(self, path: str, other: str, array: Any) -> None:
        self._has_run_users_code = True
        self._settings.check_tie(path, other, array)

    def state_for(self, path: str, array: Any, param: Buffer) -> TensorState:
        self._has_run_users_code = True
        self._settings.register(path, array)
        part = self._settings.part_for(path)
        options = part.for_path(path)
        self._foreign_shards.check(array, part.algorithm, self._settings.values, options.given)
        group = self._rows[part].group_for(options, path)
        slots = self._slots(path, param, part, options, options.flags.ema and not group.is_ema_paused)
        self.uncommitted[path] = slots
        self.state.counts.carries[path] = part.carries
        shares = self._storage.shares
        return TensorState(
            slots,
            self._rows[part].number,
            group.number,
            self.state.counts.count_offset(path),
            options.given["rounding"],
            group.flags,
            first_element=shares[path].first if path in shares else 0,
            is_stateful=bool(slots) and not shares,
            is_piece=path in shares or self._foreign_shards.is_flat(array, options.given),
        )

    def _follow_settings(self) -> bool:
        self._followed_edits = self._settings.edits.count
        outdated = [self._rows[part] for part in self._settings.parts() if self._rows[part].is_outdated]
        if not outdated:
            return True
        if self._settings.is_guarded > self.dispatcher.can_guard or self._foreign_shards.is_found:
            return False
        self._set_guards()
        return all(rows.follow_settings() for rows in outdated)

    def _set_guards(self) -> None:
        self.dispatcher.guard(self._settings.may_skip, self._settings.clips_tensors)
        self.dispatcher.weigh_gradients(1.0)

    def _slots(
        self, path: str, param: Buffer, part: Settings, options: PathSettings, needs_average: bool
    ) -> Mapping[str, Any]:
        """Return a tensor's slots: its entry, or a new dict if any has to be added or dropped."""
        builder = self._builders[part]
        names = builder.slots_for(param.layout, options.slots, needs_average, options.given["rounding"])
        found = self.state.entries.get(path)
        kept: dict[str, Any] = {}
        if found is not None:
            needed = [name for name in names if name in options.slots]
            check_names(path, found, needed, part.slots_in_flux(part.assigned), lasting_slots(part.algorithm))
            if not self._is_borrowed:
                check_numbers(self.state, path, part)
            if path in self.state.loaded:
                self._move_to(param, path, part)
            kept = self._still_of_use(path, found, param, EMA_SLOT in names)
        share = self._storage.shares.get(path)
        option_value = partial(part.starting_value, options, self.state.counts)
        state_dtype = options.given["state_dtype"]
        whole_size = share.whole_size if share else None
        # Sharded splits a tensor between blocks only if it has 8-bit state from the start.
        is_split = share and not self._is_borrowed and blockwise.format_of(state_dtype)
        new = (
            {}
            if is_split
            else converted(kept, param.layout, part.algorithm, builder, state_dtype, whole_size)
        )
        new |= builder.missing(param, names, kept | new, state_dtype, option_value, whole_size)
        if EMA_SLOT in new:
            self.awaits_result[path] = new[EMA_SLOT]
        return found if found is not None and not new and len(kept) == len(found) else kept | new

    def _move_to(self, param: Buffer, path: str, part: Settings) -> None:
        """Move loaded slots beside their parameter, one at a time so that they never all exist twice."""
        entry = self.state.entries[path]
        for number, (name, array) in enumerate((name, entry[name]) for name in list(entry)):
            label = f"the state {name!r} of {path!r}"
            moved = self._builders[part].moved_to(param.layout, name, array, label, number)
            if moved is not array:
                entry[name] = moved
                self.state.changed.discard(path)

    def _still_of_use(
        self, path: str, found: Mapping[str, Any], param: Buffer, needs_average: bool
    ) -> dict[str, Any]:
        """Return the slots to keep. Code that prunes or moves a tensor may know only the algorithm's own."""
        kept = dict(found)
        for name in COMMON_SLOTS.keys() & kept.keys():
            layout = describe(kept[name], f"the state {name!r} of {path!r}").layout
            fits = (layout.shape, layout.device) == (param.layout.shape, param.layout.device)
            if not is_unused(kept[name]):
                if not fits and COMMON_SLOTS[name].is_disposable:
                    del kept[name]
                elif name == EMA_SLOT:
                    check_average_fits(path, layout.shape, param.layout.shape)
            elif fits and needs_average and not self._is_borrowed:
                kept[name][...] = on_host(param)
                mark_unused(kept[name])
                self.awaits_result[path] = kept[name]
            else:
                del kept[name]
        return kept


def check_paths(
    settings: Options, state: State, usage: Usage, listed: Collection[str], fresh: Sequence[str]
) -> None:
    """Look for loaded state and groups that belong to none of the paths that a whole step has `listed`."""
    check_claimed(state, listed, fresh)
    if listed and usage.is_watched:
        for pattern in settings.unmatched_patterns(listed):
            warn_user(f"the group {pattern!r} matches no path, such as {sorted(listed)[:3]}")
