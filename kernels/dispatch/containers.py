"""Which objects are branches of a tree, and what their children are."""

import array
import dataclasses
import enum
import sys
import types
from collections.abc import Iterator, Mapping, MappingView, Sequence
from typing import Any, cast

import numpy as np

from ..arrays.buffers import describe, is_buffer
from ..common import limits
from ..native.walk import (
    DEEPEST,
    DICT,
    HOLDER,
    LEAF,
    NO_ROOT,
    OTHER_BRANCH,
    OWN_GRADIENTS as OWN_GRADIENTS,
    SEQUENCE,
)

LARGE_TREE = 2**14  # A walk that gets this far stops to measure the whole tree.
_FLAT_SEQUENCES = (str, bytes, bytearray, memoryview, array.array, range)
_SETTINGS = (int, str, type, enum.Enum, np.dtype, np.ufunc, types.FunctionType, types.BuiltinFunctionType)
_ARRAY_PROTOCOLS = ("__array_interface__", "__cuda_array_interface__", "__dlpack__")


def _is_torchs(value: Any, name: str) -> bool:
    """Return whether `value` is a `torch.nn.<name>`. torch's containers are not mappings or sequences."""
    return isinstance(value, getattr(getattr(sys.modules.get("torch"), "nn", None), name, ()))


def _is_mapping(value: Any) -> bool:
    return isinstance(value, Mapping) or _is_torchs(value, "ParameterDict")


def lists_buffers(value: Any) -> bool:
    """Return whether `value` is a sequence of buffers, as opposed to a single buffer."""
    if isinstance(value, list | tuple) or _is_torchs(value, "ParameterList"):
        return True
    is_flat = isinstance(value, _FLAT_SEQUENCES) or any(
        hasattr(type(value), name) for name in _ARRAY_PROTOCOLS
    )
    return isinstance(value, Sequence) and not is_flat


def may_hand_out_copies(sequence: Any) -> bool:
    return not (isinstance(sequence, list | tuple) or _is_torchs(sequence, "ParameterList"))


def _registration(value: Any) -> Any:
    """Return the type's custom optree node in any namespace, or None. Only a private table lists those."""
    if (optree := sys.modules.get("optree")) is None:  # Whoever has registered a class has imported it.
        return None
    kind = type(value)
    table = getattr(optree.registry, "_NODETYPE_REGISTRY", {})
    for namespace in ("", *(key[0] for key in list(table) if type(key) is tuple and key[1] is kind)):
        found = optree.register_pytree_node.get(kind, namespace=namespace)
        if found is not None and found.kind == optree.PyTreeKind.CUSTOM:
            return found
    return None


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value)) and not is_buffer(value)


def role_of(value: Any, has_own_gradients: bool) -> int:
    """Return how the tree walk treats `value`, such as DICT or LEAF. The result is cached by type."""
    if type(value) is dict:
        return DICT
    if (
        has_own_gradients
        and not _is_mapping(value)
        and not is_buffer(value)
        and not isinstance(value, np.generic)
    ):
        # A constant may have no `.grad`, so `.data` is enough, unless it is merely a field of a branch.
        is_branch = role_of(value, False) > NO_ROOT
        if hasattr(value, "data") and (
            not is_branch or hasattr(value, "grad") or hasattr(value, "requires_grad")
        ):
            return HOLDER
    if _registration(value) or _is_mapping(value) or _is_record(value):
        return OTHER_BRANCH
    if lists_buffers(value):  # Only the children of other branches are checked for copies.
        return OTHER_BRANCH if may_hand_out_copies(value) else SEQUENCE
    return NO_ROOT if isinstance(value, Iterator | MappingView) else LEAF


def children_of(branch: Any, are_written: bool, has_own_gradients: bool) -> dict[Any, Any]:
    """Return a branch's children by key, in the user's order, which decides a tied weight's first path."""
    if registration := _registration(branch):
        namespace = registration.namespace
        optree = sys.modules["optree"]
        values, _, keys, *_ = optree.tree_flatten_one_level(branch, none_is_leaf=True, namespace=namespace)
        return dict(zip(keys, values, strict=True))
    if _is_record(branch) and not _is_mapping(branch):  # Skip settings such as sizes, names and functions.
        settings = (*_SETTINGS, float) if has_own_gradients else _SETTINGS
        fields = {field.name: getattr(branch, field.name) for field in dataclasses.fields(branch)}
        return {name: value for name, value in fields.items() if not isinstance(value, settings)}
    children = _items_of(branch)
    if are_written and not isinstance(branch, dict):
        refuse_copies(branch, "params")
    return children


