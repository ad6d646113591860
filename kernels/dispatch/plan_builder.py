"""Builds launch plans: checks a combination of operands, and has a back end compile each pass over it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..backends.protocol import Backend
from ..codegen.variant import Variant
from ..common.work import (
    FIRST_SLOT,
    GRAD,
    MEANS,
    MEASURE,
    PARAM,
    REDUCE,
    UPDATE,
    AxisMean,
    LaunchPlan,
    Operand,
)
from ..definition import Algorithm
from ..formats.blockwise import BLOCK, format_of, state_dtype_of
from ..formats.dtypes import COMPONENTS, HALVES, ITEMSIZE, compute_type
from ..formats.layout import Buffer, Layout, extent, make_layout
from ..slots import FactoredMoment
from ..sums import Transformed
from . import validate
from .geometry import gaps, line_up
from .state_builder import needs_residual
from .tables import KernelSpec


class Named(NamedTuple):
    buffer: Buffer
    label: str


def checked_variant(
    algorithm: Algorithm | None,
    spec: KernelSpec,
    operands: Sequence[Named],
    zero_grads: bool,
    some_rows: bool,
) -> Variant | None:
    """Validate the operands' layouts, and return their kernel variant, or None without an algorithm."""
    layouts = [(buffer.layout, label) for buffer, label in operands]
    param, label = layouts[PARAM]
    slots = layouts[FIRST_SLOT : FIRST_SLOT + len(spec.slots)]
    validate.check_param(param, label)
    if not some_rows and len(layouts) > GRAD:
        validate.check_gradient(*layouts[GRAD], param, zero_grads)
    if algorithm is None:
        return None
    if algorithm.sums:
        validate.check_for_sums(algorithm, spec.slots, param, label, some_rows)
    narrow = validate.check_slots(algorithm, dict(zip(spec.slots, slots, strict=True)), param)
    if spec.flags.ema:
        validate.check_average(*layouts[FIRST_SLOT + len(slots)], param)
    given = (param.dtype, layouts[GRAD][0].dtype, narrow[0][0].dtype if narrow else compute_type(param.dtype))
    dtypes = [state_dtype_of(COMPONENTS.get(dtype, dtype)) for dtype in given]
    if quantized := format_of(dtypes[-1]):
        algorithm.check_quantized(spec.slots, quantized.name)
        if algorithm.is_sensitive:
            raise TypeError(
                f"{narrow[0][1]} has {quantized.bits} bits, with which {algorithm.name} takes steps that are "
                "far too long; convert it with np.asarray, or make the state with kernels.new_state"
            )
    if spec.untyped and spec.untyped not in dtypes:
        raise ValueError(f"dtype={spec.untyped} is for untyped memory, but {label} is already {param.dtype}")
    is_stochastic = quantized or (spec.rounding == "compensated" and dtypes[-1] in HALVES)
    if is_stochastic and not spec.has_step:
        raise TypeError(f"{narrow[0][1]} is rounded stochastically, which needs step= (counted from 1)")
    if spec.flags.slow_ema and dtypes[PARAM] != "float64" and not spec.has_step:
        raise TypeError("so slow an ema_decay is rounded stochastically, which needs step= (counted from 1)")
    rounding = spec.rounding or "nearest"
    # The bookkeeping rules copy values, and so have no small updates to lose.
    if not spec.rounding and "bfloat16" in (dtypes[PARAM], dtypes[-1]) and not algorithm.is_exact:
        if not spec.has_step:
            raise TypeError(
                f"{label if dtypes[PARAM] == 'bfloat16' else narrow[0][1]} is bfloat16, so it is rounded "
                'stochastically; pass step= (counted from 1), or rounding="nearest", which loses small '
                "updates"
            )
        rounding = "stochastic"
    if needs_residual(spec.rounding, param):
        if len(layouts) == FIRST_SLOT + len(spec.state):
            raise ValueError(f'rounding="compensated" needs residual=, int16 zeros in the shape of {label}')
        validate.check_residual(*layouts[-1], param)
    return Variant(
        algorithm,
        dtypes[PARAM],
        dtypes[GRAD],
        dtypes[-1],
        spec.slots,
        rounding,
        spec.flags,
        zero_grads,
    )


