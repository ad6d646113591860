"""Keeps each weight with its own state and its own gradient. Routines spot the signs; this confirms them."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from ..arrays.buffers import describe, is_sparse, is_torch
from ..native.context import PairingCalls
from ..native.keep_alive import KeepAlive
from .array_history import ArrayHistory, Memory, memory_for
from .tables import Tables


def _attached_gradient(param: Any) -> Any:
    return param.grad if is_torch(param) and param.is_leaf else None


def _is_own_gradient(param: Any, grad: Any) -> bool:
    """Return whether `grad` is `param.grad`, or starts at the same address."""
    if (attached := _attached_gradient(param)) is None:
        return False
    try:
        return attached is grad or describe(attached, "").address == describe(grad, "").address
    except (TypeError, ValueError):
        return False


def _is_parameter(tensor: Any) -> bool:
    return any(kind.__name__ == "Parameter" for kind in type(tensor).__mro__)


class _Identity:
    """Recognises an array without keeping it alive.

    A weak reference to a torch tensor would make `torch.utils.swap_tensors` refuse it, so this refers to the
    tensor's storage.
    """

    def __init__(self, array: Any) -> None:
        self._id = id(array)
        self._anchor = weakref.ref(self._anchor_of(array))

    def matches(self, array: Any) -> bool:
        return id(array) == self._id and self._anchor() is self._anchor_of(array)

    @staticmethod
    def _anchor_of(array: Any) -> Any:
        return array.untyped_storage() if is_torch(array) and not is_sparse(array) else array


class Usage:
    """What an optimizer has noticed about how it is used. This outlasts its dispatchers, and so an error."""

    def __init__(self) -> None:
        self.is_watched = True  # A framework that keeps the state has conventions of its own.
        self.arrays = ArrayHistory()
        self.gradients: dict[str, tuple[int, _Identity]] = {}  # a parameter's id, and what was its `.grad`
        self.trained: dict[str, _Identity] = {}  # the torch tensors that have required a gradient


class Pairing(PairingCalls):
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self.usage = Usage()
        self.arrivals: dict[str, Memory] = {}  # the arrays that may be new to their paths in this step
        self._arrived_at: list[int] = []  # the tensors of those paths

    def check(self) -> None:
        """Raise if this step would give one weight the state of another, and otherwise note its arrays."""
        if not self.arrivals:
            return
        tables = self._tables
        history = self.usage.arrays
        owners = {tables.paths[index]: tables.owner_path(index) for index in tables.leaves()}
        # A tied path has no say, and a call that was withdrawn may have left other paths behind.
        history.record({path: new for path, new in self.arrivals.items() if owners.get(path) == path}, owners)
        for index in self._arrived_at:
            tables.tensors[index].is_followed = history.is_worth_following(tables.paths[index])
        self.arrivals.clear()
        self._arrived_at.clear()

    def follow(self, keep_alive: KeepAlive, index: int) -> None:
        """Start watching which arrays come under the path of a tensor that has state."""
        if self.usage.is_watched and self.usage.arrays.is_worth_following(self._tables.paths[index]):
            self._tables.tensors[index].is_followed = True
            self.param_moved(keep_alive, index)

    def note_bound_gradients(self) -> Callable[[], ValueError | None] | None:
        """Start watching this step's gradients, which will be passed again.

        If they are the parameters' own, a None among them stands for a `.grad` that does not exist yet. The
        function that is then returned gives an error once such a `.grad` has appeared.
        """
        tables = self._tables
        if tables.context.has_own_gradients or not self.usage.is_watched:
            return None
        given = [index for index in tables.leaves() if tables.grad(index) is not None]
        for index in given:
            self.meet_param(index)
        if not all(_is_own_gradient(tables.param(index), tables.grad(index)) for index in given):
            return None
        stepped = {tables.tensors[index].owner for index in given}
        waiting = {
            tables.paths[index]: param
            for index in tables.leaves()
            if tables.tensors[index].owner not in stepped
            and is_torch(param := tables.param(index))
            and _attached_gradient(param) is None
        }

        def missed_gradient() -> ValueError | None:
            for path, param in waiting.items():
                if _attached_gradient(param) is not None and param.requires_grad:
                    return ValueError(
                        f"parameter {path!r} had no .grad when it was bound, so the one that it has now "
                        "would never be applied; use bind(params), which reads each .grad afresh, or leave "
                        "the parameter out"
                    )
            return None

        return missed_gradient if waiting else None

    # The compiled routines call the methods below.

    def param_moved(self, keep_alive: KeepAlive, index: int) -> None:
        tensor = self._tables.tensors[index]
        tensor.followed_address = tensor.reading.address
        if not tensor.reading.kind:  # It is no array, which a later stage reports.
            return
        param = self._tables.param(index)
        if memory := memory_for(param, keep_alive.describe(param, "")):
            self.arrivals[self._tables.paths[index]] = memory
            self._arrived_at.append(index)
        else:
            tensor.is_followed = False

    def meet_param(self, index: int) -> None:
        """Start watching a torch tensor that has come with an explicit gradient."""
        path = self._tables.paths[index]
        tensor = self._tables.tensors[index]
        param = self._tables.param(index)
        grad = self._tables.grad(index)
        tensor.param_type = id(type(param))
        tensor.own_gradient = 0
        tensor.may_freeze = self.usage.is_watched and is_torch(param)
        if not tensor.may_freeze:
            return
        if param.requires_grad:
            with contextlib.suppress(RuntimeError):  # It has no storage, which a later stage reports.
                self.usage.trained[path] = _Identity(param)
        if type(grad).__weakrefoffset__ and (self._was_own_gradient(index) or _is_own_gradient(param, grad)):
            self.usage.gradients[path] = (id(param), _Identity(grad))
            tensor.own_gradient = id(grad)

    def is_frozen(self, index: int) -> bool:
        """Return whether a tensor with `requires_grad=False` is a frozen layer, and not just plain data."""
        param = self._tables.param(index)
        trained = self.usage.trained.get(self._tables.paths[index])
        if trained and trained.matches(param):
            return True
        if _is_parameter(param):
            return param.grad is not None or self._was_own_gradient(index)
        self._tables.tensors[index].may_freeze = False
        return False

    def gradient_differs(self, index: int) -> None:
        """Raise if the gradient passed was once the parameter's `.grad`, but is not any more."""
        if not self._was_own_gradient(index):  # A different object has reused the address.
            self._tables.tensors[index].own_gradient = 0
        elif not _is_own_gradient(self._tables.param(index), self._tables.grad(index)):
            raise ValueError(
                f"gradient {self._tables.paths[index]!r} was its parameter's .grad, but is not any more, as "
                "after zero_grad(), so old values would be applied; pass only the parameters, so that each "
                ".grad is read afresh, or pass a clone to apply an old gradient on purpose"
            )

    def _was_own_gradient(self, index: int) -> bool:
        param_id, known = self.usage.gradients.get(self._tables.paths[index], (0, None))
        is_same_param = param_id == id(self._tables.param(index))
        return known is not None and is_same_param and known.matches(self._tables.grad(index))