def _items_of(branch: Any) -> dict[Any, Any]:
    limits.check_length("a branch of the tree", limits.length(branch))
    return {key: branch[key] for key in branch} if _is_mapping(branch) else dict(enumerate(branch))


def refuse_copies(branch: Any, name: str) -> None:
    """Refuse a mapping or a sequence whose items are new copies each time that they are read."""
    for (key, child), again in zip(_items_of(branch).items(), _items_of(branch).values(), strict=False):
        if again is not child and any(map(_are_copies, _arrays_in(child), _arrays_in(again))):
            raise TypeError(
                f"{name} has a {type(branch).__name__}, which hands out copies, so that updating {key!r} "
                f"would change nothing; make it a {'dict' if _is_mapping(branch) else 'list'} first"
            )


def _arrays_in(tree: Any) -> list[Any]:
    if isinstance(tree, np.ndarray):
        return [tree]
    return [leaf.data if role_of(leaf, True) == HOLDER else leaf for leaf in leaves_by_path(tree).values()]


def check_holder(leaf: Any, path: str) -> None:
    """Refuse a leaf whose `.data` is a new copy each time that it is read."""
    if _are_copies(leaf.data, leaf.data):
        raise TypeError(
            f"the .data of parameter {path!r} is a copy, so that updating it would change nothing; "
            f"make {type(leaf).__name__}.data return the array itself, or pass the arrays and their gradients"
        )


def _are_copies(one: Any, other: Any) -> bool:
    try:
        first = describe(one, "")
        second = describe(other, "")
    except (TypeError, ValueError):  # This is a branch, or an invalid leaf that a later check refuses.
        return False
    return first.address != second.address and first.layout.size > 0


def check_size(name: str, tree: Any, has_own_gradients: bool) -> None:
    """Refuse a tree that is past the limits, without walking a shared branch more than once."""

    def is_branch(value: Any) -> bool:
        return role_of(value, has_own_gradients) > NO_ROOT

    def children(branch: Any) -> list[Any]:
        if type(branch) in (list, tuple):
            return cast(list[Any], branch)
        return list(children_of(branch, False, has_own_gradients).values())

    limits.check_nest(name, tree, is_branch, children, DEEPEST + 1)


def gathered(params: Any) -> Any:
    """Collect an iterator into a list, or a dict if it yields (name, leaf). Return other trees unchanged."""
    if not isinstance(params, Iterator | MappingView):
        return params
    if not (items := limits.listed("params", cast(Iterator[Any], params))):
        raise ValueError(
            "params is an iterator with nothing left in it; make a new one for each step, or keep a "
            "list of the parameters or a dict of the named ones"
        )
    if type(items[0]) is tuple and all(
        type(item) is tuple and len(item) == 2 and isinstance(item[0], str) for item in items
    ):
        if len(named := dict(items)) < len(items):
            raise ValueError("params yields one name twice; rename one")
        return named
    return items


def in_new_containers(tree: Any, has_own_gradients: bool = False) -> Any:
    """Copy a tree into plain lists and dicts, with the same leaves under the same paths.

    The tree must have been walked already, because this does not detect cycles.
    """
    root = [tree]
    pending: list[tuple[Any, Any]] = [(root, 0)]  # Recursion would not reach as deep as a tree may be.
    while pending:
        parent, key = pending.pop()
        if (role := role_of(parent[key], has_own_gradients)) > NO_ROOT:
            children = children_of(parent[key], False, has_own_gradients)
            parent[key] = list(children.values()) if role == SEQUENCE else children
            pending += [(parent[key], inner) for inner in children]
    return root[0]


def leaves_by_path(tree: Any) -> dict[str, Any]:
    """Return the leaves of a tree of parameters. Each is an array, or holds one in `.data`."""
    found = {}
    pending = [(tuple[str, ...](), tree)]
    visits = 0
    while pending:
        visits += 1
        if visits == LARGE_TREE:
            check_size("params", tree, True)
        keys, value = pending.pop()
        if role_of(value, True) <= NO_ROOT:
            found["/".join(keys) if keys else "0"] = value
        elif len(keys) > DEEPEST:
            raise ValueError("params contains itself (a cycle), or is nested too deeply")
        else:
            children = children_of(value, True, True).items()
            pending += [((*keys, str(key)), child) for key, child in reversed(children)]
    return found


def array_of(leaf: Any, path: str) -> Any:
    """Return the array that a leaf stands for."""
    if role_of(leaf, True) != HOLDER:
        return leaf
    check_holder(leaf, path)
    return leaf.data
