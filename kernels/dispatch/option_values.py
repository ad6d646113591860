"""Checks the values in the arrays of `lr_scale` and `bounds`, and copies them for saving."""

import contextlib
import copyreg
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import hyperparams
from ..arrays.buffers import describe
from ..backends import on_host
from ..common.per_element import PerElement
from ..formats.dtypes import FLOATS, INTEGERS
from ..formats.floats import LARGEST
from ..formats.layout import Buffer

_AT_A_TIME = 1 << 13  # elements that are compared, so that no temporary array grows with the parameter


class ValueChecks:
    """Reading an array on a GPU must wait, so what was found in one is remembered for as long as it lives."""

    def __init__(self) -> None:
        self._found_on_gpus: dict[tuple[Any, ...], tuple[Any, list[weakref.ref[Any]]]] = {}

    def check(self, option: str, members: Sequence[Any], real: str, label_of: Callable[[str], str]) -> None:
        """Raise unless each element would pass the option's check. A member is a number or a `PerElement`.

        `real` is the dtype of the arithmetic.
        """
        try:
            self._check(option, members, real, label_of)
        except ValueError:
            if not self._found_on_gpus:
                raise
            self._found_on_gpus.clear()  # An array may have been edited since it was read.
            self._check(option, members, real, label_of)

    def _check(self, option: str, members: Sequence[Any], real: str, label_of: Callable[[str], str]) -> None:
        ranges = hyperparams.BY_NAME[option].check.ranges
        arrays = []
        extremes = []
        for operand, member, allowed in zip(hyperparams.OPERANDS[option], members, ranges, strict=True):
            if not isinstance(member, PerElement):
                extremes.append((member, member))
                continue
            buffer = _described(member, label := label_of(operand))
            if not buffer.layout.size:  # It cannot fit the parameter, which the launch plan will report.
                return
            arrays.append((member.array, buffer))
            least, greatest = self._applied(_extremes, arrays[-1:])
            extremes.append((least, greatest))
            for extreme in (least, greatest):
                if not allowed.least <= extreme <= allowed.greatest:
                    raise ValueError(f"{label} must {allowed.rule}, but holds {extreme}")
            if operand == hyperparams.LR_SCALE and greatest > LARGEST[real]:
                raise ValueError(f"{label} holds {greatest}, which is too large for {real}; raise lr instead")
        if len(extremes) == 2 and (low := extremes[0][1]) > (high := extremes[1][0]):
            crossing = self._applied(_crossing, arrays) if len(arrays) == 2 else (low, high)
            if crossing:
                raise ValueError(f"{label_of(option)} must {ranges[0].rule}, but one element has {crossing}")

    def _applied(self, function: Callable[..., Any], arrays: Sequence[tuple[Any, Buffer]]) -> Any:
        """Return a function of the arrays' values."""
        known = self._found_on_gpus
        key = (function, *((id(array), buffer.address, buffer.layout) for array, buffer in arrays))
        if key in known:
            return known[key][0]
        result = function(*(_values_of(array, buffer) for array, buffer in arrays))
        if not any(buffer.layout.is_on_cpu for _, buffer in arrays):
            with contextlib.suppress(TypeError):  # Without a weak reference, another array could get its id.
                known[key] = (
                    result,
                    [weakref.ref(array, lambda _: known.pop(key, None)) for array, _ in arrays],
                )
        return result


def _described(option: PerElement, label: str) -> Buffer:
    buffer = describe(option.array, label)
    if (dtype := buffer.layout.dtype) not in FLOATS and dtype not in INTEGERS:
        raise TypeError(f"{label} has dtype {dtype}, but must hold real numbers of up to 64 bits")
    return buffer


def _values_of(array: Any, buffer: Buffer) -> NDArray[Any]:
    """Return the values on the host. An axis that `np.broadcast_to` has stretched gets a size of 1 again."""
    values = array if type(array) is np.ndarray else on_host(buffer)
    return values[(..., *(slice(None) if stride else slice(1) for stride in values.strides))]


def _extremes(values: NDArray[Any]) -> tuple[float, float]:
    """Return the least and the greatest value, both NaN if any is."""
    with np.errstate(invalid="ignore"):
        return float(values.min()), float(values.max())


def _crossing(low: NDArray[Any], high: NDArray[Any]) -> tuple[float, float] | None:
    """Return the first pair of bounds that are the wrong way round, if there is one."""
    try:
        pairs = np.nditer(
            (low, high),
            ("external_loop", "buffered"),
            op_dtypes=(np.float64, np.float64),
            buffersize=_AT_A_TIME,
        )
    except ValueError:  # One of the two cannot fit the parameter, which the launch plan will report.
        return None
    for lows, highs in pairs:
        if (is_crossed := lows > highs).any():
            return float(lows[is_crossed][0]), float(highs[is_crossed][0])
    return None


def copy_on_host(option: PerElement) -> NDArray[Any]:
    """Return the values in C order and native byte order, and no larger than they need to be."""
    values = _values_of(option.array, _described(option, "the array of lr_scale or bounds"))
    return np.array(values, values.dtype.newbyteorder("="), order="C")


def _for_pickle(option: PerElement) -> tuple[Any, ...]:
    """Let an array copy itself if it can, so that it stays shared with whatever is pickled beside it."""
    array = option.array
    if type(array) is np.ndarray and array.nbytes > np.ptp(np.lib.array_utils.byte_bounds(array)):
        return PerElement, (copy_on_host(option), option.is_portable)  # NumPy would expand a broadcast view.
    if hasattr(array, "__deepcopy__"):
        return PerElement, (array, option.is_portable)
    return PerElement, (copy_on_host(option), True)


copyreg.pickle(PerElement, _for_pickle)
