"""The Newton-Schulz iteration, which brings the singular values of a batch of matrices close to 1."""

import math
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..arrays.products import Pair, Products
from ..common import checks, limits

Triple = tuple[float, float, float]
# The Polar Express: Amsel et al. (2025), as its authors' code computes it with a safety factor of 1.01.
POLAR_EXPRESS = (
    (8.237312490495555, -23.157747414558198, 16.680568411445915),
    (4.082441999064835, -2.893047735332586, 0.5252849256975648),
    (3.9263479922546582, -2.8547468034765298, 0.5318022422894988),
    (3.2982187133085143, -2.424541981026706, 0.48632008358844075),
    (2.2970369434552573, -1.63662558125903, 0.4002628455953627),
    (1.8763805351440397, -1.2347896577722228, 0.35891887501668385),
    (1.8564423485617974, -1.2132449880935525, 0.3568003487825883),
    (1.8749994008682747, -1.2499988017229169, 0.3749994008546422),
)
# Iterating on the Gram matrix pays from this side on, if the other is at least twice as long. Its rounding
# errors grow as the square of the product of the `a`s, so it is made afresh before that passes the limit.
# That limit needs all of float32's bits: with TF32's, the result would be wrong by a fifth or more.
_LEAST_GRAM_SIDE = 128
_GREATEST_GAIN = 500
_LEAST_EXACT_NORM = 1e-130  # Below this, squares that matter to a norm may have underflowed in float64.


class _ListNumber(float):
    """The number that stands for a list of triples in a row of options, for as long as this object lasts."""

    triples: tuple[Triple, ...]


_LISTS: weakref.WeakValueDictionary[float, _ListNumber] = weakref.WeakValueDictionary()
_LISTS_LOCK = threading.RLock()


def _number_of(triples: tuple[Triple, ...]) -> _ListNumber:
    key = float(hash(triples) % 2**52)
    with _LISTS_LOCK:
        while (number := _LISTS.get(key)) is not None and number.triples != triples:
            key += 1
        if number is None:
            number = _ListNumber(key)
            number.triples = triples
            _LISTS[key] = number
    return number


class Polynomials(checks.Numbers):
    """The check of `ns_coefficients`: a triple, a list of triples, or "polar_express".

    A row of options has room for one triple. So a list goes there as NaN and a `_ListNumber`, which the
    row's writer keeps.
    """

    def __call__(self, name: str, value: Any) -> Any:
        if isinstance(value, str) and value.lower().replace("-", "_").replace(" ", "_") == "polar_express":
            return "polar_express"
        if checks.is_sequence(value) or getattr(value, "ndim", 0) == 2:
            for side in getattr(value, "shape", None) or [limits.length(value)]:
                limits.check_length(name, side, limits.MOST_POLYNOMIALS)
        value = value.tolist() if getattr(value, "ndim", 0) == 2 else value
        if checks.is_sequence(value) and any(
            checks.is_sequence(member) and limits.length(member) != 1 for member in value
        ):
            return tuple([checks.Numbers.__call__(self, name, member) for member in value])
        return super().__call__(name, value)

    def as_numbers(self, value: Any) -> Any:
        value = POLAR_EXPRESS if isinstance(value, str) else value
        if not isinstance(value[0], tuple):
            return value
        return math.nan, _number_of(value), 0.0

    def for_steps(self, numbers: Triple, steps: int) -> list[Triple]:
        """Return the triple of each iteration. The last of a list repeats."""
        triples = _LISTS[numbers[1]].triples if math.isnan(numbers[0]) else (numbers,)
        return [triples[min(step, len(triples) - 1)] for step in range(steps)]


def spare_size(count: int, rows: int, columns: int) -> int:
    return count * (2 * rows * columns + 4 * min(rows, columns) ** 2)


def normalise(products: Products, matrices: Any, norms: Sequence[float] | None, eps: float) -> None:
    """Divide each matrix by its norm, or by `eps` if that is greater. `norms` may be known already."""
    if not products.is_on_host:
        _normalise_in_two_stages(products, matrices, eps)
        return
    limits = np.finfo(dtype_of(matrices))
    least = max(float(limits.tiny), _LEAST_EXACT_NORM)
    divisors = [max(norm, eps) for norm in norms or products.norms_of(matrices)]
    for number, divisor in enumerate(divisors):
        if not least <= divisor <= float(limits.max):
            _normalise_in_two_stages(products, matrices[number : number + 1], eps)
            divisors[number] = 1.0
    products.divide(matrices, divisors)


