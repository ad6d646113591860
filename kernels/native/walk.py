"""Finds each leaf of a step's two trees in the plan, by its path, and pairs parameters with gradients.

Paths form a trie, so any subset of them, in any order and any containers, costs a lookup for each leaf.
"""

import sys
from typing import Any, cast

from numpy import ndarray

from ..common.records import Object
from ..compiler.routines import inlined, routine
from .capi import (
    Out,
    Py_DecRef,
    PyDict_Copy,
    PyDict_GetItem,
    PyDict_Next,
    PyList_Append,
    PyLong_AsLongLong,
    PyObject_GetAttr,
    PyObject_IsTrue,
    PyObject_Size,
    PyObject_Str,
    PySequence_Tuple,
    hold,
    items_of,
    optional_attribute,
    type_of,
)
from .context import Frame
from .tasks import begin, make_jobs, read_params

# What a type is. A HOLDER is a leaf whose array is its `.data`, and NO_ROOT is a leaf only inside a tree.
LEAF, HOLDER, NO_ROOT, SEQUENCE, DICT, OTHER_BRANCH = range(6)
OWN_GRADIENTS: Any = ...  # in place of a tree of them
_DATA, _GRAD, _REQUIRES_GRAD = map(sys.intern, ("data", "grad", "requires_grad"))
PARAMS, GRADS = range(2)
ROOT = 0
_DEEPEST = 1000


@inlined
def _role_of(frame: Frame, value: Object) -> int:
    kind = type_of(value)
    if kind is ndarray or value is None:
        return LEAF
    if kind is not frame.last_type:
        known = PyDict_GetItem(frame.containers, kind)
        if not known:
            return frame.tree.classify(value)
        frame.last_type, frame.last_role = kind, PyLong_AsLongLong(known)
    return frame.last_role


@inlined
def _take_leaf(frame: Frame, side: int, index: int, value: Object) -> None:
    tensor = frame.tensors[index]
    if (tensor.param_serial if side == PARAMS else tensor.grad_serial) == frame.serial:
        frame.tree.refuse_repeated_path(side, index)
    if side == PARAMS:
        tensor.param_serial, tensor.param = frame.serial, value
        frame.may_tie |= frame.leaves[frame.leaf_count] != index
        frame.leaves[frame.leaf_count] = index
        frame.leaf_count += 1
    else:
        tensor.grad_serial, tensor.grad = frame.serial, value
        frame.grad_count += value is not None
        frame.paired_count += value is not None and tensor.param_serial == frame.serial
        frame.idle_count += value is None and tensor.param_serial == frame.serial


@routine
def _take_with_gradient(frame: Frame, index: int, leaf: Object, role: int) -> None:
    held, grad, wanted = frame.reader.held, leaf, optional_attribute(leaf, _REQUIRES_GRAD)
    is_frozen = wanted and wanted is not None and not PyObject_IsTrue(wanted)
    Py_DecRef(wanted)
    if is_frozen or leaf is None:
        grad = None
    else:
        grad = optional_attribute(leaf, _GRAD)
        if not grad:
            frame.tree.refuse_leaf(index, leaf)
        if _role_of(frame, hold(held, grad)) == HOLDER:
            grad = hold(held, PyObject_GetAttr(grad, _DATA))
    _take_leaf(frame, PARAMS, index, hold(held, PyObject_GetAttr(leaf, _DATA)) if role == HOLDER else leaf)
    if not frame.has_sums:
        _take_leaf(frame, GRADS, index, grad)


@inlined
def _take(frame: Frame, side: int, index: int, value: Object, role: int) -> None:
    if frame.has_own_gradients and side == PARAMS:
        _take_with_gradient(frame, index, value, role)
    else:
        _take_leaf(frame, side, index, value)


@inlined
def _child(frame: Frame, parent: int, previous: int, key: Object) -> int:
    """Most dicts have the keys of the last step's, in the same order."""
    guess = frame.tensors[previous].next_item if previous else frame.tensors[parent].first_item
    if frame.tensors[guess].key is key and frame.tensors[guess].parent == parent:
        return guess
    return _look_up(frame, parent, previous, key)


