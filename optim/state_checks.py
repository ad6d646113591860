"""The checks of state that was loaded or edited, shared by our classes and the torch classes."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..kernels.interface import (
    EMA_SLOT,
    RESIDUAL_SLOT,
    Algorithm,
    BlockArray,
    blockwise,
    describe,
    dtypes,
    on_host,
)
from .settings import Options, Settings
from .state import State
from .state_formats import widened

Shape = tuple[int, ...]
# torch.compile, DDP, FSDP and activation checkpointing put these into the names of parameters.
_WRAPPERS = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def lasting_slots(algorithm: Algorithm) -> set[str]:
    """Return the slots that may remain after their numeric option is turned off, as with momentum=0."""
    optional = {name: slot.when for name, slot in algorithm.slots.items() if slot.when}
    numbers = {name for name, when in optional.items() if type(algorithm.defaults[when]) is not bool}
    return numbers | {EMA_SLOT}


def check_names(
    path: str, found: Collection[str], needed: Sequence[str], optional: Collection[str], spare: Iterable[str]
) -> None:
    """Raise unless `found` has the `needed` slots and no unexpected ones.

    A tensor may have or lack the `optional` slots, and may also have the `spare` ones.
    """
    if not set(needed).difference(optional) <= set(found) <= {*needed, *optional, *spare, RESIDUAL_SLOT}:
        raise ValueError(
            f"the state of {path!r} has the slots {list(found)}, but these options need {list(needed)}; "
            "is it another optimizer's?"
        )


def _has_any(array: Any) -> bool:
    return bool(np.any(array if isinstance(array, BlockArray) else on_host(describe(array, "the state"))))


def has_history(algorithm: Algorithm, slots: Mapping[str, Any], may_be_ours: bool = False) -> bool:
    """Return whether these slots come from the middle of a run. A second moment alone may be a seed.

    If they `may_be_ours`, as made by `bind` or a skipped step, a slot with a starting value tells nothing.
    """
    from_zero = [name for name, slot in algorithm.slots.items() if not slot.initial and name in slots]
    first_moments = [name for name in from_zero if algorithm.slots[name].is_signed]
    telling = (
        first_moments or from_zero or [name for name in algorithm.slots if name in slots and not may_be_ours]
    )
    return any(_has_any(slots[name]) for name in telling)


def possible_parts(settings: Options, path: str, slots: Collection[str]) -> list[Settings]:
    """Return a path's part, or those that have such slots if a Partition's key functions have yet to say."""
    if settings.has_part_for(path):
        return [settings.part_for(path)]
    return [part for part in settings.parts() if {*slots} <= part.algorithm.all_slots.keys()]


def check_numbers(state: State, path: str, part: Settings) -> None:
    """Refuse arrays that were given to a path without the count or the carried numbers that go with them."""
    algorithm = part.algorithm
    slots = state.entries[path]
    is_known = path in state.counts.carries  # A step has been prepared for it.
    if state.counts.of(path):
        carried = state.counts.carried_by(path)
        if slots and algorithm.needs_carried and not carried.keys() & part.carries:
            raise ValueError(
                f"{algorithm.name} also keeps numbers between steps, which the state of {path!r} lacks; "
                "move a whole entry of `state`, or a run with state_dict and load_state_dict"
            )
    elif (
        path not in state.counted and part.depends_on_count(path) and has_history(algorithm, slots, is_known)
    ):
        raise ValueError(
            f"the state of {path!r} was assigned without a step count, so it would start again at step 1; "
            f"set opt.counts[{path!r}] to the number of steps that it has taken, even if only to 0"
        )


def _words_of(path: str) -> tuple[str, ...]:
    return tuple(word for word in re.split("[./]", path) if word not in _WRAPPERS)


def check_claimed(state: State, listed: Collection[str] | None, fresh: Sequence[str]) -> None:
    """Refuse to start the `fresh` paths from no state, if their loaded state waits under other names.

    `listed` has all the paths of the step, or is None if more may come. A new tensor, such as an expert that
    has had no gradient yet, is told from a renamed one by the company of others that have their state.
    """
    if not (fresh and state.loaded):
        return
    waiting = sorted(path for path in state.loaded.difference(listed or ()) if state.entries[path])
    if listed is None or len(waiting) < sum(map(bool, state.entries.values())):
        names = set(map(_words_of, fresh))
        waiting = [path for path in waiting if _words_of(path) in names]
    if waiting:
        raise ValueError(
            f"no parameter claims the loaded state of {waiting[:5]}, while {fresh[:5]} would start afresh; "
            "if they were renamed, move their entries in `state`. Otherwise delete the old entries, or list "
            "their parameters with None for a gradient"
        )


def check_average_fits(path: str, shape: Shape, param_shape: Shape) -> None:
    """Refuse an average that was left as it was by code that pruned the parameter and its other slots."""
    if shape != param_shape:
        raise ValueError(
            f"the state {EMA_SLOT!r} of {path!r} has shape {shape}, but its parameter has "
            f"shape {param_shape}; prune with reindex, or delete it to start it again"
        )


def check_same_order(saved: Sequence[str], present: Sequence[str]) -> None:
    """Refuse state that goes by position, if it was saved for the same names in another order."""
    theirs = [*map(_words_of, saved)]
    ours = [*map(_words_of, present)]
    if theirs != ours and sorted(theirs) == sorted(ours):
        place = next(k for k in range(len(ours)) if theirs[k] != ours[k])
        raise ValueError(
            f"the state of {saved[place]!r} would go to {present[place]!r}, since the saved param_names are "
            "in another order; give the optimizer its parameters in the saved order"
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
        if name == EMA_SLOT:
            check_average_fits(path, shape, param_shape)
        if shape != algorithm.shape_of(name, param_shape):
            raise ValueError(f"{label} has shape {shape}, but the parameter has shape {param_shape}")
        is_float = (
            dtype in dtypes.FLOATS or dtype in dtypes.COMPONENTS or blockwise.format_of(dtype) is not None
        )
        if is_float == (name == RESIDUAL_SLOT):
            raise ValueError(f"{label} is {dtype}, but must be {dtypes.RESIDUAL if is_float else 'a float'}")
    found = {name: dtypes.RESIDUAL if name == RESIDUAL_SLOT else dtype for name, (dtype, _) in slots.items()}
    narrow = [name for name in found if name in algorithm.slots and name not in algorithm.wide_slots]
    if algorithm.is_sensitive:  # Earlier releases quantized its state. bfloat16 holds those values exactly.
        found |= {name: "bfloat16" for name in narrow if blockwise.format_of(found[name])}
    if widest := widened(found[name] for name in narrow):  # One tensor's narrow slots share a dtype.
        is_complex = any(found[name] in dtypes.COMPONENTS for name in narrow)
        found |= dict.fromkeys(narrow, dtypes.state_type("complex64", widest) if is_complex else widest)
    return found