def _normalise_in_two_stages(products: Products, matrices: Any, eps: float) -> None:
    """Divide by the greatest magnitude first, which brings any norm into range. The host reads nothing."""
    xp = products.library
    dtype = dtype_of(matrices)
    tiny = float(np.finfo(dtype).tiny)
    (spare,) = products.scratch(dtype, [tuple(matrices.shape)])
    # The rows are reduced first, since a library may give each result to a single block of GPU threads.
    peaks = xp.amax(xp.amax(xp.abs(matrices, out=spare), 2), 1).clip(tiny, None)
    matrices /= peaks[:, None, None]
    norms = xp.sqrt(xp.multiply(matrices, matrices, out=spare).sum(2).sum(1))
    matrices /= xp.maximum(norms, eps / peaks).clip(tiny, None)[:, None, None]


def dtype_of(matrices: Any) -> str:
    return str(matrices.dtype).removeprefix("torch.")


def iterate(products: Products, matrices: Any, triples: Sequence[Triple], dtype: str) -> Any:
    """Apply `X = a * X + (b * A + c * A @ A) @ X`, with `A = X @ X.T`, for each triple. Return the last X."""
    count, rows, columns = shape = tuple(matrices.shape)
    square = (count, min(rows, columns), min(rows, columns))
    other, x, *squares = products.scratch(dtype, [shape, shape, *[square] * 4])
    if dtype_of(matrices) == dtype:
        x = matrices
    else:
        products.convert(matrices, x, dtype, other)
    is_oblong = max(rows, columns) >= 2 * square[1] >= 2 * _LEAST_GRAM_SIDE
    shares_gram = is_oblong and (
        dtype == "float64" or (dtype == "float32" and not products.shortens_float32())
    )
    for run in _runs(triples, _GREATEST_GAIN if shares_gram else 0):
        wide = x if rows <= columns else x.swapaxes(1, 2)
        if dtype == "bfloat16":  # It rounds where torch's Muon does. The diagonal could not hold `a` as well.
            a, b, c = run[0]
            gram, factor, spare, _ = squares
            products.add_product(gram, gram, 0, (wide, wide.swapaxes(1, 2)), 1, spare)
            products.add_product(factor, gram, b, (gram, gram), c, spare)
            products.add_product(other, x, a, _pair_to_multiply(factor, x), 1, x)
        else:
            factor = _product_of_factors(products, wide, run, squares)
            products.library.matmul(*_pair_to_multiply(factor, x), out=other)
        x, other = other, x
    return x


def _pair_to_multiply(factor: Any, x: Any) -> Pair:
    """Return the operands of the product that applies `factor` to the shorter side of `x`."""
    return (factor, x) if x.shape[1] <= x.shape[2] else (x, factor.swapaxes(1, 2))


def _runs(triples: Sequence[Triple], greatest_gain: float) -> list[list[Triple]]:
    """Group the iterations into runs that share one Gram matrix."""
    runs: list[list[Triple]] = []
    for triple in triples:
        if runs and math.prod(max(abs(a), 1) for a, _, _ in (*runs[-1], triple)) <= greatest_gain:
            runs[-1].append(triple)
        else:
            runs.append([triple])
    return runs


def _product_of_factors(products: Products, wide: Any, run: Sequence[Triple], squares: Sequence[Any]) -> Any:
    """Return the square matrix by which a run of iterations multiplies `wide`."""
    gram, factor, total, spare = squares
    xp = products.library
    xp.matmul(wide, wide.swapaxes(1, 2), out=gram)  # NumPy sees the symmetry, and has BLAS do half the work.
    for number, (a, b, c) in enumerate(run, 1):
        xp.matmul(gram, gram.swapaxes(1, 2), out=factor)
        factor *= c
        factor += xp.multiply(gram, b, out=spare)
        products.add_to_diagonals(factor, a)
        if number < len(run):
            xp.matmul(xp.matmul(factor, gram, out=spare), factor, out=gram)
        if number == 1:
            total, factor = factor, total
        else:
            total, spare = xp.matmul(factor, total, out=spare), total
    return total
