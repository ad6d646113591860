"""The dispatch cache: each combination of operand layouts that has been checked, with its compiled passes."""

from ..arrays.block_array import as_quantized
from ..arrays.buffers import read_as
from ..codegen.variant import Variant
from ..common.records import Table, object_at
from ..common.work import CLEAR, FIRST_SLOT, GRAD, MEASURE, PARAM, SURVEY, UPDATE, Form
from ..formats import blockwise
from ..formats.dtypes import RESIDUAL, compute_type
from ..formats.layout import Buffer, Layout
from ..native.keep_alive import READ, WRITE, Held
from ..native.tasks import ZEROS
from . import validate
from .passes import Named, build_entry, checked_variant, derived_layout
from .state import needs_residual
from .tables import Tables


class FormCache:
    def __init__(self, tables: Tables, can_guard: bool) -> None:
        self._tables, self._can_guard, self._forms = tables, can_guard, Table(Form)
        # A key is a 64-bit digest of the layouts, and equality is not confirmed. Among 4,096 keys, two
        # collide with a chance near 5e-13.
        self.by_key: dict[int, int] = {}
        self.layouts: list[list[Layout]] = []
        self.variants: set[Variant] = set()

    def add(self, held: Held, index: int, key: int, any_size: bool) -> int:
        """Check a tensor's operands, compile each pass over them, and return the number of their form."""
        tables, operands = self._tables, self.operands(held, index)
        template, some_rows = (
            tables.templates[tables.keeper(index).template],
            bool(tables.tensors[index].row_indices),
        )
        part, zero_grads = tables.parts[template.part], bool(tables.frame.zero_grads)
        layouts = [named.buffer.layout for named in operands]
        if tables.frame.reads_only:
            validate.check_float(layouts[GRAD], operands[GRAD].label)
            variant, passes, written = None, [MEASURE], [False, False]
        else:
            variant = checked_variant(part.algorithm, template, operands, zero_grads, some_rows)
            written = [place != GRAD or zero_grads for place in range(len(layouts))]
            is_needed = {
                UPDATE: variant,
                MEASURE: variant and self._can_guard,
                SURVEY: part.stages,
                # An update clears the gradients itself, so this is for a step that has none.
                CLEAR: zero_grads and len(layouts) > GRAD and (self._can_guard or not variant),
            }
            passes = [kind for kind in is_needed if is_needed[kind]]
        form = build_entry(layouts, written, variant, passes, part.backend_for, any_size, some_rows)
        form.key, number = key, len(self.layouts)
        tables.frame.forms = self._forms.reserve(number + 1)
        for own in tables.parts:
            own.work.forms = tables.frame.forms
        self._forms[number], self.by_key[key] = form, number
        self.layouts.append(layouts)
        if variant:
            self.variants.add(variant)
            if variant.has_derived and part.stages and layouts[PARAM].size:
                part.stages.derived[number] = len(layouts), derived_layout(variant, layouts[PARAM])
        return number

    def check_overlap(self, held: Held) -> None:
        """Refuse a step in which an array that is written shares a byte with any other."""
        found = []
        for part in self._tables.parts:
            for job in map(part.jobs.__getitem__, range(part.work.job_count)):
                operands, form = self.operands(held, job.tensor), self._forms[job.form]
                found += [
                    (place, named, bool(form.operands[place].written)) for place, named in enumerate(operands)
                ]
                if job.tensor in held.cleared:
                    found.append((GRAD, Named(held.cleared[job.tensor], operands[GRAD].label), True))
        # Parameters come first, since an overlap of theirs explains the rest.
        found = sorted((item for item in found if item[1].buffer.layout.size), key=lambda item: item[0])
        buffers = [named.buffer._replace(layout=named.buffer.layout.in_bytes()) for _, named, _ in found]
        if pair := validate.first_clash(buffers, [written for *_, written in found]):
            one, other = (found[number][1].label for number in pair)
            raise ValueError(
                f"{one} and {other} share memory, and the step writes to it. Give each its own; a tied "
                "weight must be the same view each time, with the same gradient array"
            )

    def operands(self, held: Held, index: int) -> list[Named]:
        """Describe the arrays of a tensor that the kernels use, in their order."""
        tables = self._tables
        frame, tensor, keeper = tables.frame, tables.tensors[index], tables.keeper(index)
        template, state = tables.templates[keeper.template], [*keeper.state][: keeper.state_count]  # type: ignore[misc]
        algorithm, grad = (
            tables.parts[template.part].algorithm,
            tensor.row_sums if tensor.row_indices else tensor.grad,
        )
        values = [*map(object_at, (tensor.param, grad, *state))]
        # Untyped bytes have no shape of their own, and take that of any operand that has one.
        shapes = [tuple(getattr(value, "shape", ())) for value in values if template.untyped]
        shape, operands = max(shapes, key=len, default=()) or None, list[Named]()
        for place, (value, slot) in enumerate(zip(values, ("", "", *template.state, ""), strict=False)):
            is_residual = place == FIRST_SLOT + len(template.state)
            if is_residual and (
                value is None or not needs_residual(template.rounding, operands[PARAM].buffer.layout)
            ):
                break
            if value is ZEROS and not algorithm:
                break
            is_read = frame.reads_only or (place == GRAD and not frame.zero_grads)
            buffer = held.describe(value, label := tables.label(index, place), READ if is_read else WRITE)
            own = algorithm.slots.get(slot) if algorithm else None
            if own and frame.borrows_state and buffer.layout.dtype == "uint8":
                buffer = _as_quantized(buffer, operands[PARAM].buffer.layout, own.is_signed, label)
            if template.untyped:
                dtype = compute_type(template.untyped) if (own.wide if own else slot) else template.untyped
                own_shape = algorithm.shape_of(slot, shape) if algorithm and shape else shape
                buffer = read_as(buffer, label, RESIDUAL if is_residual else dtype, own_shape)
                shape = buffer.layout.shape if place == PARAM else shape
            validate.check_readable(buffer, label)
            operands.append(Named(buffer, label))
        return operands


def _as_quantized(packed: Buffer, param: Layout, is_signed: bool, label: str) -> Buffer:
    """torch has no dtype for quantized state, so its size tells its format. If none fits, this raises."""
    usual = blockwise.BY_NAME[blockwise.slot_dtype(blockwise.STATE_DTYPES[0], is_signed)]
    codec = blockwise.format_by_size(param.size, packed.layout.size, is_signed) or usual
    return as_quantized(packed, param.shape, codec, label)
