"""Conversion of state that was loaded, assigned or resized to the format that `state_dtype` asks for."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..kernels.interface import (
    Algorithm,
    BlockArray,
    Layout,
    StateBuilder,
    blockwise,
    describe,
    dtypes,
    on_host,
)


def converted(
    slots: Mapping[str, Any],
    param: Layout,
    algorithm: Algorithm,
    builder: StateBuilder,
    state_dtype: str | None,
    whole_size: int | None = None,
) -> dict[str, Any]:
    """Return new arrays for those slots that have another format than a new slot would.

    Without a `state_dtype`, only slots that differ in format are widened. A slot that maps a file stays
    there, and one that does not fit the parameter is left for the step, whose error names it.
    """
    new: dict[str, Any] = {}
    narrow = [name for name in slots if name in algorithm.slots and name not in algorithm.wide_slots]
    state_dtype = state_dtype or widened(describe(slots[n], f"the state {n!r}").layout.dtype for n in narrow)
    if state_dtype is None or any(isinstance(slots[name], np.memmap) for name in narrow):
        return new
    size = param.size if whole_size is None else whole_size
    for number, name in enumerate(narrow):
        array = slots[name]
        buffer = describe(array, f"the state {name!r}")
        layout = buffer.layout
        is_signed = algorithm.slots[name].is_signed
        is_float = layout.dtype in (*dtypes.FLOATS, *dtypes.COMPONENTS) or layout.block_format
        fits = is_float and layout.shape == param.shape and layout.is_complex == param.is_complex
        wanted = algorithm.dtype_of(name, param.dtype, size, state_dtype)
        if not fits or layout.device != param.device or wanted == layout.dtype:
            continue
        values: Any = array.copy_to_host() if isinstance(array, BlockArray) else on_host(buffer)
        if blockwise.format_of(wanted):
            values = np.asarray(values, np.float32, order="C")
        elif wanted == "float16":
            values = _within_float16(values, is_signed)
        new[name] = builder.like(param, wanted, values, number)
    return new


def widened(slot_dtypes: Iterable[str]) -> str | None:
    """Return the `state_dtype` that holds the values of all these slots, or None if they share a format."""
    formats = set(map(blockwise.state_dtype_of, slot_dtypes))
    if len(formats) < 2 or not formats <= {*dtypes.FLOATS, *dtypes.COMPONENTS, *blockwise.STATE_DTYPES}:
        return None
    return "float64" if formats & {"float64", "complex128"} else "float32"


def _within_float16(values: Any, is_signed: bool) -> Any:
    """Keep values from overflowing, and a second moment, which the step divides by, from becoming 0."""
    limits = np.finfo(np.float16)
    values = np.asarray(values, np.float64)
    lowest = limits.min if is_signed else np.where(values > 0, limits.smallest_subnormal, 0)
    return np.asarray(np.clip(values, lowest, limits.max))
