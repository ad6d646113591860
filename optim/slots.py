"""Validation of a tensor's loaded state, shared by our classes and the torch classes."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from ..kernels.interface import Algorithm, blockwise, dtypes

Shape = tuple[int, ...]


def lasting_slots(algorithm: Algorithm) -> set[str]:
    """Return the slots that may remain after their numeric option is turned off, as with momentum=0."""
    optional = {name: slot.when for name, slot in algorithm.slots.items() if slot.when}
    numbers = {name for name, when in optional.items() if type(algorithm.defaults[when]) is not bool}
    return numbers | (algorithm.features & {"ema"})


def check_names(
    path: str, found: Collection[str], needed: Sequence[str], optional: Collection[str], spare: Iterable[str]
) -> None:
    """Raise unless `found` has the `needed` slots and no unexpected ones.

    A tensor may have or lack the `optional` slots, and may also have the `spare` ones.
    """
    if not set(needed).difference(optional) <= set(found) <= {*needed, *optional, *spare, "residual"}:
        raise ValueError(
            f"the state of {path!r} has the slots {list(found)}, but these options need {list(needed)}; "
            "is it another optimizer's?"
        )


def parameter_shape(shapes: Collection[Shape]) -> Shape:
    """Return the shape of the parameter that slots of these shapes belong to. Some may be factored."""
    rank = max(map(len, shapes), default=0)
    axes = zip(*(shape for shape in shapes if len(shape) == rank), strict=True)
    return tuple(max(sizes) if min(sizes) else 0 for sizes in axes)


def checked_dtypes(
    path: str, slots: Mapping[str, tuple[str, Shape]], algorithm: Algorithm, param_shape: Shape
) -> dict[str, str]:
    """Check each slot's dtype and shape, and return the dtype that each has to be converted to."""
    for name, (dtype, shape) in slots.items():
        label = f"the loaded state {name!r} of {path!r}"
        if shape != algorithm.shape_of(name, param_shape):
            raise ValueError(f"{label} has shape {shape}, but the parameter has shape {param_shape}")
        is_float = dtype in dtypes.FLOATS or dtype in dtypes.PARTS or blockwise.format_of(dtype) is not None
        if is_float == (name == "residual"):
            raise ValueError(f"{label} is {dtype}, but must be {dtypes.RESIDUAL if is_float else 'a float'}")
    found = {name: dtypes.RESIDUAL if name == "residual" else dtype for name, (dtype, _) in slots.items()}
    narrow = [name for name in found if name in algorithm.slots and name not in algorithm.wide_slots]
    if len(mixed := {blockwise.state_dtype_of(found[name]) for name in narrow}) > 1:
        # One tensor's narrow slots share a dtype, so they take the narrowest that holds them all.
        widest = "float64" if mixed & {"float64", "complex128"} else "float32"
        found |= dict.fromkeys(
            narrow, dtypes.state_type("complex64", widest) if mixed & {*dtypes.PARTS} else widest
        )
    return found
