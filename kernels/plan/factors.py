"""The operands that do not have their parameter's shape: margins, and the values that a step derives."""

from collections.abc import Sequence

from ..codegen.definition import Margin
from ..codegen.sums import Transformed
from ..codegen.variant import Variant
from ..common.dtypes import ITEMSIZE, compute_type
from ..common.layout import Layout, make_layout
from ..common.tables import FIRST_SLOT, GRAD, PARAM, Reduction


def derived_layout(variant: Variant, param: Layout) -> Layout:
    """In C order: a value for each element, or else for each matrix."""
    dtype = compute_type(variant.param)
    shape = param.shape if isinstance(variant.algorithm.sums, Transformed) else (*param.shape[:-2], 1, 1)
    return make_layout(dtype, ITEMSIZE[dtype], shape, None, param.device)


def broadcast(layout: Layout, param: Layout) -> Layout:
    """An axis of one element already has the stride 0."""
    return layout._replace(shape=param.shape)


def reductions(variant: Variant, layouts: Sequence[Layout]) -> list[Reduction]:
    """That bring the margins and then the derived values up to date. The last layout is of those."""
    slots, derived = variant.algorithm.slots, len(layouts) - 1
    places = {
        slot.axis: FIRST_SLOT + k
        for k, name in enumerate(variant.slots)
        if isinstance(slot := slots[name], Margin)
    }
    if not places:
        return []
    inputs = (PARAM, GRAD, derived - 1 if variant.compensated else PARAM)
    found = [_reduction(layouts, (*inputs, place), axis, False) for axis, place in places.items()]
    return [*found, _reduction(layouts, (*[places[-1]] * len(inputs), derived), -2, True)]


def _reduction(layouts: Sequence[Layout], operands: tuple[int, ...], axis: int, of_rows: bool) -> Reduction:
    own, shape = [layouts[place] for place in operands], layouts[operands[GRAD]].shape
    others = [k for k in range(len(shape)) if k != len(shape) + axis]
    return Reduction(
        operands,
        of_rows,
        tuple(layout.itemsize for layout in own),
        tuple(layout.swapped for layout in own),
        shape[axis],
        tuple(layout.strides[axis] for layout in own),
        tuple(shape[k] for k in others),
        tuple(tuple(layout.strides[k] for k in others) for layout in own),
    )
