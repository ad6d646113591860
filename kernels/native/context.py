"""The records that a dispatcher's routines work on, and the Python methods that they may call."""

from typing import Annotated, NoReturn, Protocol

from ..arrays.located import Reading
from ..common.records import Int32, Object, Pointer, Record, UInt8, record
from ..common.work import MAX_SLOTS, DispatchEntry, Work
from .reader import Reader


class DispatcherCalls(Protocol):
    """What routines ask of the dispatcher. Tensors go by their index in the table of tensors."""

    def init_state(self, keep_alive: Object, index: int) -> None: ...
    def has_state(self, index: int) -> bool: ...
    def check_tie(self, owner: int, index: int) -> None: ...
    def sum_rows(self, keep_alive: Object, index: int) -> None: ...
    def entry_for(self, keep_alive: Object, index: int, key: int, any_size: int) -> int: ...
    def refuse_address(self, keep_alive: Object, index: int, operand: int) -> NoReturn: ...
    def check_overlap(self, keep_alive: Object) -> None: ...


class TreeCalls(Protocol):
    """What the walk over two trees asks of the index of paths."""

    def classify(self, value: Object) -> int: ...
    def as_dict(self, keep_alive: Object, branch: Object, side: int) -> int: ...
    def child(self, parent: int, key: Object) -> int: ...
    def item(self, parent: int, position: int) -> int: ...
    def refuse_root(self, side: int, tree: Object) -> NoReturn: ...
    def refuse_leaf(self, index: int, leaf: Object) -> NoReturn: ...
    def refuse_cycle(self, side: int) -> NoReturn: ...
    def refuse_repeated_path(self, side: int, index: int) -> NoReturn: ...
    def refuse_lone_array(self, side: int) -> NoReturn: ...
    def refuse_missing_gradient(self, index: int) -> NoReturn: ...
    def refuse_stray_gradient(self) -> NoReturn: ...


class WarningCalls(Protocol):
    """The signs of a likely mistake that routines report."""

    def param_moved(self, index: int) -> None: ...
    def gradient_differs(self, index: int) -> None: ...
    def is_frozen(self, index: int) -> None: ...


@record
class Tensor(Record):
    """A path of a tree, or a position in a list. What every step uses is packed at the start."""

    # This step's arrays. A serial number says whether a field is of this step, or left over.
    param_serial: int
    grad_serial: int
    param: Object
    grad: Object
    next_item: Int32  # the sibling that followed it last, or 0
    parent: Int32
    key: Object  # that a dict has had for it
    position: Int32  # that a sequence has had for it, plus 1
    owner: Int32  # the tensor that it is tied to, or itself
    reading: Reading  # of the parameter
    task_serial: int
    task: Int32
    entry: Int32  # the last that it had, plus 1
    row_indices: int  # of a gradient for some rows

    # Python sets these when it adopts the tensor.
    ready: UInt8
    state_count: UInt8
    is_followed: UInt8  # whether the plan wants to hear when the parameter moves
    may_freeze: UInt8
    part: Int32  # which of the step's algorithms updates it
    spec: Int32
    group: Int32
    count_offset: Int32
    noise_key: int
    own_gradient: Object  # what was passed when it was found to be the parameter's .grad
    state: Annotated[Pointer[Object], MAX_SLOTS + 2]

    settled_for: int  # if its state cannot change, a digest of the other operands that `form` is for; or 0
    settled_addresses: Annotated[Pointer[int], MAX_SLOTS + 2]  # of that state

    first_item: Int32  # the child that came first last time, or 0
    children: Object  # a dict from keys to tensors, or null
    learner_type: Object
    init_serial: int
    first_of_tie: Int32
    agreed_owner: Int32  # the last whose options were compared with its own, plus 1
    # With row indices: the summed gradient, and the bytes that zero_grads will clear.
    row_sums: Object
    cleared_low: int
    cleared_high: int


@record
class StepContext(Record):
    """All that changes from step to step. Routines fill it, and call Python for what is new to them."""

    parts: Pointer[Work]  # one for each algorithm: only a Partition has several
    part_count: int
    entries: Pointer[DispatchEntry]
    dispatcher: DispatcherCalls
    tree: TreeCalls
    warnings: WarningCalls
    rows_type: Object  # the class `Rows`, or null if gradients cannot be given so
    zero_grads: int
    reader: Reader
    serial: int
    tensors: Pointer[Tensor]
    leaves: Pointer[int]  # this step's tensors, in order, with or without a gradient
    leaf_count: int
    grad_count: int  # that are not None
    paired_count: int  # leaves that have one of those
    idle_count: int  # leaves that have a None of their own
    listed: int  # whether a kernel function was given lists
    containers: Object  # a dict: how each type that has been met is walked
    last_type: Object  # that this step has looked up there, or null
    last_role: int

    shares_state: int  # whether tied tensors use their owner's state, or bring their own
    borrows_state: int  # whether someone else keeps it alive, and out of autograd's sight
    skips_none: int  # whether a gradient of None leaves its tensor out, or is an error
    reads_only: int
    keeps_params: int  # whether the step leaves them as they are
    has_own_gradients: int  # whether this step's leaves bring them, in attributes
    has_sums: int  # whether this step's gradients are a flat dict, of some of the paths

    # False while the leaves are those of the last step, at the same addresses, and no two had one address.
    may_tie: int
    distinct_count: int
    tie_memory: Object  # a bytearray
    moved: int
    span_memory: Object  # a bytearray
    spans: int  # those that the last step wrote, in order
    span_count: int
