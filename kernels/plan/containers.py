"""Which objects are branches of a tree, and what their children are."""

import array
import sys
from collections.abc import Iterator, Mapping, MappingView, Sequence
from typing import Any

import optree

from ..interop.buffers import describe
from .walk import DICT, LEAF, NO_ROOT, OTHER_BRANCH, SEQUENCE

_FLAT_SEQUENCES = (str, bytes, bytearray, memoryview, array.array, range)
_ARRAY_PROTOCOLS = ("__array_interface__", "__cuda_array_interface__", "__dlpack__")


def _is_torchs(value: Any, name: str) -> bool:
    """Its containers of parameters are modules, and neither mappings nor sequences."""
    return isinstance(value, getattr(getattr(sys.modules.get("torch"), "nn", None), name, ()))


def _is_mapping(value: Any) -> bool:
    return isinstance(value, Mapping) or _is_torchs(value, "ParameterDict")


def lists_buffers(value: Any) -> bool:
    if isinstance(value, list | tuple) or _is_torchs(value, "ParameterList"):
        return True
    is_buffer = isinstance(value, _FLAT_SEQUENCES) or any(
        hasattr(type(value), name) for name in _ARRAY_PROTOCOLS
    )
    return isinstance(value, Sequence) and not is_buffer


def _is_registered(value: Any) -> bool:
    registration = optree.register_pytree_node.get(type(value))
    return registration is not None and registration.kind == optree.PyTreeKind.CUSTOM


def role_of(value: Any) -> int:
    """The same for every object of its type."""
    if type(value) is dict:
        return DICT
    if _is_registered(value) or _is_mapping(value):
        return OTHER_BRANCH
    if lists_buffers(value):
        return SEQUENCE
    return NO_ROOT if isinstance(value, Iterator | MappingView) else LEAF


def children_of(branch: Any, are_written: bool) -> dict[Any, Any]:
    """By key, in the user's order, so that a tied weight's first path is the one that was written first."""
    if _is_registered(branch):
        values, _, keys, *_ = optree.tree_flatten_one_level(branch, none_is_leaf=True)
        return dict(zip(keys, values, strict=True))
    if not _is_mapping(branch):
        return dict(enumerate(branch))
    children = {key: branch[key] for key in branch}
    if are_written and not isinstance(branch, dict):
        for key, child in children.items():
            if (again := branch[key]) is not child and _are_copies(child, again):
                raise TypeError(
                    f"params has a {type(branch).__name__}, which hands out copies, so that updating {key!r} "
                    "would change nothing; make it a dict first"
                )
    return children


def _are_copies(one: Any, other: Any) -> bool:
    try:
        first, second = describe(one, ""), describe(other, "")
    except (TypeError, ValueError):  # A branch, or something that will be refused for what it is.
        return False
    return first.address != second.address and first.layout.size > 0


def in_new_containers(tree: Any) -> Any:
    """The same leaves under the same paths. The tree must have been walked, which finds any cycle."""
    if (role := role_of(tree)) in (LEAF, NO_ROOT):
        return tree
    children = {key: in_new_containers(child) for key, child in children_of(tree, False).items()}
    return list(children.values()) if role == SEQUENCE else children
