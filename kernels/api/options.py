"""Checks of single options. Each returns a plain Python value, or raises an error that names the option."""

import contextlib
import math
import operator
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from ..codegen.coefficients import UNBOUNDED
from ..codegen.definition import Algorithm, Options
from ..common.dtypes import FLOATS, float_name
from ..common.eight_bit import SIGNED

ROUNDINGS = ("nearest", "stochastic", "compensated")
_MAX_COUNT = 2**53  # Counts travel as float64.


def real(name: str, value: Any) -> float:
    lookalikes = (bool, np.bool_, str, bytes, bytearray, np.complexfloating)
    try:
        number = value.item() if is_array_of_one(value) else value
        if not isinstance(number, lookalikes) and getattr(number, "ndim", 0) == 0:
            return float(number)
    except (TypeError, ValueError, OverflowError):
        pass
    raise TypeError(f"{name} must be a real number, not {reprlib.repr(value)}")


def is_array_of_one(value: Any) -> bool:
    shape = getattr(value, "shape", None)
    return isinstance(shape, tuple) and math.prod(shape) == 1 and hasattr(value, "item")


def is_sequence(value: Any) -> bool:
    if isinstance(value, str | bytes | bytearray):
        return False
    return isinstance(value, Sequence) or (getattr(value, "ndim", 0) == 1 and hasattr(value, "__len__"))


def word(value: Any) -> Any:
    """In lower case, if it is one."""
    return value.lower() if isinstance(value, str) else value


def finite(name: str, value: Any) -> float:
    number = value if type(value) is float else real(name, value)
    if not math.isfinite(number):
        raise ValueError(f"{name} must be finite, not {value!r}")
    return number


def non_negative(name: str, value: Any) -> float:
    number = value if type(value) is float else real(name, value)
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, not {value!r}")
    return number


def positive(name: str, value: Any) -> float:
    if (number := finite(name, value)) <= 0:
        raise ValueError(f"{name} must be above 0, not {value!r}")
    return number


def bound(name: str, value: Any) -> float | None:
    """A clipping threshold, which may be infinite or absent."""
    if value is None:
        return None
    if not (number := real(name, value)) > 0:
        raise ValueError(f"{name} must be above 0, or None for no clipping, not {value!r}")
    return number


def flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} must be True or False, not {value!r}")


def integer(name: str, value: Any) -> int:
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            with contextlib.suppress(TypeError):
                if (number := real(name, value)).is_integer():
                    return int(number)
    raise TypeError(f"{name} must be an integer, not {value!r}")


def count(name: str, value: Any, least: int = 0) -> int:
    if not least <= (number := integer(name, value)) < _MAX_COUNT:
        raise ValueError(f"{name} must be at least {least} and below 2**53, not {value!r}")
    return number


def rounding(value: Any) -> str:
    if not isinstance(value, str) or value.lower() not in ROUNDINGS:
        raise ValueError(f"rounding must be one of {', '.join(map(repr, ROUNDINGS))}, not {value!r}")
    return value.lower()


def state_dtype(name: str, value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, str) and (bare := re.sub(r"[-_ ]", "", value.lower())) in ("param", SIGNED):
        return bare
    try:
        return float_name(name, value)
    except ValueError:
        raise ValueError(
            f'{name} must be one of {", ".join(FLOATS)}, "{SIGNED}" or "param", not {value!r}'
        ) from None


def decay(name: str, value: Any) -> float | None:
    """Of an average, which may be absent."""
    if value is not None and not 0 <= (value := real(name, value)) < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, or None for no average, not {value!r}")
    return cast(float | None, value)


def interval(name: str, value: Any) -> tuple[float, float] | None:
    if value is None:
        return None
    if not is_sequence(value) or len(value) != 2:
        raise TypeError(f"{name} must be (low, high), with None for an open end, not {value!r}")
    low, high = (
        end if given is None else real(name, given) for given, end in zip(value, UNBOUNDED, strict=True)
    )
    if not low <= high or low == math.inf or high == -math.inf:
        raise ValueError(f"{name} must be (low, high) with low at most high, not {value!r}")
    return low, high


def own_option(algorithm: Algorithm, name: str, value: Any, default: Any) -> Any:
    """An option whose default tells its kind: a flag, numbers or a word. Only it may be None or infinite."""
    if type(default) is bool:
        return flag(name, value)
    if name in algorithm.choices:
        if word(value) not in (*algorithm.choices[name], default):
            raise ValueError(
                f"{name} must be one of {', '.join(map(repr, algorithm.choices[name]))}, not {value!r}"
            )
        return word(value)
    least, limit = algorithm.range_of(name)
    if type(value) is type(default) is tuple and len(value) == len(default):  # As a schedule gives betas.
        for part in value:
            if type(part) is not float or not 0 <= part < limit:
                break
        else:
            return value

    def number(item: Any, usual: Any) -> float | None:
        if (item is None and usual is None) or (usual == math.inf and real(name, item) == usual):
            return cast(float | None, usual)
        return finite(name, item) if least else non_negative(name, item)

    if type(default) is not tuple:
        return number(value, default)
    if not is_sequence(value) or len(value) != len(default):
        raise TypeError(f"{name} must be {len(default)} numbers, such as {default}, not {value!r}")
    numbers = tuple(map(number, value, default))
    if limit == 1 and max(cast(tuple[float, ...], numbers), default=0) >= limit:
        raise ValueError(f"{name} must each be below {limit:g}, not {value!r}")
    return numbers


def carried(algorithm: Algorithm, value: Any, shape: tuple[int, ...], is_needed: bool) -> Any:
    """A kernel function's array of what each tensor carries."""
    if value is None and not is_needed:
        return None
    if not (
        isinstance(value, np.ndarray)
        and (value.dtype, value.shape) == (np.float64, shape)
        and value.flags.writeable
    ):
        raise TypeError(
            f"{algorithm.name} keeps {', '.join(algorithm.carries)} from step to step, so carried= must be a "
            f"float64 array of shape {shape}, from np.zeros, not {reprlib.repr(value)}"
        )
    return value


def checked_options(algorithm: Algorithm, values: Mapping[str, Any]) -> Options:
    """The algorithm's own, out of `values`."""
    checked = algorithm.options_type._make(
        [
            algorithm.as_numbers(name, own_option(algorithm, name, values[name], default))
            for name, default in algorithm.defaults.items()
        ]
    )
    if algorithm.check:
        algorithm.check(checked)
    return checked
