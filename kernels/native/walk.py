"""Finds each leaf of a step's two trees by its path, and pairs parameters with gradients.

Paths form a trie, so any subset of them, in any order and any containers, costs a lookup for each leaf.
"""

import sys
from ctypes import sizeof
from typing import Any, cast

from numpy import ndarray

from ..common.limits import MOST_ITEMS
from ..common.records import Object, Record, record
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
    room,
    type_of,
)
from .context import StepContext
from .tasks import begin, make_tasks, read_params

# Each type has a role. A HOLDER is a leaf whose array is its `.data`; a NO_ROOT is a leaf only inside a tree.
LEAF, HOLDER, NO_ROOT, SEQUENCE, DICT, OTHER_BRANCH = range(6)
OWN_GRADIENTS: Any = ...  # in place of a tree of gradients: use each leaf's `.grad`
_DATA, _GRAD, _REQUIRES_GRAD = map(sys.intern, ("data", "grad", "requires_grad"))
PARAMS, GRADS = range(2)
ROOT = 0
DEEPEST = 1000


@record
class _Level(Record):
    """A branch that the walk has left for one of its children, and the place to go on from."""

    parent: int
    branch: Object
    role: int
    position: int
    length: int
    dict_position: int


@routine
def _level_at(context: StepContext, depth: int) -> _Level:
    return cast(_Level, room(context.walk_memory, (depth + 1) * sizeof(_Level)) + depth * sizeof(_Level))


@inlined
def _role_of(context: StepContext, value: Object) -> int:
    kind = type_of(value)
    if kind is ndarray or value is None:
        return LEAF
    if kind is not context.last_type:
        known = PyDict_GetItem(context.containers, kind)
        if not known:
            return context.tree.classify(value)
        context.last_role = PyLong_AsLongLong(known)
        context.last_type = kind
    return context.last_role


@inlined
def _take_leaf(context: StepContext, side: int, index: int, value: Object) -> None:
    tensor = context.tensors[index]
    if (tensor.param_serial if side == PARAMS else tensor.grad_serial) == context.serial:
        context.tree.refuse_repeated_path(side, index)
    if side == PARAMS:
        tensor.param_serial = context.serial
        tensor.param = value
        context.may_tie |= context.leaves[context.leaf_count] != index
        context.leaves[context.leaf_count] = index
        context.leaf_count += 1
    else:
        tensor.grad_serial = context.serial
        tensor.grad = value
        context.grad_count += value is not None
        context.paired_count += value is not None and tensor.param_serial == context.serial
        context.idle_count += value is None and tensor.param_serial == context.serial


@routine
def _take_with_gradient(context: StepContext, index: int, leaf: Object, role: int) -> None:
    """Record a parameter together with its `.grad`, or with None if it does not require a gradient."""
    keep_alive = context.reader.keep_alive
    grad = leaf
    wanted = optional_attribute(leaf, _REQUIRES_GRAD)
    is_frozen = wanted and wanted is not None and not PyObject_IsTrue(wanted)
    Py_DecRef(wanted)
    if is_frozen or leaf is None:
        grad = None
    else:
        grad = optional_attribute(leaf, _GRAD)
        if not grad:
            context.tree.refuse_leaf(index, leaf)
        if _role_of(context, hold(keep_alive, grad)) == HOLDER:
            grad = hold(keep_alive, PyObject_GetAttr(grad, _DATA))
    if role == HOLDER and grad is not None and context.tensors[index].holder_type is not type_of(leaf):
        context.tree.check_holder(index, leaf)
    _take_leaf(
        context, PARAMS, index, hold(keep_alive, PyObject_GetAttr(leaf, _DATA)) if role == HOLDER else leaf
    )
    if not context.is_accumulated:
        _take_leaf(context, GRADS, index, grad)


@inlined
def _take(context: StepContext, side: int, index: int, value: Object, role: int) -> None:
    if context.has_own_gradients and side == PARAMS:
        _take_with_gradient(context, index, value, role)
    else:
        _take_leaf(context, side, index, value)


@inlined
def _child(context: StepContext, parent: int, previous: int, key: Object) -> int:
    """Return the tensor under a dict's key.

    Most dicts keep their keys in the same order, so the last step's next sibling is tried first.
    """
    guess = context.tensors[previous].next_item if previous else context.tensors[parent].first_item
    if context.tensors[guess].key is key and context.tensors[guess].parent == parent:
        return guess
    return _look_up(context, parent, previous, key)


@routine
def _look_up(context: StepContext, parent: int, previous: int, key: Object) -> int:
    """Return the tensor under a dict's key from the trie, adding it if it is new.

    Keys are compared as strings, so 1 and "1" are the same path, while 1 and 1.0 are different.
    """
    if type_of(key) is not str:
        key = hold(context.reader.keep_alive, PyObject_Str(key))
    children = context.tensors[parent].children
    known = PyDict_GetItem(children, key) if children else children
    index = PyLong_AsLongLong(known) if known else context.tree.child(parent, key)
    return _follows(context, parent, previous, index)


