"""The records that a dispatcher's routines work on, and the Python methods that they may call."""

from typing import Annotated, NoReturn, Protocol

from ..arrays.located import Reading
from ..common.records import Int32, Object, Pointer, Record, UInt8, record
from ..common.work import MAX_ARRAYS, MAX_SLOTS, LaunchPlan, Work
from .reader import Reader


class DispatcherCalls(Protocol):
    """The dispatcher's methods that routines call. `index` is a position in the table of tensors."""

    def init_state(self, keep_alive: Object, index: int) -> None: ...
    def has_state(self, index: int) -> bool: ...
    def check_tie(self, owner: int, index: int) -> None: ...
    def sum_rows(self, keep_alive: Object, index: int) -> None: ...
    def place_arrays(self, keep_alive: Object, index: int) -> None: ...
    def plan_for(self, keep_alive: Object, index: int, key: int, any_size: int) -> int: ...
    def refuse_address(self, keep_alive: Object, index: int, operand: int) -> NoReturn: ...
    def check_overlap(self, keep_alive: Object) -> None: ...


class TreeCalls(Protocol):
    """The methods of the path index that the walk over the two trees calls."""

    def classify(self, value: Object) -> int: ...
    def as_dict(self, keep_alive: Object, branch: Object, side: int) -> int: ...
    def child(self, parent: int, key: Object) -> int: ...
    def item(self, parent: int, position: int) -> int: ...
    def check_holder(self, index: int, leaf: Object) -> None: ...
    def refuse_root(self, side: int, tree: Object) -> NoReturn: ...
    def refuse_leaf(self, index: int, leaf: Object) -> NoReturn: ...
    def check_size(self) -> None: ...
    def refuse_cycle(self, side: int) -> NoReturn: ...
    def refuse_repeated_path(self, side: int, index: int) -> NoReturn: ...
    def refuse_lone_array(self, side: int) -> NoReturn: ...
    def refuse_missing_gradient(self, index: int) -> NoReturn: ...
    def refuse_stray_gradient(self) -> NoReturn: ...


class PairingCalls(Protocol):
    """The methods through which routines report signs that a weight has the wrong state or gradient."""

    def param_moved(self, keep_alive: Object, index: int) -> None: ...
    def meet_param(self, index: int) -> None: ...
    def is_frozen(self, index: int) -> bool: ...
    def gradient_differs(self, index: int) -> None: ...


# How a sparse gradient's rows are chosen. COMPACT holds only the listed rows, and the others are whole
# gradients: INDEXED has a list of rows, BLENDED a mask byte for each element, and GPU_MASK one for each row.
COMPACT, INDEXED, BLENDED, GPU_MASK = range(4)


