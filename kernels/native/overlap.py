"""The quick half of the check that no operand that is written shares a byte with another.

It compares the stretches of memory that operands span. Those that it cannot tell apart go to the plan, for
the exact check in `overlap.py`.
"""

from ctypes import sizeof
from typing import cast

from ..common.records import Pointer, Record, record
from ..common.work import GRAD, MAX_OPERANDS, Job, Work
from ..compiler.routines import routine
from .capi import room
from .context import Frame

_SOLID = -1


@record
class Span(Record):
    low: int
    high: int
    operand: int  # its form times MAX_OPERANDS, plus its place there; or _SOLID
    reach: int  # once they are sorted: the highest `high` so far


@routine
def _span_of(frame: Frame, job: Job, place: int, span: Span) -> None:
    operand, address = frame.forms[job.form].operands[place], job.addresses[place]
    span.low = address + operand.low
    span.high = address + (operand.high if operand.high else job.size * operand.itemsize)
    span.operand = job.form * MAX_OPERANDS + place if operand.period else _SOLID


@routine
def _interleave(frame: Frame, one: Span, other: Span) -> bool:
    """Whether each keeps to the other's gaps, as two blocks of columns of one matrix do."""
    if one.operand == _SOLID or other.operand == _SOLID:
        return False
    first = frame.forms[one.operand // MAX_OPERANDS].operands[one.operand % MAX_OPERANDS]
    second = frame.forms[other.operand // MAX_OPERANDS].operands[other.operand % MAX_OPERANDS]
    period, rest, shift = first.period, second.period, other.low - one.low
    while rest != period and rest:
        period, rest = rest, period % rest
    if not 0 <= shift < period:
        shift = (shift % period + period) % period
    return first.run <= shift and shift + second.run <= period


@routine
def sort_spans(source: Pointer[Span], target: Pointer[Span], count: int) -> Pointer[Span]:
    """By `low`, and stably. Returns whichever of the two ends up sorted."""
    width = 1
    while width < count:
        out = 0
        while out < count:
            left, middle = out, min(out + width, count)
            right, end = middle, min(middle + width, count)
            while out < end:
                # As arithmetic, since no CPU can foresee these branches.
                is_lower = source[min(right, end - 1)].low < source[left].low
                takes_right = (left >= middle) | (right < end) & is_lower
                span, copy = source[left + (right - left) * takes_right], target[out]
                copy.low, copy.high, copy.operand = span.low, span.high, span.operand
                left, right, out = left + 1 - takes_right, right + takes_right, out + 1
        source, target, width = target, source, width * 2
    return source


@routine
def _list_writes(frame: Frame, work: Work, spans: Pointer[Span], count: int) -> int:
    """Add the spans that one part writes after the first `count`, and return how many there are then."""
    for number in range(work.job_count):
        job = work.jobs[number]
        form, tensor = frame.forms[job.form], frame.tensors[job.tensor]
        for place in range(form.operand_count):
            # A table counts as written even in a step that names none of its rows.
            if form.operands[place].written and (job.size or form.operands[place].high):
                _span_of(frame, job, place, spans[count])
                count += 1
        if job.row_indices and tensor.cleared_high:
            span, count = spans[count], count + 1
            span.low, span.high, span.operand = tensor.cleared_low, tensor.cleared_high, _SOLID
    return count


@routine
def _writes_may_meet(frame: Frame) -> bool:
    most, count = 1, 0
    for part in range(frame.part_count):
        for number in range(frame.parts[part].job_count):
            most += frame.forms[frame.parts[part].jobs[number].form].operand_count + 1
    spans = cast(Pointer[Span], room(frame.span_memory, 2 * most * sizeof(Span)))
    for part in range(frame.part_count):
        count = _list_writes(frame, frame.parts[part], spans, count)
    ordered, reach = sort_spans(spans, cast(Pointer[Span], spans + most * sizeof(Span)), count), 0
    frame.spans, frame.span_count = ordered, count
    for number in range(count):
        reach = ordered[number].reach = max(reach, ordered[number].high)
    for number in range(count):
        later = number + 1
        while later < count and ordered[later].low < ordered[number].high:
            if not _interleave(frame, ordered[number], ordered[later]):
                return True
            later += 1
    return False


@routine
def _reads_may_meet(frame: Frame, work: Work) -> bool:
    spans, count, read = cast(Pointer[Span], frame.spans), frame.span_count, Span()
    for number in range(work.job_count):
        job = work.jobs[number]
        form = work.forms[job.form]
        if not job.size or form.operand_count <= GRAD or form.operands[GRAD].written:
            continue
        _span_of(frame, job, GRAD, read)
        first, length = 0, count  # Find the first written span that reaches past this one's start.
        while length > 1:
            half = length >> 1
            first, length = first + half * (spans[first + half - 1].reach <= read.low), length - half
        while first < count and spans[first].low < read.high:
            if spans[first].high > read.low and not _interleave(frame, spans[first], read):
                return True
            first += 1
    return False


@routine
def check_overlap(frame: Frame, writes_moved: bool) -> None:
    may_meet = writes_moved and _writes_may_meet(frame)
    for part in range(frame.part_count):
        may_meet = may_meet or (frame.span_count != 0 and _reads_may_meet(frame, frame.parts[part]))
    if may_meet:
        frame.dispatcher.check_overlap(frame.reader.held)
