"""Support for DTensor parameters, which are spread over processes as in FSDP2. Each rank steps its part."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...kernels.interface import norms


def is_spread(tensor: Any) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local(tensor: Any) -> Any:
    return tensor._local_tensor if is_spread(tensor) else tensor  # `to_local` makes a new view each time.


def placed_like(param: Any, tensor: Any) -> Any:
    """Return `tensor` distributed like `param`. A gradient may be a partial sum, and loaded state whole."""
    if not is_spread(param) or tensor is None:
        return tensor
    if not is_spread(tensor):
        distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
        return distribute(tensor, param.device_mesh, param.placements, src_data_rank=None)
    return (
        tensor if tensor.placements == param.placements else tensor.redistribute(placements=param.placements)
    )


def spread_like(param: Any, part: Any) -> Any:
    """Wrap the local tensor `part` as a DTensor like `param`, if `param` is one.

    Quantized state stays local, since its packed bytes have no place in the whole tensor.
    """
    if not is_spread(param) or part.dtype == torch.uint8:
        return part
    whole = sys.modules["torch.distributed.tensor"].DTensor.from_local(
        part, param.device_mesh, param.placements, shape=param.shape, stride=param.stride()
    )
    whole._local_tensor = part  # The stepper knows this object by identity, so a view would not do.
    return whole


class Collectives:
    """The collectives among the ranks that hold different parts of each tensor."""

    def __init__(self, params: Mapping[str, Any]) -> None:
        self._params = params
        self._places = {path: place for place, path in enumerate(params)}
        self._by_axis: dict[tuple[Any, int], list[int]] = {}
        for place, param in enumerate(params.values()):
            for axis, placement in enumerate(param.placements if is_spread(param) else ()):
                if not placement.is_replicate():
                    self._by_axis.setdefault((param.device_mesh, axis), []).append(place)

    def add(self, paths: Sequence[str], sums: NDArray[np.float64]) -> NDArray[np.float64]:
        """Add `sums` over the ranks in place, and return the totals with a row for every parameter.

        Every parameter takes part, so the collectives match even if the ranks have different gradients.
        """
        rows, places = np.zeros((len(self._places), sums.shape[1])), [self._places[path] for path in paths]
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

    def with_whole(self, paths: Sequence[str], number: int, part: Any, change: Callable[[Any], None]) -> None:
        """Gather a tensor like the parameter `paths[number]`, `change` it in place, and keep our `part`."""
        if not is_spread(param := self._params[paths[number]]):
            return change(part)
        change(whole := spread_like(param, part).full_tensor().contiguous())
        part.copy_(local(placed_like(param, whole)))
