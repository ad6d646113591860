"""The quick half of the check that no written operand shares a byte with another operand.

It compares the address ranges that operands span. If it cannot prove them disjoint, the dispatcher runs the
exact check, `first_clash` in `dispatch/validate.py`.
"""

from ctypes import sizeof
from typing import cast

from ..common.records import Pointer, Record, record
from ..common.work import GRAD, MAX_OPERANDS, Task, Work
from ..compiler.routines import inlined, routine
from .capi import room
from .context import StepContext

_SOLID = -1


@record
class Span(Record):
    """The address range from `low` up to `high` that an operand covers."""

    low: int
    high: int
    operand: int  # its launch plan times MAX_OPERANDS plus its position there, or _SOLID if it has no gaps
    reach: int  # the highest `high` of this span and all before it, set after sorting


@routine
def _span_of(context: StepContext, task: Task, place: int, span: Span) -> None:
    operand = context.plans[task.plan].operands[place]
    address = task.addresses[place]
    span.low = address + operand.low
    span.high = address + (operand.high if operand.high else task.size * operand.itemsize)
    span.operand = task.plan * MAX_OPERANDS + place if operand.period else _SOLID


@routine
def _interleave(context: StepContext, one: Span, other: Span) -> bool:
    """Return whether each operand lies in the other's gaps, as two column blocks of one matrix do."""
    if one.operand == _SOLID or other.operand == _SOLID:
        return False
    first = context.plans[one.operand // MAX_OPERANDS].operands[one.operand % MAX_OPERANDS]
    second = context.plans[other.operand // MAX_OPERANDS].operands[other.operand % MAX_OPERANDS]
    period = first.period
    rest = second.period
    shift = other.low - one.low
    while rest != period and rest:
        period, rest = rest, period % rest
    if not 0 <= shift < period:
        shift %= period
    return first.run <= shift and shift + second.run <= period


@routine
def sort_spans(source: Pointer[Span], target: Pointer[Span], count: int) -> Pointer[Span]:
    """Merge-sort spans stably by `low`, and return whichever of the two buffers holds the result."""
    width = 1
    while width < count:
        out = 0
        while out < count:
            left = out
            middle = min(out + width, count)
            right = middle
            end = min(middle + width, count)
            while out < end:
                # This uses arithmetic, because the CPU could not predict these branches.
                is_lower = source[min(right, end - 1)].low < source[left].low
                takes_right = (left >= middle) | (right < end) & is_lower
                span = source[left + (right - left) * takes_right]
                copy = target[out]
                copy.low = span.low
                copy.high = span.high
                copy.operand = span.operand
                left = left + 1 - takes_right
                right = right + takes_right
                out = out + 1
        source, target, width = target, source, width * 2
    return source


@routine
def _list_writes(context: StepContext, work: Work, spans: Pointer[Span], count: int) -> int:
    """Append the spans that one part writes after the first `count`, and return the new count."""
    for number in range(work.task_count):
        task = work.tasks[number]
        plan = context.plans[task.plan]
        tensor = context.tensors[task.tensor]
        for place in range(plan.operand_count):
            # An embedding table counts as written even if its sparse gradient has no rows in this step.
            if plan.operands[place].written and (task.size or plan.operands[place].high):
                _span_of(context, task, place, spans[count])
                count += 1
        if task.row_indices and tensor.cleared_high:
            span = spans[count]
            count = count + 1
            span.low = tensor.cleared_low
            span.high = tensor.cleared_high
            span.operand = _SOLID
    return count


@routine
def _writes_may_meet(context: StepContext) -> bool:
    """Sort the written spans into `context.spans`, and return whether any two may overlap."""
    most = 1
    count = 0
    for part in range(context.part_count):
        for number in range(context.parts[part].task_count):
            most += context.plans[context.parts[part].tasks[number].plan].operand_count + 1
    spans = cast(Pointer[Span], room(context.span_memory, 2 * most * sizeof(Span)))
    for part in range(context.part_count):
        count = _list_writes(context, context.parts[part], spans, count)
    ordered = sort_spans(spans, cast(Pointer[Span], spans + most * sizeof(Span)), count)
    reach = 0
    context.spans = ordered
    context.span_count = count
    for number in range(count):
        reach = ordered[number].reach = max(reach, ordered[number].high)
    for number in range(count):
        later = number + 1
        while later < count and ordered[later].low < ordered[number].high:
            if not _interleave(context, ordered[number], ordered[later]):
                return True
            later += 1
    return False


@inlined
def _meets_writes(context: StepContext, read: Span) -> bool:
    spans = cast(Pointer[Span], context.spans)
    first = 0  # Find the first written span that reaches past this one's start.
    length = context.span_count
    while length > 1:
        half = length >> 1
        first += half * (spans[first + half - 1].reach <= read.low)
        length -= half
    while first < context.span_count and spans[first].low < read.high:
        if spans[first].high > read.low and not _interleave(context, spans[first], read):
            return True
        first += 1
    return False


@routine
def _reads_may_meet(context: StepContext, work: Work) -> bool:
    """Return whether a gradient or an option's array, which are only read, may overlap a written span."""
    read = Span()
    for number in range(work.task_count):
        task = work.tasks[number]
        plan = work.plans[task.plan]
        for place in range(GRAD, plan.operand_count if task.size else 0):
            if not plan.operands[place].written:
                _span_of(context, task, place, read)
                if _meets_writes(context, read):
                    return True
    return False


@routine
def check_overlap(context: StepContext, writes_moved: bool) -> None:
    may_meet = writes_moved and _writes_may_meet(context)
    for part in range(context.part_count):
        may_meet = may_meet or (context.span_count != 0 and _reads_may_meet(context, context.parts[part]))
    if may_meet:
        context.dispatcher.check_overlap(context.reader.keep_alive)
