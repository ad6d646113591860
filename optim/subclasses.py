"""What a user's subclass may do with attributes of its own."""

import inspect
import traceback

from .checkpoint.config import is_ours


def has_methods(cls: type) -> bool:
    """Return whether a user's class has code besides `__init__`, which could read its attributes."""
    return any(
        name != "__init__" and (callable(member) or inspect.isroutine(member) or isinstance(member, property))
        for base in cls.__mro__[:-1]
        if not is_ours(base)
        for name, member in vars(base).items()
    )


def may_use_new_attribute(cls: type) -> bool:
    """Return whether an attribute that is being set may be a subclass's own."""
    if is_ours(cls):
        return False
    return has_methods(cls) or any(
        frame.f_code.co_name == "__init__" for frame, _ in traceback.walk_stack(None)
    )
