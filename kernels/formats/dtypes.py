"""The element types that kernels read and write, known by their NumPy names."""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import blockwise

FLOATS = ("float64", "float32", "float16", "bfloat16")
HALVES = ("float16", "bfloat16")
MANTISSA_BITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}
RESIDUAL = "int16"
# The item size of each other dtype that an option's array may have.
INTEGERS = {"bool": 1} | {f"{kind}{8 * size}": size for kind in ("int", "uint") for size in (1, 2, 4, 8)}
COMPONENTS = {"complex128": "float64", "complex64": "float32"}  # A complex number is stepped as two reals.
ITEMSIZE = {
    "float64": 8,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    **INTEGERS,
    **dict.fromkeys(blockwise.BY_NAME, 1),  # Their layouts count elements, and `in_bytes` gives the bytes.
    "complex128": 16,
    "complex64": 8,
}


def compute_type(param_dtype: str) -> str:
    """Return the dtype that a parameter's arithmetic is done in."""
    return "float64" if param_dtype in ("float64", "complex128") else "float32"


def state_type(param_dtype: str, wanted: str | None = None) -> str:
    """Return the dtype of a parameter's state, which is the compute type unless another is `wanted`.

    The state of a complex parameter is complex, and so never has 16-bit components.
    """
    dtype = param_dtype if wanted == "param" else wanted or compute_type(param_dtype)
    if param_dtype in COMPONENTS:
        return "complex128" if compute_type(dtype) == "float64" else "complex64"
    return dtype


def dtype_name(option: str, dtype: Any, allowed: Sequence[str]) -> str:
    """Return the name of a dtype that is given as a string, a NumPy type or a torch dtype."""
    name = str(dtype).lower().removeprefix("torch.")
    if name not in allowed and dtype is not None:
        try:
            name = np.dtype(dtype).name
        except (TypeError, ValueError):
            name = ""
    if name not in allowed:
        raise ValueError(f"{option} must be one of {', '.join(allowed)}, not {dtype!r}")
    return name


def float_name(option: str, dtype: Any) -> str:
    return dtype_name(option, dtype, FLOATS)


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        # The import registers the name with NumPy. It takes most of a second, so it is done on demand.
        importlib.import_module("ml_dtypes")
    return np.dtype(name)
