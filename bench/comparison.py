"""What the checks share: their data, and the comparison of a GPU's results with the CPU's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import optim
from ..kernels.formats.dtypes import COMPONENTS, numpy_dtype
from . import peers

Results = dict[str, NDArray[Any]]
STEPS = 7  # RAdam changes its rule at step 6.
# These shapes cover leftover elements after the last full vector, several blocks, and a tensor with no axes.
_SHAPES = {"matrix": (67, 131), "vector": (259,), "bias": (3,), "scalar": ()}
# Tolerances are relative to an array's greatest magnitude. A GPU's fused multiply-add may flip any rounding.
_TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 2**-9, "bfloat16": 2**-6}
# These are for Muon's step on `decaying_matrix`, by the precision of its products. Simulated on a CPU, the
# errors are 0.0005, 0.006 and 0.05, and iterating on a Gram matrix in TF32 is off by 0.5.
MUON_TOLERANCE = {"float32": 4e-3, "TF32": 3e-2, "bfloat16": 0.15}


class Check(NamedTuple):
    name: str
    expected: Callable[[], Results]
    found: Callable[[], Results]
    tolerance: float | None = None  # By default it follows each array's dtype.

    def verdict(self) -> str:
        try:
            expected = self.expected()
            found = self.found()
        except Exception as error:
            return f"FAILED: {type(error).__name__}: {error}"
        if found.keys() != expected.keys():
            return f"FAILED: only one side has {', '.join(sorted(found.keys() ^ expected.keys()))}"
        for name, right in expected.items():
            if found[name].shape != right.shape:
                return f"FAILED: {name} has shape {found[name].shape}, and not {right.shape}"
            exact = right.astype(np.complex128)
            allowed = (self.tolerance or _TOLERANCE[right.real.dtype.name]) * np.abs(exact).max()
            errors = np.abs(found[name].astype(np.complex128) - exact)
            if misses := np.count_nonzero(~(errors <= allowed)):
                sizes = f"by up to {errors.max():.2g} where {allowed:.2g} is allowed"
                return f"FAILED: {misses} of {right.size} values differ in {name}, {sizes}"
        return "ok"


def random_tree(dtype: str, seed: int, scale: float) -> Results:
    arrays = peers.random_arrays([*_SHAPES.values()], numpy_dtype(COMPONENTS.get(dtype, dtype)), seed, scale)
    arrays = [array * (1 - 2j) for array in arrays] if dtype in COMPONENTS else arrays
    return dict(zip(_SHAPES, map(np.asarray, arrays), strict=True))


def gradients(dtype: str, step: int) -> Results:
    """Each gradient keeps its sign across steps, so no sum nears 0, where a rule may be discontinuous."""
    return random_tree(dtype, 1, 1 + step % 3 / 4)


def row_means(train: Callable[[], Results]) -> Results:
    """Return the results of training with 8-bit state, with each matrix as the mean magnitudes of its rows.

    One flipped rounding moves a value by an eighth, so only means are compared, at bfloat16's tolerance.
    """
    return {
        name: np.abs(array.astype("f4")).mean(axis=1).astype(numpy_dtype("bfloat16"))
        if array.ndim == 2
        else array
        for name, array in train().items()
    }


def decaying_matrix() -> NDArray[np.float32]:
    """Return a gradient with singular values 1/k, which is oblong enough for Muon to use its Gram matrix."""
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=(256, 1024)), full_matrices=False)
    return np.asarray(left / np.arange(1, 257) @ right, np.float32)


def muon_in_float64() -> Results:
    """Return the weights after one step from 0 on `decaying_matrix`, at a rate of 1."""
    grad = decaying_matrix().astype(np.float64)
    weights = np.zeros_like(grad)
    optim.Muon(1.0).step(weights, grad)
    return {"the step": weights}
