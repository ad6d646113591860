"""From trees of parameters and gradients to a plan: the checks, the ties, and any state that is missing."""

from collections.abc import Mapping
from typing import Any

from ..kernels.api.options import non_negative
from ..kernels.backends.arrays import allocate_like, is_laid_out_like, on_host
from ..kernels.codegen.coefficients import LR, options_row
from ..kernels.codegen.definition import Algorithm
from ..kernels.codegen.element import Variant
from ..kernels.codegen.noise import noise_key
from ..kernels.codegen.verdict import STEPS, Gate
from ..kernels.common.dtypes import HALVES, RESIDUAL, compute_type
from ..kernels.common.tables import Table
from ..kernels.interop.buffers import Buffer, describe
from ..kernels.plan import checks
from ..kernels.plan.plan import Plan, Tensor
from ..kernels.plan.rows import Rows, coalesce, describe_values
from ..kernels.plan.watch import Section
from . import tree
from .settings import PathSettings, Rate, Settings
from .state import State


def check_slot_names(path: str, found: Mapping[str, Any], expected: tuple[str, ...]) -> None:
    if found.keys() - {"residual"} != set(expected):
        raise ValueError(
            f"the state of {path!r} has the slots {list(found)}, but these options need {list(expected)}"
        )


def owners_of_ties(params: Mapping[str, Buffer], settings: Settings, state: State) -> dict[str, str]:
    """For each path that repeats a weight, its owner: the path that has the state, or else the first."""
    ties: dict[tuple[Any, ...], list[str]] = {}
    for path, buffer in params.items():
        if 0 not in buffer.layout.shape:
            ties.setdefault((buffer.address, buffer.layout), []).append(path)
    owners = {}
    for paths in (paths for paths in ties.values() if len(paths) > 1):
        owner = next((path for path in paths if path in state.entries), paths[0])
        for path in (path for path in paths if path != owner):
            if settings.for_path(path) != settings.for_path(owner):
                raise ValueError(f"{owner!r} and {path!r} are one tied weight, but their groups disagree")
            owners[path] = owner
    return owners


