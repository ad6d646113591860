"""The records through which a plan tells the back ends what to do. docs/architecture.md defines the terms."""

from typing import Annotated, NamedTuple

from .records import Pointer, Record, record

MAX_SLOTS = 8
PARAM, GRAD, FIRST_SLOT = range(3)  # The order of a tensor's operands. Then: average, residual, derived.
MAX_OPERANDS = FIRST_SLOT + MAX_SLOTS + 2

MAX_SUMS = 3
MEAN_OPERANDS = 4  # a parameter, a source, a residual and a target

UPDATE, MEASURE, CLEAR, REDUCE, MEANS, PASSES = range(6)
ONLY_CPU = 1  # `Work.devices` when no GPU takes part
WHOLE_STEP, ONLY_COUNT = -1, -2  # in place of one pass
# When a finite gradient can become infinite on its way to the compute type.
NEVER, IF_MAGNIFIED, ALWAYS = range(3)
STAGED, SWAPPED, WRITTEN, INDEXED, IN_BLOCKS = 1, 2, 4, 8, 16  # An operand's flags in a geometry.
# A geometry's cells. After the shape: each operand's flags and strides.
NDIM, WHOLE_ROWS, BY_RANGES, SHAPE = range(4)


class Geometry(NamedTuple):
    """How the operands of a tensor that is not flat line up."""

    shape: tuple[int, ...]  # at least two axes
    strides: tuple[tuple[int, ...], ...]
    flags: tuple[int, ...]
    whole_rows: bool  # a tile of several rows is one run of memory, in place or once staged

    @property
    def transposes(self) -> bool:
        return any(abs(strides[-1]) > abs(strides[-2]) > 0 for strides in self.strides)

    @property
    def by_ranges(self) -> bool:
        """Whether a tile is a range of elements, which may start in the middle of a row."""
        return any(flags & IN_BLOCKS for flags in self.flags)

    def words(self) -> list[int]:
        words = [len(self.shape), self.whole_rows, self.by_ranges, *self.shape]
        for flags, strides in zip(self.flags, self.strides, strict=True):
            words += (flags, *strides)
        return words


class AxisMean(NamedTuple):
    """Means along one axis of a tensor. Each tuple but `shape` has an item for each operand."""

    operands: tuple[int, ...]  # their places in the job
    of_rows: bool  # whether the source is the row margin, and not the gradient
    itemsizes: tuple[int, ...]
    swapped: tuple[bool, ...]
    length: int
    steps: tuple[int, ...]
    shape: tuple[int, ...]  # of the other axes
    strides: tuple[tuple[int, ...], ...]


@record
class Launch(Record):
    """How a back end runs one pass over the tensors of one form."""

    kernel: int
    first_operand: int
    operand_count: int
    geometry: int  # where the back end keeps its cells; 0 for a flat tensor
    width: int  # of a row
    tile_rows: int
    tile_columns: int


@record
class Operand(Record):
    itemsize: int
    written: int
    # The bytes that it may touch, from its address. With no `high`, they follow from the job's size.
    low: int
    high: int
    # If it has gaps, it keeps to the first `run` bytes of each `period`, counted from `low`.
    period: int
    run: int
    block_bytes: int  # that `blockwise.BLOCK` elements take. A piece starts at a multiple of those.


@record
class DispatchEntry(Record):
    """A combination of operands that has been checked, and how to run each pass over it."""

    key: int
    device: int
    size: int  # or -1 if it serves for every size
    parts: int  # for a size of -1: the reals in each of the gradient's elements
    in_float64: int
    overflows: int
    operand_count: int
    launches: Annotated[Pointer[Launch], PASSES]
    operands: Annotated[Pointer[Operand], MAX_OPERANDS]


@record
class Task(Record):
    """One tensor's part in one step."""

    tensor: int
    entry: int
    size: int  # elements to visit
    group: int  # its row of options
    count_offset: int  # its place among the counts
    in_float64: int
    noise_key: int
    row_indices: int  # the address of the rows to update, when they are not all
    addresses: Annotated[Pointer[int], MAX_OPERANDS]


@record
class Triple(Record):
    """A sum of squares three times: plain, of shrunken values and of magnified ones. Or a survey's sums."""

    plain: float
    shrunk: float
    magnified: float
    constants: int  # for a survey to read


@record
class TensorSums(Record):
    values: Annotated[Pointer[float], MAX_SUMS]
    size: float  # of the whole tensor


@record
class Norm(Record):
    """Of one job's gradient, as it was given."""

    tensor: int
    value: float


@record
class StepCounters(Record):
    """An optimizer's progress, the last verdict, and the rules for the next. Each tensor's count follows."""

    steps: float
    loss_scale: float
    good_steps: float
    skips_in_a_row: float
    applied: int  # No float, which keeps float64 out of the GPU kernels that read it.
    norm: float
    factor: float  # that gradients are multiplied by
    unscale: float  # the same, before clipping
    clip_eps: float
    growth: float
    backoff: float
    interval: float


@record
class Work(Record):
    """One step."""

    tasks: Pointer[Task]
    task_count: int
    entries: Pointer[DispatchEntry]
    version: int  # changes with the number of jobs, or with the form or size of any
    devices: int  # bit `device + 1` for each one that has elements to visit
    options: int
    option_bytes: int  # in each group's row
    group_count: int
    counters: Pointer[StepCounters]
    carried: int  # how many coefficients each tensor keeps
    first_carried: int  # in cells after its count
    sums: Pointer[TensorSums]  # for each job, if the algorithm takes any
    is_reduced: int  # whether the host has filled those in
    overall: int  # the address of the totals and then the peaks of what the tensors carry, or 0
    guarded: int  # whether the norm is measured first, and decides the step
    clip_norm: float
    weight: float  # of the gradients: less than 1 if they are sums
    norms: Pointer[Norm]  # for the measure to fill, or null
    zero_grads: int
    overflows: int
    made_count: int  # the jobs so far, while a step is making them
    per_shape: int  # whether tensors in C order get a form for each shape
    # The CPU's compiled step and its first argument, if the step needs no Python between its passes.
    step_code: int
    step_state: int