def build_plan(
    layouts: Sequence[Layout],
    written: Sequence[bool],
    variant: Variant | None,
    passes: Sequence[int],
    backend_for: Callable[[int], Backend],
    any_size: bool,
    some_rows: bool,
    mask_stride: int | None,
) -> LaunchPlan:
    """Compile `passes` for these layouts, and return their launch plan.

    `any_size` means that every operand is in C order, so the plan serves for other shapes too.
    `some_rows` means that the gradient holds only some of the parameter's rows.
    `mask_stride` is that of a mask that chooses among the rows of a whole gradient, or None.
    """
    components = 2 if layouts[PARAM].dtype in COMPONENTS and not some_rows else 1
    param = layouts[PARAM].in_reals()
    layouts = [*map(Layout.in_reals, layouts)]
    plan = LaunchPlan(
        device=param.device,
        size=-1 if any_size or some_rows else param.size,
        components=components,
        operand_count=len(layouts),
    )
    if variant:
        plan.in_float64 = variant.param == "float64"
        plan.state_bits = variant.state_bits
        plan.overflows = variant.overflows
    for place, layout in enumerate(layouts):
        follows_size = any_size or (some_rows and place == GRAD)
        span = () if follows_size else (*extent(layout.in_bytes()), *gaps(layout))
        plan.operands[place] = Operand(
            layout.itemsize,
            written[place],
            *span,
            block_bytes=layout.block_format.block_bytes if layout.block_format else BLOCK * layout.itemsize,
        )
    if some_rows:  # Any number of rows above 1 gives the same geometry, so use 2.
        layouts[GRAD] = make_layout(layouts[GRAD].dtype, layouts[GRAD].itemsize, (2, *param.shape[1:]))
    if variant and variant.has_derived:
        # The derived buffer is internal scratch, so `plan.operand_count` excludes it.
        layouts.append(derived_layout(variant, param))
        plan.operands[len(layouts) - 1] = Operand(
            layouts[-1].itemsize, block_bytes=BLOCK * layouts[-1].itemsize
        )
    if not param.size:
        passes = []  # An empty tensor needs no kernel.
    by_rows = some_rows or mask_stride is not None
    for kind in passes:
        backend = backend_for(param.device)
        if kind in (UPDATE, REDUCE) and variant:
            with variant.algorithm.explaining_errors():
                if kind == REDUCE and (axis_means := _axis_means(variant, layouts)):
                    plan.launches[MEANS] = backend.compile_means(variant, axis_means)
                lined = [_broadcast(layout, param) for layout in layouts] if variant.has_derived else layouts
                geometry = line_up(
                    tuple(lined), variant.written(kind), GRAD if by_rows else None, mask_stride
                )
                launch = backend.compile_pass(kind, variant, geometry)
            launch.first_operand = PARAM
            launch.operand_count = len(layouts)
        else:  # These passes follow the gradient's own memory order, so that a transposed one is flat too.
            if kind == MEASURE and mask_stride is not None:
                geometry = line_up((layouts[GRAD],), (False,), compact=0, mask_stride=mask_stride)
            else:
                geometry = line_up((layouts[GRAD],), (kind != MEASURE,), compact=None)
            launch = backend.compile_pass(kind, layouts[GRAD].dtype, geometry)
            launch.first_operand = GRAD
            launch.operand_count = 1
        plan.launches[kind] = launch
    return plan


# The functions below handle operands that can differ from the parameter in shape: factored moments and
# derived values.


def derived_layout(variant: Variant, param: Layout) -> Layout:
    """Return the derived values' layout, in C order: one per element if Transformed, else one per matrix."""
    dtype = compute_type(variant.param)
    shape = param.shape if isinstance(variant.algorithm.sums, Transformed) else (*param.shape[:-2], 1, 1)
    return make_layout(dtype, ITEMSIZE[dtype], shape, None, param.device)


def _broadcast(layout: Layout, param: Layout) -> Layout:
    """Broadcast a layout to the parameter's shape. Axes of size 1 already have stride 0."""
    return layout._replace(shape=param.shape)


def _axis_means(variant: Variant, layouts: Sequence[Layout]) -> list[AxisMean]:
    """Return the means that update the factored moments and then the derived values (the last layout)."""
    slots = variant.algorithm.slots
    derived = len(layouts) - 1
    places = {
        slot.axis: FIRST_SLOT + k
        for k, name in enumerate(variant.slots)
        if isinstance(slot := slots[name], FactoredMoment)
    }
    if not places:
        return []
    inputs = (PARAM, GRAD, variant.first_array - 1 if variant.compensated else PARAM)
    found = [_axis_mean(layouts, (*inputs, place), axis, False) for axis, place in places.items()]
    return [*found, _axis_mean(layouts, (*[places[-1]] * len(inputs), derived), -2, True)]


def _axis_mean(layouts: Sequence[Layout], operands: tuple[int, ...], axis: int, of_rows: bool) -> AxisMean:
    chosen = [layouts[place] for place in operands]
    shape = layouts[operands[GRAD]].shape
    others = [k for k in range(len(shape)) if k != len(shape) + axis]
    return AxisMean(
        operands,
        of_rows,
        tuple(layout.itemsize for layout in chosen),
        tuple(layout.swapped for layout in chosen),
        shape[axis],
        tuple(layout.strides[axis] for layout in chosen),
        tuple(shape[k] for k in others),
        tuple(tuple(layout.strides[k] for k in others) for layout in chosen),
    )
