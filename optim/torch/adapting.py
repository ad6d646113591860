"""`adapt`, which makes the torch class for an optimizer class of your own."""

import types
from typing import Any

from ..optimizer import Optimizer, declaration_of
from .optimizer import TORCH_CLASSES, TorchOptimizer
from .schedule_free import ScheduleFree


def adapt(cls: type[Optimizer]) -> type[TorchOptimizer]:
    """Return the `torch.optim.Optimizer` for an optimizer class of your own.

    Args:
        cls: A subclass of `fusestep.optim.Optimizer`.

    Example:
        >>> import torch
        >>> from fusestep import kernels, optim
        >>> from fusestep.optim.torch import adapt
        >>> class Mine(optim.Optimizer, kernel=kernels.lion): ...
        >>> opt = adapt(Mine)(torch.nn.Linear(4, 8).parameters(), lr=1e-4)
    """
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise TypeError(f"adapt takes a subclass of fusestep.optim.Optimizer, not {cls!r}")
    if cls.step is not Optimizer.step:
        raise TypeError(f"{cls.__name__} has a step of its own, which a torch class would not call")
    if cls in TORCH_CLASSES:
        return TORCH_CLASSES[cls]

    def __reduce_ex__(self: TorchOptimizer, protocol: Any) -> Any:
        """Pickle the adapted class by way of the original, since no module has it under its name."""
        if type(self) is adapt(cls):
            return unpickle_adapted, (cls,), self.__getstate__()
        return object.__reduce_ex__(self, protocol)

    members = {"__module__": cls.__module__, "__reduce_ex__": __reduce_ex__}
    base = ScheduleFree if any(declaration_of(cls).algorithm.evaluation_slots.values()) else TorchOptimizer
    return types.new_class(cls.__name__, (base,), {"of": cls}, lambda body: body.update(members))


def unpickle_adapted(cls: type[Optimizer]) -> TorchOptimizer:
    return object.__new__(adapt(cls))