@record
class Tensor(Record):
    """The record of one path of a tree, or one position in a list. Fields that every step uses come first."""

    # `param` and `grad` belong to this step only if their serial number equals `StepContext.serial`.
    param_serial: int
    grad_serial: int
    param: Object
    grad: Object
    holder_type: Object  # the type of the last leaf whose `.data` was found to be no copy
    next_item: Int32  # the sibling that followed it in the last walk, or 0
    parent: Int32
    key: Object  # the key under which it has appeared in a dict
    position: Int32  # the index at which it has appeared in a sequence, plus 1
    owner: Int32  # the tensor that it is tied to, or itself
    reading: Reading  # the parameter's address and layout
    task_serial: int
    task: Int32
    plan: Int32  # its last launch plan, if it `has_plan`
    row_indices: int  # the address of a sparse gradient's row indices, or of its mask, or 0

    # Python sets these when it initialises the tensor's state.
    ready: UInt8
    has_plan: UInt8
    state_count: UInt8
    is_followed: UInt8  # whether to call `param_moved` when the parameter leaves `followed_address`
    may_freeze: UInt8  # whether to check the parameter for requires_grad=False
    part: Int32  # which of the step's algorithms updates it
    spec: Int32
    group: Int32
    count_offset: Int32
    noise_key: int
    followed_address: int
    own_gradient: Object  # a gradient that was passed explicitly and found to be the parameter's .grad
    # If the state arrays can never move, this is a digest of the other operands that `plan` is for; else 0.
    settled_for: int
    state: Annotated[Pointer[Object], MAX_SLOTS + 2]

    settled_addresses: Annotated[Pointer[int], MAX_SLOTS + 2]  # the addresses of those state arrays

    first_item: Int32  # the child that came first in the last walk, or 0
    children: Object  # a dict from keys to tensors, or null
    param_type: Object  # the parameter's type when `may_freeze` and `own_gradient` were set
    init_serial: int  # the serial number of the step that last initialised its state
    first_of_tie: Int32  # the first leaf of this step that has the same array
    agreed_owner: Int32  # the last owner whose options were compared with its own, plus 1
    # A sparse gradient also has its coalesced rows, and the address range that zero_grads will clear.
    coalesced: Object
    row_mode: int  # COMPACT, INDEXED, BLENDED or GPU_MASK
    mask_stride: int  # with GPU_MASK, in bytes: 1 for a contiguous mask; otherwise 0
    chosen_size: int  # with a mask, the elements that the back end visits
    cleared_low: int
    cleared_high: int


@record
class PlacedArrays(Record):
    """The arrays among a tensor's options, as Python last gave them. The next tensor often has the same."""

    source: int  # a digest of the step, the part, the group and the kind of parameter that they are for
    key: int  # It stands for their layouts, and is 0 if there are none.
    count: int
    addresses: Annotated[Pointer[int], MAX_ARRAYS]


@record
class StepContext(Record):
    """Everything that changes from step to step. Routines fill it, and call Python for anything new."""

    parts: Pointer[Work]  # one for each algorithm: only a Partition has several
    part_count: int
    plans: Pointer[LaunchPlan]
    dispatcher: DispatcherCalls
    tree: TreeCalls
    pairing: PairingCalls
    rows_type: Object  # the class `Rows`, or null if sparse gradients are not accepted
    zero_grads: int
    reader: Reader
    arrays: PlacedArrays
    serial: int  # increases by 1 with each step
    tensors: Pointer[Tensor]
    leaves: Pointer[int]  # this step's tensors, in order, with or without a gradient
    leaf_count: int
    grad_count: int  # the gradients that are not None
    paired_count: int  # the leaves that have such a gradient
    idle_count: int  # the leaves that have an explicit None for a gradient
    listed: int  # whether a kernel function was given lists
    containers: Object  # a dict from each type seen so far to its role in the walk, such as `walk.LEAF`
    last_type: Object  # the type that this step last looked up in `containers`, or null
    last_role: int
    walked: Object  # the tree that is being walked
    walked_side: int

    shares_state: int  # whether tied tensors use their owner's state, or bring their own
    borrows_state: int  # whether someone else keeps the state alive, and autograd never sees it
    skips_none: int  # whether a gradient of None leaves its tensor out, or is an error
    reads_only: int  # whether the step only measures gradients
    keeps_params: int  # whether the step leaves the parameters unchanged
    has_own_gradients: int  # whether this step's gradients come from the leaves' `.grad` attributes
    is_accumulated: int  # whether this step's gradients are accumulated, in a flat dict of some paths

    # This stays false while the leaves and their addresses match the last step's, and no two share one.
    may_tie: int
    distinct_count: int  # the number of leaves in the last search for ties
    tie_memory: Object  # a bytearray for that search's hash table
    moved: int  # bits for the kinds of operand (read, written) that have moved since the last step
    walk_memory: Object  # a bytearray for the branches above the one that is being walked
    span_memory: Object  # a bytearray for the overlap check
    spans: int  # the address of the sorted `Span`s that the last step wrote
    span_count: int
