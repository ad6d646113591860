"""Loads and stores in a tensor's buffers."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from llvmlite import ir

from ..compiler.intrinsics import I8, I16, I32, I64, Builder, Value, on_gpu, pointer
from ..formats.blockwise import BLOCK, BLOCK_BITS, format_of
from ..formats.dtypes import ITEMSIZE
from ..formats.floats import STORAGE

InBlocks = tuple[Value, Value]  # an element's block of 8-bit state, and its index in that block


def in_blocks(b: Builder, position: Value) -> InBlocks:
    return b.lshr(position, I64(BLOCK_BITS)), b.and_(position, I64(BLOCK - 1))


class Operands:
    """Emits loads and stores of `lanes` neighbouring elements in each of a tensor's buffers."""

    def __init__(
        self,
        builder: Builder,
        dtypes: Sequence[str],
        addresses: Value,
        index: Value,
        lanes: int,
        blocks: InBlocks = (None, None),
    ):
        self._b = builder
        self._dtypes = dtypes
        self._lanes = lanes
        self._addresses = addresses
        self._index = index
        self._blocks = blocks

    def load(self, operand: int) -> list[Value]:
        """Return the operand's lanes as they are stored, except that 8-bit state is decoded to float32."""
        b = self._b
        words = []
        for place, alignment in self._places(operand):
            loaded = self._mark(b.load(place, align=alignment), operand)
            if isinstance(loaded.type, ir.VectorType):
                words += [b.extract_element(loaded, I32(lane)) for lane in range(loaded.type.count)]
            else:
                words.append(loaded)
        if codec := format_of(self._dtypes[operand]):
            header = codec.header_at(b, b.extract_value(self._addresses, operand), self._blocks[0])
            offset = self._mark(b.load(header, align=4 if on_gpu(b) else 1), operand)
            return [codec.value_of(b, code, offset) for code in words]
        if len(words) == self._lanes:
            return words
        return [b.trunc(b.lshr(word, I32(shift)), I16) for word in words for shift in (0, 16)]

    def load_all(self) -> list[list[Value]]:
        return [self.load(operand) for operand in range(len(self._dtypes))]

    def is_chosen(self) -> Value | None:
        """Return this element's bit of the mask that follows the operands' addresses, if there is one."""
        b = self._b
        count = len(self._dtypes)
        if self._addresses.type.count == count:
            return None
        place = b.gep(pointer(b, b.extract_value(self._addresses, count), I8), [self._index], inbounds=True)
        return b.icmp_signed("<", self._mark(b.load(place), count), I8(0))  # The byte is 0 or -1.

    def where_chosen(self) -> Any:
        """Return a context for the stores that a mask must prevent. LLVM turns them into masked stores.

        Storing the old value back would undo the work of another thread that steps other rows.
        """
        is_chosen = self.is_chosen()
        return nullcontext() if is_chosen is None else self._b.if_then(is_chosen)

    def store(self, operand: int, values: Sequence[Value]) -> None:
        b = self._b
        if self._word(operand) == I32:
            pairs = zip(values[::2], values[1::2], strict=True)
            values = [b.or_(b.zext(low, I32), b.shl(b.zext(high, I32), I32(16))) for low, high in pairs]
        remaining = iter(values)
        for place, alignment in self._places(operand):
            kind = place.type.pointee
            if isinstance(kind, ir.VectorType):
                packed = kind(ir.Undefined)
                for lane in range(kind.count):
                    packed = b.insert_element(packed, next(remaining), I32(lane))
            else:
                packed = next(remaining)
            self._mark(b.store(packed, place, align=alignment), operand)

    def _word(self, operand: int) -> Any:
        """Return the type in which the operand is loaded and stored.

        16-bit lanes move in pairs, because NVVM splits a load that is cast to a vector of 16-bit values.
        """
        stored = STORAGE[self._dtypes[operand]]
        return I32 if stored == I16 and self._lanes > 1 else stored

    def _places(self, operand: int) -> list[tuple[Value, int]]:
        """Return a pointer and its alignment for each access.

        An access covers up to 16 aligned bytes on CUDA, and one `_word` on the CPU.
        """
        b = self._b
        dtype = self._dtypes[operand]
        word = self._word(operand)
        word_bytes = 4 if word == I32 else ITEMSIZE[dtype]
        total = ITEMSIZE[dtype] * self._lanes
        address = b.extract_value(self._addresses, operand)
        if codec := format_of(dtype):
            first = b.gep(codec.codes_at(b, address, self._blocks[0]), [self._blocks[1]], inbounds=True)
        else:
            first = b.gep(pointer(b, address, STORAGE[dtype]), [self._index], inbounds=True)
        size = min(total, 16) if on_gpu(b) else word_bytes
        kind = word if size == word_bytes else ir.VectorType(word, size // word_bytes)
        first = b.bitcast(first, kind.as_pointer(first.type.addrspace))
        alignment = size if on_gpu(b) else 1
        return [(b.gep(first, [I64(piece)], inbounds=True), alignment) for piece in range(total // size)]

    def _mark(self, access: Value, operand: int) -> Value:
        """Tell LLVM that this access aliases no other operand, so that it vectorises without runtime checks.

        This is safe because the dispatcher refuses overlapping buffers.
        """
        if not on_gpu(self._b):
            module = self._b.module
            domain = module.add_metadata(["operands"])
            scopes = [
                module.add_metadata([f"operand {k}", domain]) for k in range(self._addresses.type.count)
            ]
            access.set_metadata("alias.scope", module.add_metadata([scopes.pop(operand)]))
            access.set_metadata("noalias", module.add_metadata(scopes))
        return access
