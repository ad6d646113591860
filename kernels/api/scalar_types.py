"""The tuples that pass from `scalar`'s `coefficients` to its `update`.

Each is a named tuple of floats, so any compiled function or CUDA kernel takes it as an argument. Its class's
name says which algorithm it is for and which options are on, as in `adam_5f3a_with_clips_17_float32`.
Numba tells such classes apart by name alone, and pickle finds them here by name, in any process.
"""

import collections
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from numba import from_dtype, types
from numba.core import boxing, datamodel
from numba.core.imputils import lower_constant
from numba.cpython import tupleobj
from numba.extending import box, register_model, typeof_impl, unbox

from .. import hyperparams
from ..codegen import coefficients
from ..codegen.variant import Variant
from ..formats.noise import noise_key

_NAME = re.compile(r"(\w+)_with_(\w*?)_?(\d+)_(float32|float64)")
# These fields of `update.Constants` are 1 while their options keep these values. Kernel functions multiply
# by them regardless, but a user's loop is short of instructions rather than of memory bandwidth.
FACTORS: dict[str, dict[str, Any]] = {
    "scale": {"grad_scale": 1, "maximize": False},
    "keep": {"decoupled_weight_decay": False},
}
_OPTIONAL = (*hyperparams.Flags._fields, *FACTORS)
# Stochastic rounding adds a 32-bit key to the tuple, in two halves that a float32 holds exactly.
_KEY_HALVES = 2


class _Coefficients(tuple[Any, ...]):
    __slots__ = ()
    dtype: ClassVar[np.dtype[Any]]

    def __new__(cls, *values: Any) -> "_Coefficients":
        """Restore the dtype, since compiled code returns Python's floats."""
        return tuple.__new__(cls, map(cls.dtype.type, values))


class CoefficientsType(types.Type):  # type: ignore[misc]
    """The tuple's type in `@njit`, which is stored as a tuple is. CUDA's dispatcher sees a `NamedUniTuple`.

    `prange` takes any tuple apart, and can rebuild a named one only if it is the function's own argument.
    """

    def __init__(self, instance_class: Any) -> None:
        self.dtype = from_dtype(instance_class.dtype)
        self.instance_class = instance_class
        self.count = len(instance_class._fields)
        super().__init__(instance_class.__name__)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        return iter([self.dtype] * self.count)


register_model(CoefficientsType)(datamodel.models.UniTupleModel)
box(CoefficientsType)(boxing.box_namedtuple)
unbox(CoefficientsType)(boxing.unbox_tuple)
lower_constant(CoefficientsType)(tupleobj.unituple_constant)
typeof_impl.register(_Coefficients, lambda value, _: CoefficientsType(type(value)))


@functools.cache
def _class_named(name: str) -> Any:
    if not (parts := _NAME.fullmatch(name)):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    fields = collections.namedtuple("Fields", [f"c{k}" for k in range(int(parts[3]))])  # type: ignore[misc]
    return type(
        name, (_Coefficients, fields), {"__slots__": (), "__module__": __name__, "dtype": np.dtype(parts[4])}
    )


def __getattr__(name: str) -> Any:
    return _class_named(name)


def used_by(flags: hyperparams.Flags, known: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the flags that are on and the factors that are needed. An option not in `known` may be on."""
    factors = [
        factor
        for factor, neutral in FACTORS.items()
        if any(known.get(option) != value for option, value in neutral.items())
    ]
    return (*(name for name, is_on in zip(flags._fields, flags, strict=True) if is_on), *factors)


def class_for(variant: Variant, used: tuple[str, ...]) -> Any:
    """Return the class of the coefficients for this variant's update, given the result of `used_by`."""
    algorithm = variant.algorithm
    facts = (algorithm.name, algorithm.coefficients.digest, algorithm.rule.digest, variant.slots)
    title = re.sub(r"^\d|\W", "_", algorithm.name, flags=re.ASCII)
    count = coefficients.first_carried(algorithm) - coefficients.SCALE + _KEY_HALVES * variant.draws_noise
    words = (title, f"{noise_key(facts):x}", "with", *used, str(count), variant.state)
    return _class_named("_".join(words))


def used_in(kind: Any, variant: Variant) -> tuple[str, ...] | None:
    """Return what coefficients of this Numba type use, or None if they are not for this variant."""
    found = getattr(kind, "instance_class", None)
    if not (parts := _NAME.fullmatch(getattr(found, "__name__", ""))):
        return None
    used = tuple(name for name in _OPTIONAL if f"_{name}_" in f"_{parts[2]}_")
    return used if found is class_for(variant, used) else None
