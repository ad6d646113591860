"""Nests of dicts, lists and tuples as leaves with paths."""

import contextlib
from collections.abc import Iterator, Mapping, MappingView
from typing import Any, NamedTuple

import optree

# Dicts keep their own order, so that a tied weight's first path is the one the user wrote first. The
# setting is ours alone, and lasts as long as this stack does.
_NAMESPACE = "fusestep"
_lasting = contextlib.ExitStack()
_lasting.enter_context(optree.dict_insertion_ordered(True, namespace=_NAMESPACE))


class Tree(NamedTuple):
    paths: list[str]
    leaves: list[Any]
    structure: optree.PyTreeSpec

    def rebuilt(self) -> Any:
        """The same leaves in new containers."""
        return self.structure.unflatten(self.leaves)


def _register(kind: type) -> None:
    """optree takes a subclass of dict, list or tuple for a leaf.

    Other mappings stay leaves, and so are refused: some, such as an open .npz file, hand out copies.
    """

    def split(node: Any) -> tuple[Any, ...]:
        keys = tuple(node) if isinstance(node, dict) else None
        return list(node) if keys is None else [node[key] for key in keys], keys, keys

    def join(keys: Any, children: Any) -> Any:
        return list(children) if keys is None else dict(zip(keys, children, strict=True))

    with contextlib.suppress(ValueError):  # Another thread was first.
        optree.register_pytree_node(kind, split, join, namespace=_NAMESPACE)


def flatten(tree: Any, name: str) -> Tree:
    if isinstance(tree, Iterator | MappingView | Mapping) and not isinstance(tree, dict):
        raise TypeError(f"{name} is a {type(tree).__name__}; make it a list or a dict first")
    try:
        keys, leaves, structure = optree.tree_flatten_with_path(tree, none_is_leaf=True, namespace=_NAMESPACE)
    except RecursionError:
        raise ValueError(f"{name} contains itself (a cycle), or is nested too deeply") from None
    if unknown := [kind for kind in set(map(type, leaves)) if issubclass(kind, dict | list | tuple)]:
        for kind in unknown:
            _register(kind)
        return flatten(tree, name)
    if structure.num_nodes == 1 and leaves:
        return Tree(["0"], leaves, structure)
    paths = ["/".join(map(str, key)) for key in keys]
    if len(set(paths)) < len(paths):
        seen: dict[str, tuple[Any, ...]] = {}
        for path, key in zip(paths, keys, strict=True):
            if seen.setdefault(path, key) is not key:
                raise ValueError(
                    f"two leaves of {name}, {seen[path]} and {key}, have the same path {path!r}; rename one"
                )
    return Tree(paths, leaves, structure)


def pair(params: Tree, grads: Tree) -> list[int | None]:
    """For each parameter, the position of its gradient. A None may stand for a whole branch."""
    position = {path: index for index, path in enumerate(grads.paths)}
    lone = [tree.structure.num_nodes == 1 and len(tree.leaves) == 1 for tree in (params, grads)]
    if lone[1] and grads.leaves[0] is None:
        return [None] * len(params.paths)
    if lone[0] != lone[1]:
        single, nest = ("params", "grads") if lone[0] else ("grads", "params")
        raise ValueError(
            f"{single} is a single array (path '0'), but {nest} is a nest; they must mirror each other"
        )
    found: list[int | None] = []
    claimed = set()
    for path, param in zip(params.paths, params.leaves, strict=True):
        branch = path
        while branch not in position and "/" in branch:
            branch = branch.rpartition("/")[0]
        index = position.get(branch)
        absent = index is not None and grads.leaves[index] is None
        if not absent and (index is None or branch != path) and param is not None:
            raise ValueError(f"grads has no entry for parameter {path!r}; pass None to skip it")
        claimed.add(branch if absent else path)
        found.append(None if absent or branch != path else index)
    for path, grad in zip(grads.paths, grads.leaves, strict=True):
        if path not in claimed and grad is not None:
            raise ValueError(f"grads has an entry {path!r}, but params has none")
    return found
