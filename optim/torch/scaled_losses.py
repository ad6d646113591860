"""Refuses a backward pass that comes from a loss that a `GradScaler` has scaled.

Autograd has freed the scale by the time a parameter's hook runs, and a scaler may serve another model. So
the first use of `step_in_backward` wraps `GradScaler.scale`, to put a hook on each loss that it returns.
"""

import functools
import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..foreign_shards import instances_of, with_subclasses

# Each scaled backward pass owns one of these functions, so even one that fails takes it away.
_RUNNING: weakref.WeakSet[Callable[[], None]] = weakref.WeakSet()
_WATCHED: weakref.WeakSet[type] = weakref.WeakSet()


def refuse_running() -> None:
    if _RUNNING:
        raise ValueError(
            "step_in_backward cannot be used with a GradScaler, which unscales and checks the gradients only "
            "after the backward pass; train in bfloat16 with no scaler, or use a plain step"
        )


def watch() -> None:
    """Mark the scaled losses that exist, and all later ones."""
    if not _WATCHED:
        _mark_existing()
    for cls in with_subclasses(torch.amp.GradScaler):
        if cls not in _WATCHED and "scale" in vars(cls):
            cls.scale = _marking(cls.scale)
            _WATCHED.add(cls)


def _marking(scale: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(scale)
    def scale_and_mark(self: Any, outputs: Any, *args: Any, **keywords: Any) -> Any:
        scaled = scale(self, outputs, *args, **keywords)
        return _marked(scaled) if self.is_enabled() and not torch.compiler.is_compiling() else scaled

    return scale_and_mark


def _marked(scaled: Any) -> Any:
    if isinstance(scaled, map):  # The scaler was given some iterable other than a list or a tuple.
        return map(_marked, scaled)
    for loss in torch.utils._pytree.tree_leaves(scaled):
        if node := getattr(loss, "grad_fn", None):
            node.register_prehook(_begin)
    return scaled


def _begin(grads: Any) -> None:
    def end() -> None:
        _RUNNING.clear()

    _RUNNING.add(end)
    torch.autograd.Variable._execution_engine.queue_callback(end)


def _mark_existing() -> None:
    """Find the products with a scale among the scalars that lead to each live loss."""
    scales = [getattr(scaler, "_scale", None) for scaler in instances_of(torch.amp.GradScaler)]
    if not (addresses := {scale.data_ptr() for scale in scales if scale is not None}):
        return
    nodes = [found.grad_fn for found in gc.get_objects() if type(found) is torch.Tensor]
    seen = {None}
    while nodes:
        if (node := nodes.pop()) in seen or any(
            any(size > 1 for size in m.shape) for m in node._input_metadata
        ):
            continue
        seen.add(node)
        nodes += [earlier for earlier, _ in node.next_functions]
        try:
            if node.name() == "MulBackward0" and node._saved_other.data_ptr() in addresses:
                node.register_prehook(_begin)
        except (RuntimeError, AttributeError):  # The graph has been freed, or did not save that factor.
            pass
