"""The records through which the dispatcher tells the back ends what to do.

docs/architecture.md defines the terms.
"""

from typing import Annotated, NamedTuple

from .records import Int32, Pointer, Record, record

MAX_SLOTS = 8
MAX_ARRAYS = 3  # that stand for options: `lr_scale`, and the two ends of `bounds`
# A tensor's operands come in this order. After the slots come the average, the residual, the options' arrays
# and the derived buffer.
PARAM, GRAD, FIRST_SLOT = range(3)
MAX_OPERANDS = FIRST_SLOT + MAX_SLOTS + 2 + MAX_ARRAYS

MAX_SUMS = 3
MEAN_OPERANDS = 4  # a parameter, a source, a residual and a target

UPDATE, MEASURE, CLEAR, REDUCE, MEANS, PASSES = range(6)
ONLY_CPU = 1  # `Work.devices` when no GPU takes part
WHOLE_STEP, ONLY_COUNT = -1, -2  # given to a back end in place of a single pass
# These say when scaling and conversion to the compute type can make a finite gradient infinite.
NEVER = 0
IF_MAGNIFIED = 1
ALWAYS = 2
NARROW_FACTOR = 4  # A further bit beside those: the gradient is scaled in float32.
STAGED, SWAPPED, WRITTEN, INDEXED, IN_BLOCKS = 1, 2, 4, 8, 16  # an operand's flags in a geometry
# These index the result of `Geometry.words`. Each operand's flags and strides follow the shape.
NDIM, WHOLE_ROWS, BY_RANGES, SHAPE = range(4)


class Geometry(NamedTuple):
    """The shape and strides by which the back ends visit a tensor whose operands are not all flat."""

    shape: tuple[int, ...]  # at least two axes
    strides: tuple[tuple[int, ...], ...]
    flags: tuple[int, ...]
    whole_rows: bool  # whether a tile of several rows is contiguous, in place or once copied to scratch
    mask_stride: int | None = None  # in bytes, if a mask chooses the rows of a whole gradient

    @property
    def transposes(self) -> bool:
        return any(abs(strides[-1]) > abs(strides[-2]) > 0 for strides in self.strides)

    @property
    def by_ranges(self) -> bool:
        """True if a tile is a range of elements, which may start in the middle of a row."""
        return any(flags & IN_BLOCKS for flags in self.flags)

    @property
    def is_indexed(self) -> bool:
        """True if only chosen rows are visited."""
        return any(flags & INDEXED for flags in self.flags)

    def words(self) -> list[int]:
        words = [len(self.shape), self.whole_rows, self.by_ranges, *self.shape]
        for flags, strides in zip(self.flags, self.strides, strict=True):
            words += (flags, *strides)
        return words


class AxisMean(NamedTuple):
    """The means along one axis of a tensor. Every tuple except `shape` has one item per operand."""

    operands: tuple[int, ...]  # their positions among the task's operands
    of_rows: bool  # whether the source is the factored moment of the rows, rather than the gradient
    itemsizes: tuple[int, ...]
    swapped: tuple[bool, ...]
    length: int  # the size of the averaged axis
    steps: tuple[int, ...]  # the strides along that axis, in bytes
    shape: tuple[int, ...]  # the sizes of the other axes
    strides: tuple[tuple[int, ...], ...]


@record
class Launch(Record):
    """The kernel and tiling with which a back end runs one pass over the tensors of a launch plan."""

    kernel: int
    first_operand: int
    operand_count: int
    geometry: int  # the address of the back end's copy of the geometry's words, or 0 for a flat tensor
    width: int  # the number of elements in a row; or on a GPU, the number of blocks that take a mean
    tile_rows: int
    tile_columns: int


@record
class Operand(Record):
    """The memory that one operand of a launch plan occupies."""

    itemsize: int
    written: int
    # It spans these byte offsets from its address. If `high` is 0, the task's size gives the end.
    low: int
    high: int
    # If it has gaps, it uses only the first `run` bytes of every `period` bytes, counted from `low`.
    # For example, 3 columns of a float32 matrix with 10 columns have period 40 and run 12.
    period: int
    run: int
    block_bytes: int  # the size of `blockwise.BLOCK` elements; a chunk starts at a multiple of it


