"""What lasts from step to step: the tensors that have been met, their forms, and their options.

A plan holds none of the caller's arrays and no address of theirs that a step would trust. Routines fill
its frame afresh in every step, and call the methods here for whatever is new to them.
"""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from ..backends.arrays import Allocator, allocate_like
from ..codegen.coefficients import option_cells
from ..codegen.definition import Algorithm
from ..codegen.variant import Variant
from ..common.counts import Counts
from ..common.dtypes import RESIDUAL, compute_type
from ..common.layout import Buffer, Layout
from ..common.records import CELL, Table, address_of, object_at
from ..common.tables import CLEAR, FIRST_SLOT, GRAD, MEASURE, PARAM, SURVEY, UPDATE, Form, Job
from ..formats.blockwise import BY_NAME, STATE_DTYPES, format_by_size, slot_dtype
from ..interop.block_array import as_quantized
from ..interop.buffers import read_as
from ..interop.held import READ, WRITE, Held
from . import checks, factors, forms
from .admission import AGAIN
from .engine import Engine
from .forms import Named, Template
from .frame import Frame, Tensor
from .overlap import first_clash

ZEROS = ...  # A gradient that takes part in the step, but has no memory.
_SPARE_FORMS = 4096


class Plan:
    def __init__(self, algorithm: Algorithm | None, counts: Counts, guarded: bool) -> None:
        self.algorithm, self.counts, self.can_guard = algorithm, counts, guarded
        self.paths = [""]  # by tensor, if it knows them so
        self.tensors, self.jobs, self.forms = Table(Tensor), Table(Job), Table(Form)
        self.templates: list[Template] = []
        self.variants: set[Variant] = set()
        self.form_layouts: list[list[Layout]] = []
        self._template_numbers: dict[Template, int] = {}
        self._forms_by_key: dict[int, int] = {}
        self._leaves, self._sorting_memory = np.zeros(0, np.int64), (bytearray(), bytearray())
        self.frame = Frame(tie_memory=id(self._sorting_memory[0]), span_memory=id(self._sorting_memory[1]))
        self.address, self.work = int(address_of(self.frame)), self.frame.work
        self.options = np.zeros((0, option_cells(algorithm) if algorithm else 0))
        self.work.guarded, self.work.option_bytes = guarded, self.options.shape[1] * CELL
        self.allocator: Allocator = allocate_like
        self.is_worn = False  # It has far more of something than its tensors can be using.
        self.engine = Engine(algorithm, self.frame, self.jobs, counts, self.paths)
        self.frame.exact = bool(algorithm and algorithm.derives)
        self.work.clip_norm, self.work.weight = math.inf, 1.0

    def reserve(self, tensors: int) -> None:
        if tensors > len(self.tensors):
            self.frame.tensors, self.work.jobs = self.tensors.reserve(tensors), self.jobs.reserve(tensors)
            self._leaves = np.resize(self._leaves, len(self.tensors))
            self.frame.leaves = address_of(self._leaves)

    def leaves(self) -> NDArray[np.int64]:
        return self._leaves[: self.frame.leaf_count]

    def job_paths(self) -> list[str]:
        return [self.paths[index] for index in self.jobs.columns()["tensor"][: self.work.job_count].tolist()]

    def template_number(self, template: Template) -> int:
        if template not in self._template_numbers:
            self._template_numbers[template] = len(self.templates)
            self.templates.append(template)
        return self._template_numbers[template]

    def add_group(self, row: Sequence[float]) -> int:
        group = self.work.group_count
        if group == len(self.options):
            self.options = np.resize(self.options, (2 * group + 1, self.options.shape[1]))
            self.work.options = address_of(self.options)
        self.options[group], self.work.group_count = row, group + 1
        return group

    def weigh_gradients(self, weight: float) -> None:
        self.work.weight = weight
        if not self.work.guarded:  # Otherwise the verdict sets the factor.
            self.counts.catch_up()
            self.counts.ledger.factor = weight

    def allocate_like(self, param: Layout, dtype: str, content: Any, number: int) -> Any:
        return self.allocator(self.engine.backend_for(param.device), param, dtype, content, number)

    def label(self, index: int, operand: int) -> str:
        raise NotImplementedError

    def adopt(self, held: Held, index: int) -> None:
        """Give the tensor that keeps this one's state a template, a group, a counter and the state."""
        raise NotImplementedError

    def readopts(self, held: Held, index: int) -> bool:
        """A chance to change the state, when a tensor comes in a new layout."""
        return False

    def param_of(self, held: Held, index: int) -> Buffer:
        label = self.label(index, PARAM)
        param = held.describe(object_at(self.tensors[index].param), label, WRITE)
        checks.check_param(param.layout, label)
        return param

    def form_for(self, held: Held, index: int, key: int, any_size: int) -> int:
        if key not in self._forms_by_key:
            if self.readopts(held, index):
                return AGAIN
            self._forms_by_key[key] = self._examine(held, index, key, bool(any_size))
        return self._forms_by_key[key]

    def refuse_address(self, held: Held, index: int, operand: int) -> NoReturn:
        self._operands(held, index)
        raise ValueError(f"{self.label(index, operand)} changed while the step was reading it")

    def check_overlap(self, held: Held) -> None:
        found = []
        for job in map(self.jobs.__getitem__, range(self.work.job_count)):
            operands, form = self._operands(held, job.tensor), self.forms[job.form]
            found += [
                (place, named, bool(form.operands[place].written)) for place, named in enumerate(operands)
            ]
            if job.tensor in held.cleared:
                found.append((GRAD, Named(held.cleared[job.tensor], operands[GRAD].label), True))
        # Parameters come first, and explain the rest.
        found = sorted((item for item in found if item[1].buffer.layout.size), key=lambda item: item[0])
        buffers = [named.buffer._replace(layout=named.buffer.layout.in_bytes()) for _, named, _ in found]
        if pair := first_clash(buffers, [written for *_, written in found]):
            one, other = (found[number][1].label for number in pair)
            raise ValueError(
                f"{one} and {other} share memory, and the step writes to it. Give each its own; a tied "
                "weight must be the same view each time, with the same gradient array"
            )

    def _keeper(self, index: int) -> Tensor:
        return self.tensors[self.tensors[index].owner if self.frame.shares_state else index]

    def _operands(self, held: Held, index: int) -> list[Named]:
        """Those that the kernels use."""
        tensor, keeper = self.tensors[index], self._keeper(index)
        template, state = self.templates[keeper.template], [*keeper.state][: keeper.state_count]  # type: ignore[misc]
        values = [
            *map(object_at, (tensor.param, tensor.row_sums if tensor.row_indices else tensor.grad, *state))
        ]
        # Untyped bytes have no shape of their own, and take that of any operand that has one.
        shapes = [tuple(getattr(value, "shape", ())) for value in values if template.untyped]
        shape, operands = max(shapes, key=len, default=()) or None, list[Named]()
        for place, value in enumerate(values):
            is_residual = place == FIRST_SLOT + len(template.state)
            if is_residual and (
                value is None or not forms.is_compensated(template, operands[PARAM].buffer.layout)
            ):
                break
            if value is ZEROS and not self.algorithm:
                break
            is_read = self.frame.reads_only or (place == GRAD and not self.work.zero_grads)
            buffer = held.describe(value, label := self.label(index, place), READ if is_read else WRITE)
            slot = (*[""] * FIRST_SLOT, *template.state, "")[place]
            own = self.algorithm.slots.get(slot) if self.algorithm else None
            if (
                own and self.frame.borrows_state and buffer.layout.dtype == "uint8"
            ):  # torch has no type for it.
                param = operands[PARAM].buffer.layout
                found = format_by_size(param.size, buffer.layout.size, own.is_signed)
                buffer = as_quantized(
                    buffer, param.shape, found or BY_NAME[slot_dtype(STATE_DTYPES[0], own.is_signed)], label
                )
            if template.untyped:
                dtype = compute_type(template.untyped) if (own.wide if own else slot) else template.untyped
                own_shape = self.algorithm.shape_of(slot, shape) if self.algorithm and shape else shape
                buffer = read_as(buffer, label, RESIDUAL if is_residual else dtype, own_shape)
                shape = buffer.layout.shape if place == PARAM else shape
            checks.check_readable(buffer, label)
            operands.append(Named(buffer, label))
        return operands

    def _examine(self, held: Held, index: int, key: int, any_size: bool) -> int:
        operands, some_rows = self._operands(held, index), bool(self.tensors[index].row_indices)
        layouts, zero_grads = [named.buffer.layout for named in operands], bool(self.work.zero_grads)
        if self.frame.reads_only:
            checks.check_float(layouts[GRAD], operands[GRAD].label)
            variant, passes, written = None, [MEASURE], [False, False]
        else:
            template = self.templates[self._keeper(index).template]
            variant = forms.checked_variant(self.algorithm, template, operands, zero_grads, some_rows)
            written = [place != GRAD or zero_grads for place in range(len(layouts))]
            passes = [UPDATE, *[MEASURE] * self.can_guard] if variant else []
            passes += [SURVEY] * bool(self.engine.stages)
            if zero_grads and len(layouts) > GRAD and (self.can_guard or not variant):
                passes.append(CLEAR)  # For when no update clears them.
        form = forms.build(layouts, written, variant, passes, self.engine.backend_for, any_size, some_rows)
        form.key, number = key, len(self.form_layouts)
        self.work.forms = self.forms.reserve(number + 1)
        self.forms[number] = form
        self.form_layouts.append(layouts)
        if variant and variant.has_derived and self.engine.stages and layouts[PARAM].size:
            self.engine.stages.derived[number] = len(layouts), factors.derived_layout(variant, layouts[PARAM])
        self.is_worn |= number > _SPARE_FORMS + 4 * len(self.tensors)
        self.variants.update([variant] if variant else ())
        return number