@routine
def _follows(context: StepContext, parent: int, previous: int, index: int) -> int:
    """Remember that `index` came after `previous`, as the guess for the next step, and return `index`."""
    if previous:
        context.tensors[previous].next_item = index
    else:
        context.tensors[parent].first_item = index
    return index


@inlined
def _item(context: StepContext, parent: int, previous: int, position: int) -> int:
    guess = context.tensors[previous].next_item if previous else context.tensors[parent].first_item
    if context.tensors[guess].position == position + 1 and context.tensors[guess].parent == parent:
        return guess
    return _follows(context, parent, previous, context.tree.item(parent, position))


@routine
def _copy_of(context: StepContext, side: int, branch: Object, role: int) -> Object:
    """Return a tuple or dict of a branch's items, which keeps them alive and no other thread can change."""
    keep_alive = context.reader.keep_alive
    if role == OTHER_BRANCH:
        return cast(Object, context.tree.as_dict(keep_alive, branch, side))
    if PyObject_Size(branch) > MOST_ITEMS:
        context.tree.check_size()
    return hold(keep_alive, PyDict_Copy(branch) if role == DICT else PySequence_Tuple(branch))


@routine
def _walk(context: StepContext, side: int, tree: Object, role: int) -> None:
    """Visit a tree's leaves in order. Recursion would overflow a thread that has a small stack."""
    branch = _copy_of(context, side, tree, role)
    out = Out()
    parent = ROOT
    index = position = depth = out.number[0] = 0
    length = PyObject_Size(branch)
    while position < length or depth:
        if position == length:
            depth -= 1
            level = _level_at(context, depth)
            index = parent
            parent = level.parent
            branch = level.branch
            role = level.role
            position = level.position
            length = level.length
            out.number[0] = level.dict_position
            continue
        if role == SEQUENCE:
            value = items_of(branch)[position]
            index = _item(context, parent, index, position)
        else:
            PyDict_Next(branch, out.number, out.key, out.value)
            value = out.value[0]
            index = _child(context, parent, index, out.key[0])
        inner = _role_of(context, value)
        position = position + 1
        if inner <= NO_ROOT:
            _take(context, side, index, value, inner)
            continue
        if depth == DEEPEST:
            context.tree.refuse_cycle(side)
        level = _level_at(context, depth)
        depth = depth + 1
        level.parent = parent
        level.branch = branch
        level.role = role
        level.position = position
        level.length = length
        level.dict_position = out.number[0]
        parent = index
        branch = _copy_of(context, side, value, inner)
        role = inner
        index = position = out.number[0] = 0
        length = PyObject_Size(branch)


@routine
def _walk_root(context: StepContext, side: int, tree: Object) -> bool:
    """Walk one tree, and return whether it is a single leaf, whose path is "0"."""
    role = _role_of(context, tree)
    PyList_Append(context.reader.keep_alive, tree)
    context.walked = tree
    context.walked_side = side
    if role == NO_ROOT:
        context.tree.refuse_root(side, tree)
    elif role < NO_ROOT:
        _take(
            context, side, ROOT if side == GRADS and tree is None else _item(context, ROOT, 0, 0), tree, role
        )
    else:
        _walk(context, side, tree, role)
    return role < NO_ROOT


@routine
def _pair_the_rest(context: StepContext) -> None:
    """Give None to each leaf that is absent from the gradients, if a None stands for its whole branch."""
    for leaf in range(context.leaf_count):
        tensor = context.tensors[context.leaves[leaf]]
        if tensor.grad_serial == context.serial:
            continue
        above = tensor.parent
        while above != ROOT and context.tensors[above].grad_serial != context.serial:
            above = context.tensors[above].parent
        branch = context.tensors[above]
        is_missing = branch.grad_serial != context.serial or branch.grad is not None
        if is_missing and tensor.param is not None and not context.is_accumulated:
            context.tree.refuse_missing_gradient(context.leaves[leaf])
        tensor.grad = None


@routine
def fill(
    context: StepContext, keep_alive: Object, params: Object, grads: Object, zero_grads: int, with_tasks: int
) -> None:
    """Walk both trees, pair their leaves and read the parameters. Make the tasks too, if `with_tasks`."""
    begin(context, keep_alive)
    context.zero_grads = zero_grads
    context.grad_count = context.paired_count = context.idle_count = 0
    params_are_lone = _walk_root(context, PARAMS, params)
    if context.is_accumulated:
        _walk_root(context, GRADS, grads)
    elif (
        not context.has_own_gradients
        and _walk_root(context, GRADS, grads) != params_are_lone
        and grads is not None
    ):
        context.tree.refuse_lone_array(PARAMS if params_are_lone else GRADS)
    if context.paired_count + context.idle_count < context.leaf_count:
        _pair_the_rest(context)
    if context.paired_count != context.grad_count:
        context.tree.refuse_stray_gradient()
    read_params(context)
    if with_tasks:
        make_tasks(context)
