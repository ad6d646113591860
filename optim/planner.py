"""An optimizer's plan: it gives each path that it meets its options, and any state that is missing."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..kernels.interface import (
    LR,
    RESIDUAL,
    Algorithm,
    Held,
    Layout,
    Options,
    Template,
    TreePlan,
    compute_type,
    describe,
    is_compensated,
    is_laid_out_like,
    on_host,
    options,
    options_row,
    tensor_key,
)
from .settings import Live, PathSettings, Rate, Settings, rate_at, value_at, varies
from .state import State, check_slot_names, lasting_slots

_SPARE_PATHS = 4096


def check_tie(settings: Settings, owner: str, path: str) -> None:
    if settings.for_path(path) != settings.for_path(owner):
        raise ValueError(f"{owner!r} and {path!r} are one tied weight, but their groups disagree")


def _row(chosen: Options, given: Mapping[str, Any]) -> list[float]:
    common = ("weight_decay", "decoupled_weight_decay", "maximize", "clip_value", "seed")
    return options_row(chosen, *(given[name] for name in common))


class Planner(TreePlan):
    """Filling it changes nothing in the optimizer; `commit` hands over the state that it made."""

    def __init__(
        self, algorithm: Algorithm, settings: Settings, state: State, first_elements: Mapping[str, int]
    ) -> None:
        """`first_elements` says where each array starts in its whole tensor, if it is only a share."""
        super().__init__(algorithm, state.counts, settings.is_guarded)
        self.state, self._settings, self._algorithm, self._first_elements = (
            state,
            settings,
            algorithm,
            first_elements,
        )
        self.adopted: dict[str, Mapping[str, Any]] = {}  # in this step, with their state
        self._groups: dict[int, tuple[int, Template]] = {}  # by the id of their PathSettings
        self._group_settings: list[PathSettings] = []
        self._varying_guards = [name for name in ("clip_norm", "loss_scale") if varies(settings.values[name])]
        self._has_varying, self._has_schedule, self._deleted = bool(self._varying_guards), False, 0
        self.written_lr: Rate | None = None

    def note_changes(self) -> None:
        changed = self.state.changes.paths
        while changed:
            self.forget_state(path := changed.pop())
            self._deleted += path not in self.state.entries
        self.is_worn |= self._deleted > _SPARE_PATHS + len(self.state.entries)

    def write_options(self, lr: Rate) -> None:
        """Those that may differ from the last step's."""
        settings, counts = self._settings, self.counts
        if self._has_schedule or not isinstance(lr, float | Live):
            counts.catch_up()
        steps = int(counts.ledger.steps)
        base = rate_at(lr, steps)
        for group, own in enumerate(self._group_settings):
            given = own.given
            if own.varying:
                given = given | {name: settings.now(name, given[name], steps) for name in own.varying}
                self.options[group] = _row(
                    options.checked_options(self._algorithm, given | {"lr": 1.0}), given
                )
            self.options[group, LR] = (base if given["lr"] is None else rate_at(given["lr"], steps)) * given[
                "lr_scale"
            ]
        if self._varying_guards:
            counts.catch_up()
            for name in self._varying_guards:
                setattr(counts.ledger, name, settings.now(name, settings.values[name], steps))
        self.written_lr = None if callable(lr) or self._has_varying else lr

    def varying_cells(self) -> list[float]:
        """What processes that step together should agree on."""
        cells: list[float] = self.options[: self.work.group_count, LR].tolist()
        for group, own in enumerate(self._group_settings):
            cells += np.minimum(self.options[group], 1e300).tolist() if own.varying else ()
        return cells

    def concerns(self) -> dict[str, str]:
        """What may well be a mistake, by a key that lets the optimizer say each thing once."""
        found, state, slots = {}, self.state, self._algorithm.slots
        if any(v.state == "float16" and any(slots[name].squared for name in v.slots) for v in self.variants):
            found["float16"] = (
                "state in float16 cannot hold the square of a gradient below about 2e-4, so steps may be "
                'far too large; state_dtype="bfloat16" has the range in the same memory'
            )
        if missing := state.missing_counts(self.adopted):
            found[missing] = missing
        fresh = [path for path in self.adopted if path not in state.entries]
        waiting = state.loaded.intersection(state.entries) if fresh and state.loaded else set()
        if waiting and (unclaimed := sorted(waiting.difference(self.leaf_paths()))):
            found[f"unclaimed {unclaimed[:5]}"] = (
                f"no parameter claims the loaded state of {unclaimed[:5]}, while {fresh[:5]} start afresh; "
                "were the parameters renamed?"
            )
        return found

    def commit(self) -> None:
        state = self.state
        for path, slots in self.adopted.items():
            if path not in state.entries:
                state.counts.start_over(path)
            state.counts.known.add(path)
            if slots is not state.entries.get(path):
                state.entries[path] = slots
                state.changes.paths.discard(path)
            state.loaded.discard(path)
        self.adopted.clear()

    def has_state(self, index: int) -> bool:
        return self.paths[index] in self.state.entries

    def check_tie(self, owner: int, index: int) -> None:
        check_tie(self._settings, self.paths[owner], self.paths[index])

    def readopts(self, held: Held, index: int) -> bool:
        """A parameter that has become 16-bit needs a residual."""
        if is_due := self.paths[self.tensors[index].owner] not in self.adopted:
            self.adopt(held, index)
        return is_due

    def adopt(self, held: Held, index: int) -> None:
        param, owner = self.param_of(held, index).layout, self.tensors[index].owner
        own = self._settings.for_path(path := self.paths[owner])
        group, template = self._groups.get(id(own)) or self._add_group(own)
        names = (*template.slots, *["residual"] * is_compensated(template, param))
        self.adopted[path] = slots = self._slots(path, param, own, template)
        self.meet(index, has_state=bool(names) and owner == index and not self._first_elements)
        counter, key = self.state.counts.counter(path), tensor_key(path, self._first_elements.get(path, 0))
        self.set_state(
            owner, self.template_number(template), group, counter, key, [slots[name] for name in names]
        )

    def _add_group(self, own: PathSettings) -> tuple[int, Template]:
        given = own.given
        group = self.add_group(
            _row(own.options, given | {name: value_at(given[name], 0) for name in own.varying})
        )
        l2 = given["weight_decay"] != 0 and not given["decoupled_weight_decay"]
        self._groups[id(own)] = (
            group,
            Template(own.slots, given["rounding"], given["clip_value"] is not None, l2),
        )
        self._group_settings.append(own)
        self._has_varying |= callable(given["lr"]) or bool(own.varying)
        self._has_schedule |= callable(given["lr"]) and not isinstance(given["lr"], Live)
        self.written_lr = None
        return self._groups[id(own)]

    def _slots(self, path: str, param: Layout, own: PathSettings, template: Template) -> Mapping[str, Any]:
        found: dict[str, Any] | None = self.state.entries.get(path)
        new: dict[str, Any] = {}
        if found is None:
            dtype = (
                param.dtype
                if own.given["state_dtype"] == "param"
                else own.given["state_dtype"] or compute_type(param.dtype)
            )
            for number, name in enumerate(template.slots):
                initial = self._algorithm.slots[name].initial
                new[name] = self.allocate_like(
                    param, dtype, getattr(own.options, initial) if initial else 0.0, number
                )
        else:
            check_slot_names(path, found, template.slots, lasting_slots(self._algorithm))
            for number, name in enumerate(list(found) if path in self.state.loaded else ()):
                # At once, so that two copies of all the state never exist. Only its place changes.
                found[name] = self._moved_to_suit(
                    found[name], f"the state {name!r} of {path!r}", param, number
                )
                self.state.changes.paths.discard(path)
        if is_compensated(template, param) and "residual" not in (found or ()):
            new["residual"] = self.allocate_like(param, RESIDUAL, 0.0, len(template.slots))
        return found if found is not None and not new else {**(found or {}), **new}

    def _moved_to_suit(self, array: Any, label: str, param: Layout, number: int) -> Any:
        """Loaded state on its parameter's device and in its memory order, unless it maps a file."""
        buffer = describe(array, label)
        is_mapped = isinstance(array, np.memmap) and buffer.layout.device == param.device
        if is_mapped or buffer.layout.shape != param.shape or is_laid_out_like(buffer.layout, param):
            return array
        return self.allocate_like(param, buffer.layout.dtype, on_host(buffer), number)