@routine
def _look_up(frame: Frame, parent: int, previous: int, key: Object) -> int:
    """A path's parts are strings, so the keys 1 and "1" are one, and 1 and 1.0 are two."""
    if type_of(key) is not str:
        key = hold(frame.reader.held, PyObject_Str(key))
    children = frame.tensors[parent].children
    known = PyDict_GetItem(children, key) if children else children
    index = PyLong_AsLongLong(known) if known else frame.tree.child(parent, key)
    return _follows(frame, parent, previous, index)


@routine
def _follows(frame: Frame, parent: int, previous: int, index: int) -> int:
    if previous:
        frame.tensors[previous].next_item = index
    else:
        frame.tensors[parent].first_item = index
    return index


@inlined
def _item(frame: Frame, parent: int, previous: int, position: int) -> int:
    guess = frame.tensors[previous].next_item if previous else frame.tensors[parent].first_item
    if frame.tensors[guess].position == position + 1 and frame.tensors[guess].parent == parent:
        return guess
    return _follows(frame, parent, previous, frame.tree.item(parent, position))


@routine
def _walk(frame: Frame, side: int, parent: int, branch: Object, role: int, depth: int) -> None:
    """Over a copy, which keeps the leaves alive and which no other thread can change."""
    if depth > _DEEPEST:
        frame.tree.refuse_cycle(side)
    held, out, index = frame.reader.held, Out(), 0
    if role == OTHER_BRANCH:
        branch = cast(Object, frame.tree.as_dict(held, branch, side))
    else:
        branch = hold(held, PyDict_Copy(branch) if role == DICT else PySequence_Tuple(branch))
    out.number[0], length = 0, PyObject_Size(branch)
    for position in range(length):
        if role == SEQUENCE:
            value, index = items_of(branch)[position], _item(frame, parent, index, position)
        else:
            PyDict_Next(branch, out.number, out.key, out.value)
            value, index = out.value[0], _child(frame, parent, index, out.key[0])
        inner = _role_of(frame, value)
        if inner <= NO_ROOT:
            _take(frame, side, index, value, inner)
        else:
            _walk(frame, side, index, value, inner, depth + 1)


@routine
def _walk_root(frame: Frame, side: int, tree: Object) -> bool:
    """Whether it is a lone leaf, whose path is "0"."""
    role = _role_of(frame, tree)
    PyList_Append(frame.reader.held, tree)
    if role == NO_ROOT:
        frame.tree.refuse_root(side, tree)
    elif role < NO_ROOT:
        _take(frame, side, ROOT if side == GRADS and tree is None else _item(frame, ROOT, 0, 0), tree, role)
    else:
        _walk(frame, side, ROOT, tree, role, 0)
    return role < NO_ROOT


@routine
def _pair_the_rest(frame: Frame) -> None:
    """Give None to each leaf that has no gradient of its own, if a None stands for its whole branch."""
    for leaf in range(frame.leaf_count):
        tensor = frame.tensors[frame.leaves[leaf]]
        if tensor.grad_serial == frame.serial:
            continue
        above = tensor.parent
        while above != ROOT and frame.tensors[above].grad_serial != frame.serial:
            above = frame.tensors[above].parent
        branch = frame.tensors[above]
        is_missing = branch.grad_serial != frame.serial or branch.grad is not None
        if is_missing and tensor.param is not None and not frame.has_sums:
            frame.tree.refuse_missing_gradient(frame.leaves[leaf])
        tensor.grad = None


@routine
def fill(frame: Frame, held: Object, params: Object, grads: Object, zero_grads: int, with_jobs: int) -> None:
    begin(frame, held)
    frame.zero_grads = zero_grads
    frame.grad_count = frame.paired_count = frame.idle_count = 0
    params_are_lone = _walk_root(frame, PARAMS, params)
    if frame.has_sums:
        _walk_root(frame, GRADS, grads)
    elif (
        not frame.has_own_gradients
        and _walk_root(frame, GRADS, grads) != params_are_lone
        and grads is not None
    ):
        frame.tree.refuse_lone_array(PARAMS if params_are_lone else GRADS)
    if frame.paired_count + frame.idle_count < frame.leaf_count:
        _pair_the_rest(frame)
    if frame.paired_count != frame.grad_count:
        frame.tree.refuse_stray_gradient()
    read_params(frame)
    if with_jobs:
        make_jobs(frame)
