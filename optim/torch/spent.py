"""What a parameter has as its `.grad` from its step in the backward pass until `step()`.

With None there, clipping would find nothing to clip and would say nothing.
"""

import math
from typing import Any

import torch

from . import callers

_aten = torch.ops.aten
_CURE = "pass clip_tensor_norm or clip_value to the optimizer instead"


class SpentGradient(torch.Tensor):  # type: ignore[misc]
    """A tensor with no memory. It knows the gradient's L2 norm, which trainers log, and refuses all else."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    _label: str
    _norm: Any

    def __new__(cls, like: Any, label: str, norm: Any, **changes: Any) -> Any:
        dtype = changes.get("dtype") or like.dtype
        device = changes.get("device") or like.device
        spent = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=dtype, device=device)
        spent._label = label
        spent._norm = norm
        return spent

    def __repr__(self) -> str:
        return f"SpentGradient({self._label!r})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        spent = next(leaf for leaf in torch.utils._pytree.tree_leaves((args, kwargs)) if type(leaf) is cls)
        kind = op.overloadpacket
        if kind in (_aten.detach, _aten.alias, _aten._to_copy):
            return cls(spent, spent._label, spent._norm, **kwargs or {})
        if kind in (_aten.linalg_vector_norm, _aten.norm) and args[1:] in ((), (2,)):
            return spent._norm.clone()
        if kind is _aten._foreach_norm and args[1:] in ((), (2,)):
            return [torch.linalg.vector_norm(grad) for grad in args[0]]
        if kind in (_aten.zero_, _aten._foreach_zero_):
            for grad in torch.utils._pytree.tree_leaves(args):
                if type(grad) is not cls:
                    grad.zero_()
            return spent if kind is _aten.zero_ else None
        limit = callers.clipping_limit()
        if limit == math.inf and op._schema.is_mutable:  # Trainer does this to get the norm.
            return args[0] if op._schema.returns else None
        if limit is not None:
            raise ValueError(
                f"step_in_backward has already applied the gradients, unclipped; {_CURE}, and turn this "
                "clipping off (max_grad_norm=0 in Trainer, gradient_clip_val=None in Lightning)"
            )
        if torch._C._current_graph_task_id() != -1:
            raise second_pass_error(spent._label)
        raise ValueError(
            f"step_in_backward has already applied and freed the gradient of {spent._label!r}, so only its "
            f"L2 norm can be read; use the parameter's register_hook to read or edit it, and to clip, {_CURE}"
        )


def stand_in_for(param: Any, label: str) -> Any:
    grad = param.grad.detach()
    values = grad if grad.layout == torch.strided else grad.to_sparse_coo().coalesce().values()
    return SpentGradient(param, label, torch.linalg.vector_norm(values))


def second_pass_error(label: str) -> ValueError:
    return ValueError(
        f"parameter {label!r} has been stepped already, so step_in_backward cannot take a second "
        "backward pass before step(); to accumulate, use it only around the last one, and give "
        "checkpoint use_reentrant=False. If the last backward pass did not finish, call the optimizer's "
        "step() to end it"
    )
