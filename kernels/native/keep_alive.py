"""Python's side of reading a step's arrays: their references, streams and descriptions."""

import sys
from typing import Any

import numpy as np

from ..arrays.buffers import describe, is_inexact_scalar, is_torch, refuse_scalar
from ..arrays.cuda import cupy_stream, torch_stream
from ..arrays.foreign import torch_allows_writing
from ..arrays.located import HIDDEN_STREAM, TORCHS_STREAM, Located, packed
from ..common.records import address_of
from ..common.stdlib import lazy
from ..formats.layout import CPU, DEFAULT_STREAM, Buffer
from .known_types import learn_type

# These say how a step uses an array. LOOK reads only its address and layout, so its stream is not joined.
# WRITE tells autograd, which takes longer than updating a small tensor; WRITE_UNNOTICED does not.
LOOK, READ, WRITE, WRITE_UNNOTICED = range(4)


class KeepAlive(list[Any]):
    """A list that keeps one step's arrays alive, and caches the descriptions that Python made of them."""

    is_read_twice = False  # If so, `torch_written` has repeats.
    awaited_devices: frozenset[int] = frozenset()  # the GPUs on which a written array names no stream

    # Most steps need none of these, so each is made when it is first used.
    described: lazy[dict[int, Buffer]] = lazy(lambda _: {})
    torch_written: lazy[list[Any]] = lazy(lambda _: [])
    # The `(device, stream)` pairs of the step's arrays, in the order in which they were read.
    streams: lazy[list[tuple[int, int]]] = lazy(lambda _: [])
    # The DLPack exports whose producer may reuse the memory as soon as they are dropped.
    exports: lazy[list[Buffer]] = lazy(lambda _: [])
    # The values of each `Rows` gradient to zero, by tensor index. The kernels see only their sums.
    cleared: lazy[dict[int, Buffer]] = lazy(lambda _: {})
    # The distinct rows of each path whose gradient is `Rows`, and the summed gradient of each row.
    summed_rows: lazy[dict[str, tuple[Any, Any]]] = lazy(lambda _: {})
    # Each host mask, by its id and its parameter's device, with the form in which that device takes it.
    # That is the indices of its true rows for the CPU, and a copy for a GPU. Many tensors may share a mask.
    masks: lazy[dict[tuple[int, int], tuple[Any, Any]]] = lazy(lambda _: {})
    # The first tensor of each tie that has a mask, and that mask, by the index of the tie's owner.
    first_masks: lazy[dict[int, tuple[int, Buffer]]] = lazy(lambda _: {})
    # The mask of each path whose parameter is on a GPU.
    gpu_masks: lazy[dict[str, Buffer]] = lazy(lambda _: {})
    # The checked arrays among the options of each kernel spec, group and kind of parameter, by operand.
    option_arrays: lazy[dict[tuple[int, int, int], dict[str, Buffer]]] = lazy(lambda _: {})

    def describe(self, value: Any, label: str, use: int = READ) -> Buffer:
        """Return an array's `Buffer`, cached for the step since each DLPack export may be new memory."""
        if use >= WRITE:
            refuse_scalar(value, label)
        if (buffer := self.described.get(id(value))) is None:
            # NumPy's arithmetic on an array without axes gives a scalar.
            buffer = self.described[id(value)] = describe(
                np.array(value) if is_inexact_scalar(value) else value, label
            )
        is_lent = use >= WRITE and buffer.layout.writable and buffer.layout.device == CPU and is_torch(value)
        if is_lent and not torch_allows_writing(value, buffer):
            buffer = self.described[id(value)] = buffer._replace(
                layout=buffer.layout._replace(writable=False)
            )
        return buffer

    def forget_descriptions(self) -> None:
        """Describe the arrays afresh, since user code may have changed them. Their memory stays alive."""
        self += [vars(self).pop(name, None) for name in ("described", "masks", "option_arrays")]
        self.is_read_twice = True

    def locate(self, value: Any, place: int, use: int) -> bool:
        """Fill the `Located` at address `place`, or return False if the value is not a usable array.

        The code that needs the array raises the error later, when it can name the array.
        """
        try:
            buffer = self.describe(value, "", use)
        except (TypeError, ValueError):
            return False
        learn_type(value, buffer)
        if use != LOOK:
            self.wait_for(buffer)
        if use >= WRITE and buffer.hides_stream:
            self.join_stream(buffer.layout.device, HIDDEN_STREAM)
        if use == WRITE and is_torch(value):
            self.torch_written.append(value)
        self.append(layout := packed(buffer.layout))
        located = Located.from_address(place)
        located.address = buffer.address
        located.layout = address_of(layout)
        return True

    def wait_for(self, buffer: Buffer) -> None:
        """Have the step follow the work that fills a buffer on a GPU, and keep an export until it is done."""
        if buffer.stream:
            self.join_stream(buffer.layout.device, buffer.stream)
        if buffer.unordered:
            self.exports.append(buffer)

    def list_for_torch(self) -> int:
        """Return the address of `torch_written`, so that a routine can append to it."""
        return id(vars(self).setdefault("torch_written", []))

    def before_writing(self) -> None:
        """Tell autograd which tensors change, so that a backward pass that saved their old values raises."""
        if tensors := vars(self).get("torch_written"):
            if self.is_read_twice:
                tensors = [*{id(tensor): tensor for tensor in tensors}.values()]
            sys.modules["torch"].autograd.graph.increment_version(tensors)

    def join_stream(self, device: int, stream: int) -> None:
        if stream == HIDDEN_STREAM:
            self.awaited_devices |= {device}
            stream = DEFAULT_STREAM
        elif stream < 0:
            stream = torch_stream(device) if stream == TORCHS_STREAM else cupy_stream(device)
        self.streams.append((device, stream))
