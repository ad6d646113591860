"""Muon, as in torch."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Unpack, get_args

from ..api.declare import Buffers, Common, Each, Step, algorithm
from ..arrays.products import Products
from ..common import checks
from ..definition import Options, Progress, State
from ..formats.dtypes import dtype_name
from ..slots import Sensitive
from ..sums import Transformed
from . import newton_schulz

Adjustment = Literal["original", "match_rms_adamw", "spectral_unclamped"]
_NS_DTYPES = ("float32", "bfloat16", "fastest")
_POLYNOMIALS = newton_schulz.Polynomials(
    (checks.finite,) * 3, 'three numbers, a list of such triples, or "polar_express"'
)
_NS_DTYPE = checks.Custom(
    lambda name, value: None if value is None else dtype_name(name, value, _NS_DTYPES),
    lambda value: math.nan if value is None else _NS_DTYPES.index(value),
)
_STACK_AXES = checks.Custom(
    lambda name, value: None if value is None else checks.count(name, value),
    lambda value: math.nan if value is None else value,
)


class Coefficients(NamedTuple):
    momentum: float
    gain: float
    nesterov: float
    lr: float


def coefficients(o: Options, progress: Progress) -> Coefficients:
    return Coefficients(o.momentum, 1 - o.momentum, 1.0 if o.nesterov else 0.0, o.lr)


def average(old: float, grad: float, c: Coefficients) -> float:
    return c.momentum * old + c.gain * grad


def terms(param: float, grad: float, state: State, c: Coefficients) -> State:
    m = average(state[0], grad, c)
    return (average(m, grad, c) if c.nesterov else m,)


def matrices_in(shape: tuple[int, ...], o: Options) -> tuple[int, int, int]:
    if len(shape) == 3 and math.isnan(o.stack_axes):
        raise ValueError(
            f"has shape {shape}, which Muon can read in two ways; pass stack_axes=1 if it is a stack of "
            "matrices, such as experts, or stack_axes=0 if it is one matrix, such as a convolution's filters"
        )
    axes = 0 if math.isnan(o.stack_axes) else int(o.stack_axes)
    if len(shape) < axes + 2:
        raise ValueError(f"has shape {shape}, which leaves no matrices after stack_axes={axes}")
    return math.prod(shape[:axes]), shape[axes], math.prod(shape[axes + 1 :])


def orthogonalise(products: Products, matrices: Any, norms: Sequence[float] | None, o: Options) -> None:
    _, rows, columns = matrices.shape
    dtype = newton_schulz.dtype_of(matrices)
    newton_schulz.normalise(products, matrices, norms, o.eps)
    chosen = dtype if math.isnan(o.ns_dtype) else _NS_DTYPES[int(o.ns_dtype)]
    if chosen != "fastest":
        dtype = chosen
    elif dtype == "float32" and products.is_faster_in_bfloat16():
        dtype = "bfloat16"
    triples = _POLYNOMIALS.for_steps(o.ns_coefficients, int(o.ns_steps))
    if (result := newton_schulz.iterate(products, matrices, triples, dtype)) is not matrices:
        matrices[...] = result
    scales = {
        "original": math.sqrt(max(1, rows / columns)),
        "match_rms_adamw": 0.2 * math.sqrt(max(rows, columns)),
        "spectral_unclamped": math.sqrt(rows / columns),
    }
    matrices *= scales[get_args(Adjustment)[0 if math.isnan(o.adjust_lr_fn) else int(o.adjust_lr_fn)]]


def rule(param: float, grad: float, state: State, c: Coefficients) -> tuple[float, State]:
    return param - c.lr * state[1], (average(state[0], grad, c), state[1])


def check(o: Options) -> None:
    if o.momentum >= 1:
        raise ValueError("momentum must be below 1")
    if o.ns_steps % 1 or o.ns_steps >= 100:
        raise ValueError("ns_steps must be an integer below 100")


@algorithm(
    coefficients,
    rule,
    slots={"momentum_buffer": Sensitive()},  # The iteration amplifies the rounding of a momentum of low rank.
    check=check,
    sums=Transformed(
        terms,
        squared=True,
        matrices_in=matrices_in,
        spare_size=newton_schulz.spare_size,
        transform=orthogonalise,
    ),
    defaults={"weight_decay": 0.1, "decoupled_weight_decay": True},
)
def muon(
    param: Buffers,
    grad: Buffers,
    momentum_buffer: Buffers,
    *,
    step: Step | None = None,
    lr: Each = 1e-3,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: Annotated[Sequence[Any], _POLYNOMIALS] = (3.4445, -4.775, 2.0315),
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: Adjustment | None = None,
    stack_axes: Annotated[int | None, _STACK_AXES] = None,
    ns_dtype: Annotated[Any, _NS_DTYPE] = None,
    **common: Unpack[Common],
) -> None:
    """Take one step of Muon, in place.

    Weight decay is decoupled by default. A tensor is taken as a matrix whose rows are its first axis, and
    `(a, b, c)` are the `ns_coefficients`.

        m = momentum * m + (1 - momentum) * g
        X = m,  or with nesterov  momentum * m + (1 - momentum) * g;  then  X /= max(norm(X), eps)
        ns_steps times:  A = X @ X.T,  X = a * X + (b * A + c * A @ A) @ X
        p -= lr * scale * X

    On the CPU the products are BLAS's, so the result's bits depend on the number of BLAS's threads.

    Args:
        momentum_buffer: The momentum `m`.
        momentum: The decay rate of the momentum.
        ns_coefficients: One triple for every iteration; or a list with a triple for each, whose last one
            repeats; or `"polar_express"`.
        ns_steps: The number of Newton-Schulz iterations.
        adjust_lr_fn: Chooses `scale`. It is `sqrt(max(1, rows / columns))` for None or `"original"`, `0.2 *
            sqrt(max(rows, columns))` for `"match_rms_adamw"`, and `sqrt(rows / columns)` for
            `"spectral_unclamped"`.
        stack_axes: How many leading axes count separate matrices, such as 1 for a stack of experts. None
            means 0, but refuses a tensor with three axes.
        ns_dtype: The dtype of the matrix products, `"float32"` or `"bfloat16"`. None means that of the other
            arithmetic. `"fastest"` takes bfloat16 in place of float32 where torch multiplies it faster, and
            is what None means in a torch class.

    Paper:
        Jordan et al. (2024), "Muon: An optimizer for hidden layers in neural networks",
        https://kellerjordan.github.io/posts/muon/
    """