@record
class LaunchPlan(Record):
    """A combination of operand layouts that has been checked, with the launch for each pass over it."""

    key: int  # a digest of the layouts and the kernel spec
    device: int
    size: int  # the number of elements, or -1 if the plan serves every size
    components: int  # real numbers per gradient element (2 if complex); used when `size` is -1
    in_float64: int  # as in `StepInputs`
    state_bits: int  # likewise
    overflows: int  # NEVER, or the bits IF_MAGNIFIED, ALWAYS and NARROW_FACTOR
    operand_count: int
    launches: Annotated[Pointer[Launch], PASSES]
    operands: Annotated[Pointer[Operand], MAX_OPERANDS]


@record
class Task(Record):
    """One tensor's share of one step."""

    tensor: int  # its index in the table of tensors
    plan: int  # its index in `Work.plans`
    size: int  # elements to visit
    group: int  # its row in the table of options
    count_offset: int  # the position of its step count, in words after the `StepCounters`
    in_float64: Int32  # as in `StepInputs`
    state_bits: Int32  # likewise
    noise_key: int
    row_indices: int  # the address of the indices of the rows to update, or of a mask; or 0
    addresses: Annotated[Pointer[int], MAX_OPERANDS]


@record
class StepInputs(Record):
    """What a task's constants depend on besides its options. Each address is 0 if the thing is absent."""

    step: float  # the tensor's own step, counted from 1
    optimizer_step: float
    in_float64: int  # whether the arithmetic is float64, and not float32
    state_bits: int  # the state's bits of mantissa if it is narrower than the arithmetic, or else 0
    factor: float  # the multiplier of the gradient, which unscales and clips it
    norm: float  # the gradient's norm, or 0 if it was not measured
    carried: int  # the address of the coefficients that the tensor's last step left
    sums: int  # the address of its `TensorSums`
    overall: int  # `Work.overall`


@record
class Triple(Record):
    """A sum of squares at three scales, so that one is always in range; or the sums of a reduction pass."""

    plain: float
    shrunk: float
    magnified: float
    constants: int  # the address of the task's constants, which a reduction pass reads


@record
class TensorSums(Record):
    values: Annotated[Pointer[float], MAX_SUMS]
    size: float  # the number of elements in the whole tensor, over all ranks


@record
class Norm(Record):
    """The L2 norm of one task's gradient, before unscaling and clipping."""

    tensor: int
    value: float


@record
class StepCounters(Record):
    """An optimizer's step count, its last skip and clip decision, and the settings for the next one.

    Each tensor's own count follows this record in memory.
    """

    steps: float
    loss_scale: float
    good_steps: float
    skips_in_a_row: float
    applied: int  # This is an integer, to keep float64 out of the GPU kernels that read it.
    norm: float
    factor: float  # the multiplier of the gradients, which unscales and clips them
    unscale: float  # the same multiplier without clipping
    clip_eps: float
    growth: float
    backoff: float
    interval: float
    never_skips: int  # whether the norms are measured only to clip each tensor by its own


@record
class Work(Record):
    """Everything that a back end needs to run one algorithm's part of a step."""

    tasks: Pointer[Task]
    task_count: int
    plans: Pointer[LaunchPlan]
    version: int  # changes with the number of tasks, or with any task's launch plan or size
    devices: int  # bit `device + 1` for each device that has elements to visit; the CPU is bit 0
    options: int  # the address of the table of options, which has a row per group
    option_bytes: int  # the size of each row
    group_count: int
    has_arrays: int  # whether an option of any group is an array
    counters: Pointer[StepCounters]
    carried: int  # how many coefficients each tensor keeps
    first_carried: int  # the position of the first of them, in words after the tensor's count
    sums: Pointer[TensorSums]  # one per task, if the algorithm takes any
    is_reduced: int  # whether the host has already filled in `sums`
    overall: int  # the address of the carried values' totals over all tensors, followed by their maxima; or 0
    guarded: int  # whether the norm is measured first, and decides the step
    clip_norm: float
    weight: float  # a multiplier of the gradients, below 1 if they are accumulated
    norms: Pointer[Norm]  # one per task, for the MEASURE pass to fill; or null
    clips_tensors: int  # whether a task's constants depend on its norm
    zero_grads: int
    overflows: int
    made_count: int  # the number of tasks so far, while a step is building them
    per_shape: int  # whether tensors in C order get a separate launch plan for each shape
    # If the step needs no Python between passes, these are the CPU's compiled step and its first argument.
    step_code: int
    step_state: int
