"""The interface that every back end implements."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from ..codegen.decision import Squares
from ..codegen.variant import Variant
from ..common.counts import Counts, Readback
from ..common.work import AxisMean, Geometry, Launch, Work
from ..definition import Algorithm
from ..formats.layout import Buffer, Layout
from ..native.keep_alive import KeepAlive


class CompiledStep(NamedTuple):
    """A compiled `Backend.step`, which a routine calls as `code(state, work)`."""

    code: int
    state: int


class Backend(Protocol):
    """Compiles and runs the passes of one dispatcher's algorithm on one device."""

    compiled_step: CompiledStep | None

    def __init__(self, device: int, algorithm: Algorithm | None) -> None: ...

    @property
    def stream(self) -> int:
        """Return the handle of the chosen stream, or 0 if this device has none."""

    def allocate(self, layout: Layout, content: float | NDArray[Any], number: int) -> Any:
        """Return a new state array filled with `content`. `number` is its index in its tensor's state."""

    @staticmethod
    def on_host(buffer: Buffer) -> NDArray[Any]:
        """Return a view if the host can read the buffer, or else a copy once the device has finished."""

    @staticmethod
    def all_on_host(buffers: Sequence[Buffer]) -> list[NDArray[Any]]:
        """Do as `on_host` does for each buffer, but wait for the device no more than for one."""

    def from_host(self, values: NDArray[Any]) -> Buffer:
        """Return a small host array where this device can read it during one step. This never waits."""

    def compile_pass(self, kind: int, subject: Variant | str, geometry: Geometry | None) -> Launch:
        """Compile UPDATE or REDUCE for a variant, or MEASURE or CLEAR for a gradient dtype."""

    def compile_means(self, variant: Variant, axis_means: Sequence[AxisMean]) -> Launch:
        """Compile the means along an axis that a factored moment needs before the reduction pass."""

    def choose_stream(self, keep_alive: KeepAlive, given: Any) -> None:
        """Choose where the next calls are queued, if this device has streams."""

    def step(self, work: Work, counts: Counts) -> Readback | None:
        """Run every pass of a step that is all on this device, and count it, with no Python in between.

        Return a readback if the host must wait to learn whether the step was skipped.
        """

    def measure(self, work: Work) -> Squares:
        """Return the sums of squares of this device's gradients and fill in their norms. This waits."""

    def run(self, kind: int, work: Work, counts: Counts) -> None:
        """Run one pass over this device's tasks, for a step that the host decides and counts.

        `kind` is UPDATE, REDUCE or CLEAR, or on the CPU also ONLY_COUNT. An update takes its own sums, unless
        a REDUCE has already brought them to the host.
        """