class Prepared:
    """A plan for one pair of trees. Making it changes nothing; `commit` hands over the state it made."""

    def __init__(
        self,
        algorithm: Algorithm,
        settings: Settings,
        state: State,
        gate: Gate,
        params: Any,
        grads: Any,
        zero_grads: bool,
        first_elements: Mapping[str, int],
    ) -> None:
        """`first_elements` says where each array starts in its whole tensor, if it is only a share."""
        self._algorithm, self._settings, self._state = algorithm, settings, state
        self.zero_grads = zero_grads
        param_tree, grad_tree = tree.flatten(params, "params"), tree.flatten(grads, "grads")
        self.params_like, self.grads_like = (
            param_tree.structure.flatten_up_to,
            grad_tree.structure.flatten_up_to,
        )
        self._paths = param_tree.paths
        self._params = Section(param_tree.leaves, [None] * len(param_tree.leaves))
        self._grads = Section(grad_tree.leaves, [None] * len(grad_tree.leaves))
        self._rest = Section([], [])  # State, and what is made from Rows.
        self._labels = [f"parameter {p!r}" for p in param_tree.paths] + [
            f"gradient {p!r}" for p in grad_tree.paths
        ]
        self._made: dict[str, dict[str, Any]] = {}
        self._coalesced: dict[tuple[int, int], tuple[Table, int]] = {}
        self._tied: list[tuple[int, int]] = []
        self._row_values: dict[int, Buffer] = {}
        self.step_offsets: dict[str, int] = {}  # Each stepped path's count minus the optimizer's.

        groups: list[PathSettings] = []
        tensors = []
        grad_positions = tree.pair(param_tree, grad_tree)
        for index, owner in enumerate(self._owners(grad_positions)):
            if (position := grad_positions[index]) is None:
                continue
            own = settings.for_path(owner)
            if own not in groups:
                groups.append(own)
            count = state.counts.get(owner, 0) if owner in state.entries else 0
            self.step_offsets[owner] = count - int(gate.ledger[STEPS])
            leaves, variant, rows = self._streams(index, position, owner, own)
            key = noise_key(owner) + first_elements.get(owner, 0)
            tensors.append(Tensor(leaves, variant, groups.index(own), self.step_offsets[owner], key, rows))
        self._missing_counts = state.missing_counts(self.step_offsets, gate.ledger[STEPS])

        sections = (self._params, self._grads, self._rest)
        self.plan = Plan(
            algorithm,
            sections,
            tensors,
            self._labels.__getitem__,
            len(groups),
            gate,
            also_written=list(self._row_values),
            tied=self._tied,
        )
        clip_value, seed = settings.values["clip_value"], settings.values["seed"]
        for row, own in zip(self.plan.options, groups, strict=True):
            row[:] = options_row(
                own.options, own.weight_decay, own.decoupled_weight_decay, own.maximize, clip_value, seed
            )
        self._rates = [(own.own_lr, own.lr_scale) for own in groups]
        self.has_group_schedule = any(callable(own.own_lr) for own in groups)
        self.written_lr: Rate | None = None
        self.reusable = not self._coalesced  # The next Rows will name other rows.
        self.state_leaves = self._rest.leaves
        self._squares_in_float16 = any(
            t.variant
            and t.variant.state == "float16"
            and any(algorithm.slots[s].squared for s in t.variant.slots)
            for t in tensors
        )

    def concerns(self) -> dict[str, str]:
        """What may well be a mistake, by a key that lets the optimizer say each thing once."""
        found = {
            f"group {pattern}": f"the group {pattern!r} matches no path, such as {self._paths[:3]}"
            for pattern in self._settings.unmatched_patterns(self._paths)
            if self._paths
        }
        if self._squares_in_float16:
            found["float16"] = (
                "state in float16 cannot hold the square of a gradient below about 2e-4, so steps may be "
                'far too large; state_dtype="bfloat16" has the range in the same memory'
            )
        if self._missing_counts:
            found[self._missing_counts] = self._missing_counts
        fresh = [path for path in self.step_offsets if path not in self._state.entries]
        if fresh and (
            unclaimed := sorted(self._state.loaded.intersection(self._state.entries).difference(self._paths))
        ):
            found[f"unclaimed {unclaimed[:5]}"] = (
                f"no parameter claims the loaded state of {unclaimed[:5]}, while {fresh[:5]} start afresh; "
                "were the parameters renamed?"
            )
        return found

    def commit(self, held: list[Buffer]) -> None:
        """Store the new state, and let go of the caller's arrays, which `held` keeps for this one step."""
        self._state.entries.update(self._made)
        self._state.loaded.difference_update(self.step_offsets)
        self._state.changes.seen = False
        held += [
            buffer
            for section in (self._params, self._grads, self._rest)
            for buffer in section.buffers
            if buffer
        ]
        del self._params, self._grads, self._rest, self._made

    def set_rates(self, lr: Rate, steps: int) -> None:
        base = rate_at(lr, steps)
        for group, (own, scale) in enumerate(self._rates):
            self.plan.options[group, LR] = (base if own is None else rate_at(own, steps)) * scale
        self.written_lr = None if callable(lr) or self.has_group_schedule else lr

    def clear_row_values(self) -> None:
        while self._row_values:
            on_host(self._row_values.popitem()[1])[...] = 0

    def _owners(self, grad_positions: list[int | None]) -> list[str]:
        """Describe the parameters, and return the path that each one's state is under."""
        described = {}
        for index, (leaf, position) in enumerate(zip(self._params.leaves, grad_positions, strict=True)):
            try:
                described[self._paths[index]] = buffer = describe(leaf, self._labels[index])
            except (TypeError, ValueError):
                if position is None:  # What is not updated need not be an array.
                    continue
                raise
            if position is not None:
                checks.check_param(buffer.layout, self._labels[index])
                self._params.buffers[index] = buffer
        owners = owners_of_ties(described, self._settings, self._state)
        positions = {path: index for index, path in enumerate(self._paths)} if owners else {}
        for path, owner in owners.items():
            if self._params.buffers[positions[path]]:  # The owner is watched even if it has no gradient.
                self._params.buffers[positions[owner]] = described[owner]
                self._tied.append((positions[owner], positions[path]))
        return [owners.get(path, path) for path in self._paths]

    def _streams(
        self, index: int, position: int, owner: str, own: PathSettings
    ) -> tuple[tuple[int, ...], Variant, Table | None]:
        param, grad_leaf = self._params.buffers[index], len(self._paths) + position
        assert param is not None
        grad, label, rows = self._grads.leaves[position], self._labels[grad_leaf], None
        if isinstance(grad, Rows):
            rows, grad_leaf = self._rows(grad, label, param)
            grad_dtype = self._rest.leaves[grad_leaf - len(self._labels)].dtype.name
        else:
            self._grads.buffers[position] = buffer = describe(grad, label)
            checks.check_gradient(buffer.layout, label, param.layout, self.zero_grads)
            grad_dtype = buffer.layout.dtype

        names = self._algorithm.slots_for(own.options)
        compensated = own.rounding == "compensated" and param.layout.dtype in HALVES
        entry = self._made.get(owner) or self._entry(owner, param, own, names, compensated)
        leaves, slots = [index, grad_leaf], []
        for name in (*names, *["residual"] * compensated):
            leaf, buffer = self._add(entry[name], f"the state {name!r} of {owner!r}")
            leaves.append(leaf)
            slots.append((buffer.layout, self._labels[leaf]))
        if compensated:
            checks.check_residual(*slots.pop(), param.layout)
        checks.check_slots(slots, param.layout)
        state_dtype = slots[0][0].dtype if slots else compute_type(param.layout.dtype)
        clips = self._settings.values["clip_value"] is not None
        l2 = own.weight_decay != 0 and not own.decoupled_weight_decay
        dtypes = (param.layout.dtype, grad_dtype, state_dtype)
        return (
            tuple(leaves),
            Variant(self._algorithm, *dtypes, names, own.rounding, clips, self.zero_grads, l2),
            rows,
        )

    def _entry(
        self, path: str, param: Buffer, own: PathSettings, names: tuple[str, ...], compensated: bool
    ) -> Mapping[str, Any]:
        found: dict[str, Any] | None = self._state.entries.get(path)
        new: dict[str, Any] = {}
        if found is None:
            dtype = (
                param.layout.dtype
                if own.state_dtype == "param"
                else own.state_dtype or compute_type(param.layout.dtype)
            )
            for number, name in enumerate(names):
                initial = self._algorithm.slots[name].initial
                new[name] = allocate_like(
                    param, dtype, getattr(own.options, initial) if initial else 0.0, number
                )
        else:
            check_slot_names(path, found, names)
            for number, (name, array) in enumerate(found.items() if path in self._state.loaded else ()):
                buffer = describe(array, f"the state {name!r} of {path!r}")
                if buffer.layout.shape == param.layout.shape and not is_laid_out_like(
                    buffer.layout, param.layout
                ):
                    new[name] = allocate_like(param, buffer.layout.dtype, on_host(buffer), number)
        if compensated and "residual" not in (found or ()):
            new["residual"] = allocate_like(param, RESIDUAL, 0.0, len(names))
        if found is not None and not new:
            return found
        self._made[path] = {**(found or {}), **new}
        return self._made[path]

    def _rows(self, rows: Rows, label: str, table: Buffer) -> tuple[Table, int]:
        """The distinct rows, and the leaf that holds their summed gradient."""
        if (key := (id(rows), table.address)) not in self._coalesced:
            values = describe_values(rows, label, table.layout)
            if self.zero_grads:
                checks.check_writable(values.layout, f"with zero_grads, {label}")
                self._row_values[self._add(on_host(values), label)[0]] = values
            indices, summed = coalesce(rows.indices, values, label, table.layout)
            self._coalesced[key] = indices, self._add(summed, label)[0]
        return self._coalesced[key]

    def _add(self, array: Any, label: str) -> tuple[int, Buffer]:
        buffer = describe(array, label)
        self._rest.leaves.append(array)
        self._rest.buffers.append(buffer)
        self._labels.append(label)
        return len(self._labels) - 1, buffer


def rate_at(lr: Rate, steps: int) -> float:
    return non_negative(f"the lr that the schedule gave for step {steps}", lr(steps)) if callable(lr) else lr
