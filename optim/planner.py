"""An optimizer's plan: it gives each path that it meets its options, and any state that is missing."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..kernels.interface import (
    ITEMSIZE,
    RESIDUAL,
    Backend,
    BlockArray,
    Buffer,
    Held,
    Layout,
    Ranks,
    StepResult,
    Template,
    TreePlan,
    blockwise,
    describe,
    is_compensated,
    on_host,
    signals_deferred,
    state_type,
    tensor_key,
)
from .option_rows import OptionRows
from .settings import PathSettings, Settings
from .state import State, check_slot_names, lasting_slots

_SPARE_PATHS = 4096


class Share(NamedTuple):
    """Where an array stands in the tensor that it is only a part of."""

    first: int
    whole_size: int


def check_tie(settings: Settings, plan: TreePlan, owner: int, index: int) -> None:
    paths = plan.paths[owner], plan.paths[index]
    for path in paths:
        settings.meet(path, plan.param_at(index))
    if settings.part_for(paths[0]) is not settings.part_for(paths[1]):
        raise ValueError("{!r} and {!r} are one tied weight, but are in different parts".format(*paths))
    if settings.for_path(paths[0]).given != settings.for_path(paths[1]).given:
        raise ValueError("{!r} and {!r} are one tied weight, but their groups disagree".format(*paths))


class OptimizerPlan(TreePlan):
    """What a stepper asks of its plan. Filling it changes nothing in the optimizer."""

    state: State
    adopted: dict[str, Mapping[str, Any]]  # in this step, with their state
    on_commit: Callable[[Iterable[str]], None] | None = None

    def refresh(self) -> bool:
        """Follow the options and the state. False if they have changed beyond what this plan can do."""
        raise NotImplementedError

    def make_ready(self, held: Held, stream: Any, is_alone: bool = True) -> list[Backend]:
        """Write this step's options, and choose its streams."""
        raise NotImplementedError

    def concerns(self) -> dict[str, str]:
        """What may well be a mistake, by a key that lets the optimizer say each thing once."""
        raise NotImplementedError

    def varying_cells(self) -> list[float]:
        """What processes that step together should agree on."""
        raise NotImplementedError

    def commit(self) -> None:
        """Hand over the state that filling has made."""
        raise NotImplementedError

    def run(self, backends: list[Backend], held: Held, ranks: Ranks | None = None) -> StepResult:
        return self.engine.step(backends, held, ranks)


