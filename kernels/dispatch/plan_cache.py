"""The dispatch cache: each combination of operand layouts that has been checked, with its compiled passes."""

from ..arrays.buffers import is_torch, read_as
from ..common.records import Table, object_at
from ..common.work import CLEAR, FIRST_SLOT, GRAD, MEASURE, PARAM, REDUCE, UPDATE, LaunchPlan
from ..formats.dtypes import RESIDUAL, compute_type
from ..formats.layout import Layout
from ..native.context import BLENDED, COMPACT
from ..native.keep_alive import READ, WRITE, KeepAlive
from ..native.tasks import ZEROS
from . import validate
from .option_arrays import OptionArrays
from .plan_builder import Named, build_plan, checked_variant, derived_layout
from .state_builder import needs_residual
from .tables import Tables


class PlanCache:
    def __init__(self, tables: Tables, can_guard: bool, option_arrays: OptionArrays) -> None:
        self._tables = tables
        self._can_guard = can_guard
        self._option_arrays = option_arrays
        self._plans = Table(LaunchPlan)
        # A key is a 64-bit digest of the layouts, which are not compared on a hit. The chance of any
        # collision among 4,096 keys is about 5e-13.
        self.by_key: dict[int, int] = {}
        self.layouts: list[list[Layout]] = []

    def add(self, keep_alive: KeepAlive, index: int, key: int, any_size: bool) -> int:
        """Check a tensor's operands, compile each pass over them, and return the new plan's number."""
        tables = self._tables
        operands = self.operands(keep_alive, index)
        spec = tables.specs[tables.state_owner(index).spec]
        tensor = tables.tensors[index]
        some_rows = bool(tensor.row_indices)
        mask_stride = tensor.mask_stride if some_rows and tensor.row_mode != COMPACT else None
        part = tables.parts[spec.part]
        zero_grads = bool(tables.context.zero_grads)
        layouts = [named.buffer.layout for named in operands]
        if tables.context.reads_only:
            validate.check_float(layouts[GRAD], operands[GRAD].label)
            variant = None
            passes = [MEASURE]
            written = [False, False]
        else:
            if mask_stride is not None:
                validate.check_gradient(layouts[GRAD], operands[GRAD].label, layouts[PARAM], zero_grads)
            try:
                variant = checked_variant(part.algorithm, spec, operands, zero_grads, some_rows)
            except ValueError:
                self._check_params_overlap(keep_alive)  # Wrong slices of one buffer explain a wrong shape.
                raise
            written = [place != GRAD or zero_grads for place in range(len(layouts))]
            arrays = variant and self._option_arrays.fitted(
                keep_alive, index, variant.algorithm, layouts[PARAM]
            )
            if variant and arrays:
                variant = variant._replace(arrays=tuple((name, arrays[name].dtype) for name in arrays))
                layouts += arrays.values()
                written += [False] * len(arrays)
            is_needed = {
                UPDATE: variant,
                MEASURE: variant and self._can_guard,
                REDUCE: part.reductions,
                # An update clears the gradients itself, so CLEAR is for a step without an update.
                CLEAR: zero_grads and len(layouts) > GRAD and (self._can_guard or not variant),
            }
            passes = [kind for kind in is_needed if is_needed[kind]]
        if variant and some_rows and tensor.row_mode == BLENDED:  # The operands line up as in a dense step.
            variant = variant._replace(blends=True)
            some_rows = False
            mask_stride = None
        plan = build_plan(
            layouts,
            written,
            variant,
            passes,
            part.backend_for,
            any_size,
            some_rows and mask_stride is None,
            mask_stride,
        )
        plan.key = key
        number = len(self.layouts)
        tables.context.plans = self._plans.reserve(number + 1)
        for each_part in tables.parts:
            each_part.work.plans = tables.context.plans
        self._plans[number] = plan
        self.by_key[key] = number
        self.layouts.append(layouts)
        if variant and variant.has_derived and part.reductions:
            part.reductions.derived[number] = len(layouts), derived_layout(variant, layouts[PARAM])
        return number

    def check_overlap(self, keep_alive: KeepAlive) -> None:
        """Refuse a step in which an array that is written shares a byte with any other."""
        found = []
        for part in self._tables.parts:
            for task in map(part.tasks.__getitem__, range(part.work.task_count)):
                operands = self.operands(keep_alive, task.tensor)
                plan = self._plans[task.plan]
                for name, buffer in self._option_arrays.buffers(keep_alive, task.tensor).items():
                    operands.append(Named(buffer, self._option_arrays.label(task.tensor, name)))
                found += [
                    (place, named, bool(plan.operands[place].written)) for place, named in enumerate(operands)
                ]
                if task.tensor in keep_alive.cleared:
                    found.append((GRAD, Named(keep_alive.cleared[task.tensor], operands[GRAD].label), True))
        _refuse_clash(found)

    def _check_params_overlap(self, keep_alive: KeepAlive) -> None:
        tables = self._tables
        params = []
        for index in tables.leaves():
            tensor = tables.tensors[index]
            label = tables.label(index, PARAM)
            if tensor.owner == index and tensor.reading.address and tables.grad(index) is not None:
                params.append((PARAM, Named(keep_alive.describe(tables.param(index), label), label), True))
        _refuse_clash(params)

    def operands(self, keep_alive: KeepAlive, index: int) -> list[Named]:
        """Return a labelled buffer for each array of the tensor that the kernels use, in operand order."""
        tables = self._tables
        context = tables.context
        tensor = tables.tensors[index]
        state_owner = tables.state_owner(index)
        spec = tables.specs[state_owner.spec]
        state = [*state_owner.state][: state_owner.state_count]  # type: ignore[misc]
        algorithm = tables.parts[spec.part].algorithm
        grad = tensor.coalesced if tensor.row_indices else tensor.grad
        values = [*map(object_at, (tensor.param, grad, *state))]
        # Untyped bytes have no shape of their own, and take that of any operand that has one.
        shapes = [tuple(getattr(value, "shape", ())) for value in values if spec.untyped]
        shape = max(shapes, key=len, default=()) or None
        operands = list[Named]()
        for place, (value, slot) in enumerate(zip(values, ("", "", *spec.state, ""), strict=False)):
            is_residual = place == FIRST_SLOT + len(spec.state)
            if is_residual and (
                value is None or not needs_residual(spec.rounding, operands[PARAM].buffer.layout)
            ):
                break
            if value is ZEROS and not algorithm:
                break
            is_read = context.reads_only or (place == GRAD and not context.zero_grads)
            buffer = keep_alive.describe(
                value, label := tables.label(index, place), READ if is_read else WRITE
            )
            declared = algorithm.slots.get(slot) if algorithm else None
            if spec.untyped:
                dtype = compute_type(spec.untyped) if (declared.wide if declared else slot) else spec.untyped
                own_shape = algorithm.shape_of(slot, shape) if algorithm and shape else shape
                buffer = read_as(buffer, label, RESIDUAL if is_residual else dtype, own_shape)
                shape = buffer.layout.shape if place == PARAM else shape
            validate.check_readable(buffer, label)
            operands.append(Named(buffer, label))
        return operands


def _refuse_clash(operands: list[tuple[int, Named, bool]]) -> None:
    """Refuse operands that overlap. Each comes with its place in its task, and whether it is written."""
    # Parameters come first, since an overlap of theirs explains the rest.
    found = sorted((item for item in operands if item[1].buffer.layout.size), key=lambda item: item[0])
    buffers = [named.buffer._replace(layout=named.buffer.layout.in_bytes()) for _, named, _ in found]
    if pair := validate.first_clash(buffers, [written for *_, written in found]):
        one, other = (found[number][1].label for number in pair)
        first, second = (found[number][1].buffer for number in pair)
        are_params = all(found[number][0] == PARAM for number in pair)
        is_one_view = (first.address, first.layout) == (second.address, second.layout)
        if are_params and is_one_view and is_torch(first.owner) and first.owner is not second.owner:
            raise ValueError(
                f"{one} and {other} share memory, but are two tensors with a gradient each, as after "
                "load_state_dict(assign=True) on a tied model; tie them as one Parameter again, as in "
                "head.weight = embed.weight, and then make the optimizer"
            )
        raise ValueError(
            f"{one} and {other} share memory, and the step writes to it. Give each its own; a tied "
            "weight must be the same view each time, with the same gradient array, step and options"
        )
