"""Refuses sums over a model or a tensor where FSDP1 or DeepSpeed gives the optimizer only flat pieces."""

import gc
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from types import FrameType
from typing import Any, NamedTuple

from ..kernels.interface import Algorithm

_FLATTENING_MODULES = (
    "deepspeed.runtime.zero.",
    "deepspeed.runtime.zenflow.",
    "deepspeed.runtime.superoffload.",
    "deepspeed.runtime.bf16_optimizer",
    "deepspeed.runtime.fp16.fused_optimizer",
)


class _Pieces(NamedTuple):
    framework: str
    way_to_clip: str
    is_flat: bool  # An array is not one whole tensor of the model.
    is_partial: bool  # A step gets only some of the model.


class ForeignShards:
    """One planner's view of who has cut up its parameters. `is_found` is true once anyone may have."""

    is_found = False

    def check(
        self, array: Any, algorithm: Algorithm, whole: Mapping[str, Any], given: Mapping[str, Any]
    ) -> None:
        """Refuse a parameter if the `whole` step's options, or those `given` to it, need what it lacks."""
        if not (self._of_deepspeed or getattr(array, "_fsdp_flattened", False)):
            return
        self.is_found = True
        of_model = needs_whole_model(algorithm, whole)
        of_tensor = _needs_whole_tensor(algorithm, given)
        if not (of_model or of_tensor) or not (pieces := self._pieces_of(array)):
            return
        if of_model and pieces.is_partial:
            raise partial_model_error(of_model, pieces.framework, pieces.way_to_clip)
        if of_tensor and pieces.is_flat:
            raise ValueError(
                f"{of_tensor} needs each tensor whole, but {pieces.framework} joins and cuts them into flat "
                "pieces; use DDP alone, or FSDP2"
            )

    def is_flat(self, array: Any, given: Mapping[str, Any]) -> bool:
        """Return whether a checked parameter is a flat piece, if any of its options could be an array."""
        may_have_arrays = self.is_found and (given["bounds"] or given["lr_scale"] != 1)
        return bool(may_have_arrays and (pieces := self._pieces_of(array)) and pieces.is_flat)

    def _pieces_of(self, array: Any) -> _Pieces | None:
        return self._of_deepspeed or self._of_fsdp.get(id(array))

    @cached_property
    def _of_fsdp(self) -> dict[int, _Pieces]:
        """Return what FSDP1 has done to each parameter, by its id. Its mark on them does not say."""
        found = {}
        kind = sys.modules["torch.distributed.fsdp._flat_param"].FlatParamHandle
        for handle in instances_of(kind):
            if (flat := getattr(handle, "flat_param", None)) is not None:
                is_sharded = handle.uses_sharded_strategy
                pieces = _Pieces("FSDP1", "model.clip_grad_norm_", is_sharded, is_sharded)
                found.update(dict.fromkeys(map(id, vars(flat).get("_params") or ()), pieces))
                found[id(flat)] = pieces._replace(is_flat=True)
        return found

    @cached_property
    def _of_deepspeed(self) -> _Pieces | None:
        """DeepSpeed leaves no mark on its tensors, so it is recognised as the caller of the step."""
        frame: FrameType | None = sys._getframe() if "deepspeed" in sys.modules else None
        while frame:
            module = frame.f_globals.get("__name__", "")
            caller = frame.f_locals.get("self") if module.startswith("deepspeed.") else None
            if module.startswith(_FLATTENING_MODULES):
                # Its ZeRO takes a separate step for each of these groups.
                groups = getattr(caller, "bit16_groups", None) or getattr(caller, "fp16_groups", ())
                is_zero = ".fp16." not in module
                is_partial = is_zero and (
                    sys.modules["torch.distributed"].get_world_size() > 1 or len(groups) > 1
                )
                return _Pieces("DeepSpeed", "its gradient_clipping", True, is_partial)
            if module == "deepspeed.runtime.pipe.engine" and getattr(caller, "num_stages", 1) > 1:
                return _Pieces("DeepSpeed's pipeline", "its gradient_clipping", False, True)
            frame = frame.f_back
        return None


def needs_whole_model(algorithm: Algorithm, options: Mapping[str, Any]) -> str | None:
    """Return the name of whatever needs all the gradients of the model, or None."""
    if algorithm.sums and algorithm.sums.over_all:
        return f"the step size of {algorithm.name.title()}"
    return next((name for name in ("clip_norm", "loss_scale", "skip_nonfinite") if options[name]), None)


def partial_model_error(cause: str, framework: str, way_to_clip: str) -> ValueError:
    cure = (
        f"clip with {way_to_clip}" if cause == "clip_norm" else "leave that to the framework or a GradScaler"
    )
    return ValueError(
        f"{cause} needs the whole model, but {framework} gives each step only a part of it; "
        + ("" if " " in cause else f"{cure}, or ")
        + "use DDP alone or FSDP2"
    )


def _needs_whole_tensor(algorithm: Algorithm, given: Mapping[str, Any]) -> str | None:
    if algorithm.sums and not algorithm.sums.over_all:
        return f"the algorithm {algorithm.name}"
    return "clip_tensor_norm" if given["clip_tensor_norm"] else None


def with_subclasses(cls: type[Any]) -> Iterator[type[Any]]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from with_subclasses(subclass)


def instances_of(cls: type[Any]) -> list[Any]:
    """Return the live instances of a class. This looks at every object, so it is too slow for each step."""
    return [found for found in gc.get_referrers(*with_subclasses(cls)) if issubclass(type(found), cls)]