class Planner(OptimizerPlan):
    def __init__(self, settings: Settings, state: State, shares: Mapping[str, Share]) -> None:
        super().__init__(settings.algorithm, state.counts, settings.is_guarded)
        self.state, self._settings, self._algorithm = state, settings, settings.algorithm
        self._shares, self._deleted = shares, 0
        self.adopted, self.rows = {}, OptionRows(self, settings)

    def refresh(self) -> bool:
        settings, changed = self._settings, self.state.changes.paths
        if self.rows.version != settings.version:
            if settings.membership is not self.rows.membership or settings.is_guarded > self.can_guard:
                return False
            for path in self.rows.follow_settings():
                self.forget_state(path)
        while changed:
            self.forget_state(path := changed.pop())
            self._deleted += path not in self.state.entries
            self.is_worn = self.is_worn or (
                not changed and self._deleted > _SPARE_PATHS + len(self.state.entries)
            )
        return True

    def make_ready(self, held: Held, stream: Any, is_alone: bool = True) -> list[Backend]:
        if (lr := self._settings.values["lr"]) is not self.rows.written_lr:
            self.rows.write(lr)
        return self.engine.choose_streams(held, stream, is_alone)

    def varying_cells(self) -> list[float]:
        return self.rows.varying_cells()

    def concerns(self) -> dict[str, str]:
        found, state = {}, self.state
        if any(v.state == "float16" and v.squared for v in self.variants):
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
        if self.adopted:
            with signals_deferred():
                self._commit()

    def _commit(self) -> None:
        state = self.state
        for path, slots in self.adopted.items():
            if path not in state.entries:
                state.counts.start_over(path)
            state.counts.known.add(path)
            if slots is not state.entries.get(path):
                state.entries[path] = slots
                state.changes.paths.discard(path)
            state.loaded.discard(path)
        if self.on_commit:
            self.on_commit(self.adopted)
        self.adopted.clear()

    def has_state(self, index: int) -> bool:
        return self.paths[index] in self.state.entries

    def check_tie(self, owner: int, index: int) -> None:
        check_tie(self._settings, self, owner, index)

    def readopts(self, held: Held, index: int) -> bool:
        """A parameter that has become 16-bit needs a residual."""
        if is_due := self.paths[self.tensors[index].owner] not in self.adopted:
            self.adopt(held, index)
        return is_due

    def adopt(self, held: Held, index: int) -> None:
        param, owner = self.param_of(held, index), self.tensors[index].owner
        self._settings.meet(path := self.paths[owner], self.param_at(index))
        group = self.rows.group_for(own := self._settings.for_path(path))
        group.paths.add(path)
        self.adopted[path] = slots = self._slots(path, param, own)
        # A slot whose option has been turned off stays in the kernel, and is paused.
        template = group.template._replace(
            slots=tuple([name for name in self._algorithm.slots if name in slots]),
            flags=group.template.flags._replace(ema="ema" in slots and "ema" in self._algorithm.features),
        )
        names = (*template.state, *["residual"] * is_compensated(template, param.layout))
        self.meet(index, has_state=bool(names) and owner == index and not self._shares)
        counter, key = (
            self.state.counts.counter(path),
            tensor_key(path, self._shares[path].first if path in self._shares else 0),
        )
        self.set_state(
            owner, self.template_number(template), group.number, counter, key, [slots[name] for name in names]
        )

    def _slots(self, path: str, param: Buffer, own: PathSettings) -> Mapping[str, Any]:
        found: dict[str, Any] | None = self.state.entries.get(path)
        layout, algorithm, new = param.layout, self._algorithm, dict[str, Any]()
        needed = own.slots
        if algorithm.slots_by_rank:
            needed = tuple([name for name in needed if algorithm.shape_of(name, layout.shape) is not None])
        if found is not None:
            in_flux = self._settings.slots_in_flux(self._settings.assigned)
            check_slot_names(path, found, needed, in_flux, lasting_slots(algorithm))
            if path in self.state.loaded:
                self._move_to_suit(path, found, layout)
        present = found or {}
        for number, name in enumerate(needed):
            if name not in present:
                shaped = layout._replace(shape=algorithm.shape_of(name, layout.shape) or ())
                dtype = self._dtype_of(path, name, present, own, layout)
                new[name] = self.allocate_like(shaped, dtype, self._initial(name, own, param), number)
        if own.flags.ema and "ema" not in present:
            new["ema"] = self.allocate_like(
                layout, state_type(layout.dtype), on_host(param), len(own.slots) + 1
            )
        if is_compensated(Template(rounding=own.given["rounding"]), layout) and "residual" not in present:
            new["residual"] = self.allocate_like(layout, RESIDUAL, 0.0, len(own.slots))
        return found if found is not None and not new else {**present, **new}

    def _dtype_of(
        self, path: str, slot: str, present: Mapping[str, Any], own: PathSettings, param: Layout
    ) -> str:
        algorithm = self._algorithm
        narrow = algorithm.slots.keys() - algorithm.wide_slots
        for sibling in present.keys() & narrow if slot in narrow else ():
            dtype = describe(present[sibling], "").layout.dtype
            return (
                blockwise.slot_dtype("8bit", algorithm.slots[slot].is_signed)
                if ITEMSIZE.get(dtype) == 1
                else dtype
            )
        size = self._shares[path].whole_size if path in self._shares else param.size
        return algorithm.dtype_of(slot, param.dtype, size, own.given["state_dtype"])

    def _initial(self, slot: str, own: PathSettings, param: Buffer) -> Any:
        if (option := self._algorithm.slots[slot].initial) in (None, "param"):
            return on_host(param) if option else 0.0
        given, steps = own.given, int(self.counts.newest_ledger().steps)
        if option == "lr":
            rate = self._settings.values["lr"] if given["lr"] is None else given["lr"]
            at = self._settings.checks.at
            value = at("lr", rate, steps) * at("lr_scale", given["lr_scale"], steps)
        else:
            value = self._settings.checks.at(str(option), given[str(option)], steps)
        return complex(value, value) if param.layout.is_complex else value

    def _move_to_suit(self, path: str, slots: dict[str, Any], param: Layout) -> None:
        """Loaded state to its parameter's device and memory order, unless it maps a file.

        At once, so that two copies of all the state never exist.
        """
        algorithm = self._algorithm
        for number, name in enumerate(list(slots)):
            buffer = describe(slots[name], f"the state {name!r} of {path!r}")
            own, model = buffer.layout, param._replace(shape=algorithm.shape_of(name, param.shape) or ())
            is_alike = (own.is_complex) == (param.is_complex)
            dtype = state_type(param.dtype) if name in algorithm.wide_slots and is_alike else own.dtype
            is_mapped = isinstance(slots[name], np.memmap) and own.device == param.device
            is_coded = isinstance(slots[name], BlockArray)  # and so always in C order
            suits = dtype == own.dtype and (
                own.device == param.device if is_coded else own.is_laid_out_like(model)
            )
            if not is_mapped and not suits and own.shape == model.shape:
                slots[name] = self.allocate_like(
                    model, dtype, slots[name] if is_coded else on_host(buffer), number
                )
                self.state.changes.paths.discard(path)
