"""8-bit state as a torch tensor, which has its parameter's shape and shows its values.

An operation decodes the blocks that it needs on the host, runs on those values, and encodes what it wrote.
A step does none of that, since it works on the bytes.
"""

import enum
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ...kernels.interface import TorchBlocks, blockwise

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten._to_copy.default, aten._pin_memory.default)
_ABOUT_MEMORY = (aten.is_pinned.default, aten.record_stream.default)
_LIVE_BLOCKS = weakref.WeakValueDictionary[int, TorchBlocks]()  # to be told when their bytes move


class Pickled(enum.Enum):
    """The forms that a `QuantizedState` can take in a pickle. The last two load without fusestep."""

    AS_ITSELF = enum.auto()
    AS_BYTES = enum.auto()  # for a state dict, which `torch.save` must write without making a copy
    AS_VALUES = enum.auto()  # for a distributed checkpoint, which may be cut anew for other ranks


class QuantizedState(torch.Tensor):  # type: ignore[misc]
    """A float32 tensor that is stored in one byte a value. Its views share `codes`, and write to them."""

    codes: Any  # the flat uint8 tensor of all the blocks
    codec: blockwise.BlockFormat
    is_whole: bool  # whether this has all the values of its blocks, in their order
    pickled: Pickled
    _blocks: TorchBlocks | None

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(
        cls,
        codes: Any,
        kind: str,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        offset: int | None = None,
    ) -> "QuantizedState":
        with torch.inference_mode(False):
            self: QuantizedState = torch.Tensor._make_wrapper_subclass(
                cls, shape, strides, offset, dtype=torch.float32, device=codes.device
            )
        # Native code that takes this for a plain tensor gets an error, and not a null pointer.
        torch._C._set_throw_on_mutable_data_ptr(self)
        self.codes = codes
        self.codec = blockwise.BY_NAME[kind]
        self.is_whole = self.is_contiguous() and self.codec.packed_size(self.numel()) == len(codes)
        self.pickled = Pickled.AS_ITSELF
        self._blocks = None
        return self

    @classmethod
    def over(cls, blocks: TorchBlocks) -> "QuantizedState":
        tensor = cls(blocks.codes, blocks.kind, blocks.shape)
        tensor._blocks = _LIVE_BLOCKS[id(blocks)] = blocks
        return tensor

    @classmethod
    def holding(cls, values: Any, codec: blockwise.BlockFormat, device: Any) -> "QuantizedState":
        """Return a quantized copy of any tensor."""
        with torch.inference_mode(False):
            codes = torch.zeros(codec.packed_size(values.numel()), dtype=torch.uint8, device=device)
        tensor = cls(codes, codec.name, values.shape)
        tensor._write(values.detach())
        return tensor

    @property
    def blocks(self) -> TorchBlocks:
        if self._blocks is None:
            self._blocks = TorchBlocks(self.codes, self.shape, self.codec.name)
            _LIVE_BLOCKS[id(self._blocks)] = self._blocks
        return self._blocks

    def to_be_pickled(self, form: Pickled) -> "QuantizedState":
        alias = self._like(self.codes, self)
        alias.pickled = form
        return alias

    def _like(self, codes: Any, view: Any) -> "QuantizedState":
        tensor = QuantizedState(codes, self.codec.name, view.shape, view.stride(), view.storage_offset())
        tensor.pickled = self.pickled
        return tensor

    # Decoding and encoding

    def _decode(self) -> tuple[Any, Any, Any]:
        """Return the bytes of the blocks that this view reaches, their values, and this view of those."""
        first = self.storage_offset()
        last = first + sum((size - 1) * step for size, step in zip(self.shape, self.stride(), strict=True))
        start = first - first % blockwise.BLOCK
        stop = last - last % blockwise.BLOCK + blockwise.BLOCK
        codes = self.codes[self.codec.packed_size(start) : self.codec.packed_size(stop)]
        values = torch.from_numpy(self.codec.decode(codes.cpu().numpy(), self.codec.elements_in(len(codes))))
        return codes, values, values.as_strided(self.shape, self.stride(), first - start)

    def _read(self) -> Any:
        if self.is_meta or not self.numel():
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        return self._decode()[2].to(self.device)

    def _write(self, new: Any) -> None:
        if self.is_meta or not self.numel():
            return
        if isinstance(new, QuantizedState):
            if self.is_whole and new.is_whole and new.codec is self.codec:
                self.codes.copy_(new.codes)
                return
            new = new._read()
        if self.is_whole:
            codes = self.codes
            values = new.cpu().float()
        else:
            codes, values, view = self._decode()
            view.copy_(new)
        codes.copy_(torch.from_numpy(self.codec.encode(values.numpy(force=True))))

    # Operations

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten._has_compatible_shallow_copy_type.default:
            return all(isinstance(tensor, cls) for tensor in args)
        # Under inference mode, torch has not yet broken `to`, `reshape` and the like into simpler operations.
        if func.namespace == "aten" and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if args and isinstance(self := args[0], cls):
            if torch.Tag.inplace_view in func.tags or func is aten.view.dtype:
                raise TypeError(f"8-bit state does not support {func}; put a new tensor in its place")
            if func.is_view:
                return self._views(func, args[1:], kwargs)
            if func in _ABOUT_MEMORY:
                return func(self.codes, *args[1:], **kwargs)
            if func in _COPIES and self.is_whole and _keeps_format(kwargs):
                with torch.inference_mode(False):
                    codes = func(self.codes, *args[1:], **{k: v for k, v in kwargs.items() if k != "dtype"})
                return self._like(codes, self)
            if func is aten.new_empty.default and tuple(args[1]) == self.shape and _keeps_format(kwargs):
                # `async_save` makes its copy like this, and then copies our attributes into it.
                return self._like(torch.zeros_like(self.codes, device=kwargs.get("device")), self)
            if func is aten.empty_like.default and self.pickled is Pickled.AS_BYTES and _keeps_format(kwargs):
                # `distribute_tensor` scatters into this. torch would not dispatch that for its inputs alone.
                return QuantizedState.holding(
                    torch.zeros(self.shape), self.codec, kwargs.get("device", self.device)
                )
            if func is aten.copy_.default:
                return self._copy_from(args[1])
        return _on_values(func, args, kwargs)

    def _views(self, func: Any, args: Any, kwargs: Any) -> Any:
        memory = torch.empty(self.codec.elements_in(len(self.codes)), dtype=self.dtype, device="meta")
        views = func(memory.as_strided(self.shape, self.stride(), self.storage_offset()), *args, **kwargs)
        return tree_map_only(torch.Tensor, lambda view: self._like(self.codes, view), views)

    def _copy_from(self, source: Any) -> "QuantizedState":
        if source.dtype == torch.uint8 and source.ndim == 1 and source.shape != self.shape:
            raise ValueError(
                "8-bit state that was read from a file is packed until an optimizer loads it, so it cannot "
                "be cut for the ranks; load it on every rank, without broadcast_from_rank0"
            )
        self._write(source.expand(self.shape))
        return self

    # torch does not dispatch the members below, since it expects them to reach the memory itself.

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, new: Any) -> None:
        if not (isinstance(new, QuantizedState) and new.is_whole and new.codec is self.codec):
            new = QuantizedState.holding(new, self.codec, new.device)
        if self._blocks is not None:
            self._blocks.point_at(new.codes, new.shape)
        torch.Tensor.data.__set__(self, new)
        self.codes = new.codes
        self.is_whole = True

    @property
    def nbytes(self) -> int:
        is_packed = self.is_whole and self.pickled is not Pickled.AS_VALUES
        return len(self.codes) if is_packed else int(super().nbytes)

    def data_ptr(self) -> int:
        return 0  # This is how torch's tools recognise a tensor that has no plain memory.

    def to(self, *args: Any, **options: Any) -> Any:
        """Move or convert it. torch's classes name a dtype as they load a state dict, and get plain values.

        Their steps could not update 8-bit state, since a small change would be rounded away.
        """
        if self.pickled is Pickled.AS_BYTES and options.get("dtype") is not None:
            return self._read().to(*args, **options)
        return super().to(*args, **options)

    def share_memory_(self) -> "QuantizedState":
        self.codes.share_memory_()
        for blocks in list(_LIVE_BLOCKS.values()):
            if blocks.codes is self.codes:
                blocks.point_at(self.codes, blocks.shape)
        return self

    def is_shared(self) -> bool:
        return bool(self.codes.is_shared())

    def numpy(self, *, force: bool = False) -> Any:
        values = self._read().numpy(force=force)
        values.flags.writeable = False  # A caller who expects a view would silently lose any write.
        return values

    def tolist(self) -> Any:
        return self._read().tolist()

    def __repr__(self) -> str:
        return f"QuantizedState({self._read()})"

    def __get_tensor_shard__(self, index: Any) -> "QuantizedState":
        """Return what `torch.distributed.checkpoint` saves, or loads into."""
        return self.to_be_pickled(Pickled.AS_VALUES)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self.is_whole or self.pickled is Pickled.AS_VALUES:
            # bfloat16 holds each value exactly.
            dtype = torch.bfloat16 if self.pickled is Pickled.AS_VALUES else self.dtype
            return self._read().to(dtype, copy=True).__reduce_ex__(protocol)
        # torch.multiprocessing moves what it pickles to shared memory, which must not happen to our bytes.
        is_movable = self.is_cpu and not self.is_shared()
        codes = torch.from_numpy(self.codes.numpy()) if is_movable else self.codes.detach()
        if self.pickled is Pickled.AS_ITSELF:
            return QuantizedState, (codes, self.codec.name, tuple(self.shape))
        codes.values_shape = tuple(self.shape)
        return codes.__reduce_ex__(protocol)


torch.serialization.add_safe_globals([QuantizedState])


def _keeps_format(options: dict[str, Any]) -> bool:
    orders = (None, torch.preserve_format, torch.contiguous_format)
    return options.get("dtype") in (None, torch.float32) and options.get("memory_format") in orders


def _on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operation on decoded copies, and encode those that it writes to."""
    ours = {id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, QuantizedState)}
    copies = {key: tensor._read() for key, tensor in ours.items()}
    plain_args, plain_kwargs = tree_map_only(QuantizedState, lambda leaf: copies[id(leaf)], (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    declared = func._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
    if func.namespace == "c10d":  # A collective writes to its first argument later, and does not declare it.
        written = [args[0]]
        tree_leaves(result)[-1].wait()
    targets = {id(copies[id(leaf)]): leaf for leaf in tree_leaves(written) if id(leaf) in ours}
    if any(copies[id(target)].shape != target.shape for target in targets.values()):
        raise ValueError("8-bit state cannot be resized in place; put a new tensor in its place")
    for target in targets.values():
        target._write(copies[id(target)])
    return tree_map_only(torch.Tensor, lambda tensor: targets.get(id(tensor), tensor), result)
