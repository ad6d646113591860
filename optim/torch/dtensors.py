"""Support for DTensor parameters, which are spread over processes as in FSDP2. Each rank steps its share."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...kernels.interface import Dispatcher, Ranks, norms


def is_spread(tensor: Any) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local(tensor: Any) -> Any:
    return tensor._local_tensor if is_spread(tensor) else tensor  # `to_local` makes a new view each time.


def _is_offloaded(tensor: Any) -> bool:
    """Return whether a DTensor's share is on the CPU while its mesh is not, as under FSDP2's CPU offload."""
    return bool(tensor.is_cpu and tensor.device_mesh.device_type != "cpu")


def _on_its_mesh(tensor: Any) -> Any:
    """Return a DTensor on the device that its mesh's collectives need. NCCL refuses CPU tensors."""
    return tensor.to(tensor.device_mesh.device_type) if _is_offloaded(tensor) else tensor


def gathered(tensor: Any) -> Any:
    return _on_its_mesh(tensor).full_tensor()


def wait_for_offload(grad: Any) -> None:
    """Wait until FSDP2 has copied `grad` to the CPU. Before torch 2.13 it calls the hooks without waiting."""
    if is_spread(grad) and _is_offloaded(grad):
        getattr(torch, grad.device_mesh.device_type).current_stream().synchronize()


def placed_like(param: Any, tensor: Any) -> Any:
    """Return `tensor` distributed like `param`. A gradient may be a partial sum, and loaded state whole."""
    if not is_spread(param) or tensor is None:
        return tensor
    if not is_spread(tensor):
        return _cut_like(param, tensor)
    if tensor.placements == param.placements:
        return tensor
    return _on_its_mesh(tensor).redistribute(placements=param.placements).to(tensor.device)


def _cut_like(param: Any, whole: Any) -> Any:
    """Distribute a tensor that every rank has whole, with no collective."""
    module = sys.modules["torch.distributed.tensor"]
    mesh = param.device_mesh
    if "src_data_rank" in inspect.signature(module.distribute_tensor).parameters:
        return module.distribute_tensor(whole, mesh, param.placements, src_data_rank=None)
    share = (
        whole.detach()
    )  # Before torch 2.7, `distribute_tensor` always sends rank 0's values to the others.
    for axis, placement in enumerate(param.placements):
        if not placement.is_replicate():
            shares, _ = placement._split_tensor(share, mesh.size(axis), with_padding=False)
            share = shares[mesh.get_local_rank(axis)].clone(memory_format=torch.contiguous_format)
    return module.DTensor.from_local(share, mesh, param.placements, shape=whole.shape, stride=whole.stride())


def spread_like(param: Any, share: Any) -> Any:
    """Wrap the local tensor `share` as a DTensor like `param`, if `param` is one."""
    if not is_spread(param):
        return share
    # `DTensor.from_local` would move `share` to the mesh's device, and the stepper knows it by identity.
    specs = sys.modules["torch.distributed.tensor._dtensor_spec"]
    whole = specs.TensorMeta(param.shape, param.stride(), share.dtype)
    spec = specs.DTensorSpec(param.device_mesh, param.placements, tensor_meta=whole)
    return sys.modules["torch.distributed.tensor"].DTensor(share, spec, requires_grad=False)


class Collectives:
    """The collectives among the ranks that hold different shares of each tensor."""

    def __init__(self, params: Mapping[str, Any]) -> None:
        self._params = params
        self._places = {path: place for place, path in enumerate(params)}
        self._by_axis: dict[tuple[Any, int], list[int]] = {}
        for place, param in enumerate(params.values()):
            for axis, placement in enumerate(param.placements if is_spread(param) else ()):
                if not placement.is_replicate():
                    self._by_axis.setdefault((param.device_mesh, axis), []).append(place)

    def ranks_for(self, dispatcher: Dispatcher) -> Ranks:
        return Ranks(partial(self.add_norms, dispatcher.task_paths()), self.add, self.with_whole)

    def add(self, paths: Sequence[str], sums: NDArray[np.float64]) -> NDArray[np.float64]:
        """Add `sums` over the ranks in place, and return the totals with a row for every parameter.

        Every parameter takes part, so the collectives match even if the ranks have different gradients.
        """
        rows = np.zeros((len(self._places), sums.shape[1]))
        places = [self._places[path] for path in paths]
        rows[places] = sums
        for (mesh, axis), spread in self._by_axis.items():
            total = torch.from_numpy(rows[spread]).to(mesh.device_type)
            torch.distributed.all_reduce(total, group=mesh.get_group(axis))
            rows[spread] = total.cpu().numpy()
        sums[:] = rows[places]
        return rows

    def add_norms(
        self, paths: Sequence[str], sums: norms.Squares, task_norms: NDArray[np.float64]
    ) -> norms.Squares:
        with np.errstate(all="ignore"):
            squares = np.square(np.outer(task_norms, (1, norms.SHRINK, norms.MAGNIFY)))
        rows = self.add(paths, squares)
        task_norms[:] = [norms.norm_of(tuple(row)) for row in squares.tolist()]
        return norms.add_sums(rows.tolist())

    def with_whole(
        self, paths: Sequence[str], number: int, share: Any, change: Callable[[Any], None]
    ) -> None:
        """Gather a tensor like the parameter `paths[number]`, `change` it in place, and keep our `share`."""
        if not is_spread(param := self._params[paths[number]]):
            return change(share)
        whole = gathered(spread_like(param, share)).to(share.device).contiguous()
        change(whole)
        share.copy_(local(placed_like(param, whole)))
