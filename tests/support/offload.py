"""A stand-in for FSDP2's CPU offload: shards on the CPU, on the mesh of an accelerator that acts as a GPU.

The accelerator borrows the name of torch's meta device, but its tensors hold values.
"""

import contextlib
import types
from unittest import mock

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
_copies = []  # the copies to the CPU that have been queued and have not run


class _OnAccelerator(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, content):
        tensor = cls._make_wrapper_subclass(
            cls, content.shape, strides=content.stride(), dtype=content.dtype, device=DEVICE
        )
        tensor.content = content
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("the accelerator is gone")


class _Accelerator(TorchDispatchMode):
    def __torch_dispatch__(self, op, kinds, args=(), kwargs=None):
        if {DTensor, AsyncCollectiveTensor}.intersection(kinds):
            return NotImplemented
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        if "c10d" in op.namespace and any(tensor.is_cpu for tensor in tensors):
            raise RuntimeError("No backend type associated with device type cpu")  # as with NCCL alone
        is_moved = op is torch.ops.aten._to_copy.default and kwargs.get("device") == DEVICE
        if not is_moved and _OnAccelerator not in kinds:
            return op(*args, **kwargs)
        target = kwargs.get("device") or tensors[0].device
        if kwargs.get("device"):
            kwargs["device"] = torch.device("cpu")
        contents, options = tree_map_only(_OnAccelerator, lambda tensor: tensor.content, (args, kwargs))
        result = op(*contents, **options)
        return tree_map_only(torch.Tensor, _OnAccelerator, result) if target == DEVICE else result


def _finish_copies():
    while _copies:
        target, source = _copies.pop()
        target.copy_(source)


@contextlib.contextmanager
def accelerator(ranks):
    """Yield its mesh."""
    mesh = init_device_mesh(DEVICE.type, (ranks,))
    stream = types.SimpleNamespace(synchronize=_finish_copies)
    module = types.SimpleNamespace(current_stream=lambda: stream, device_count=lambda: ranks)
    with mock.patch.object(torch, DEVICE.type, module, create=True), _Accelerator():
        yield mesh


def shard(whole, mesh):
    """Return this rank's rows of `whole` as FSDP2 holds them: on the CPU, whatever the mesh's device."""
    spread = distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None)
    return DTensor(spread.to_local().cpu().clone(), spread._spec, requires_grad=False)


def deliver_late(param, grad):
    """Do as FSDP2 does before torch 2.13: queue the gradient's copy, and call the hooks at once."""
    _copies.append((grad._local_tensor, grad._local_tensor.clone()))
    grad._local_tensor.fill_(7)
    param.grad = grad
    for hook in param._post_accumulate_grad_hooks.values():
        hook(param)
    _finish_copies()
