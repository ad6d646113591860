"""What a device must do."""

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
    """`Backend.step` for a routine to call, as `code(state, work)`."""

    code: int
    state: int


class Backend(Protocol):
    """One device's part of one plan."""

    compiled_step: CompiledStep | None

    def __init__(self, device: int, algorithm: Algorithm | None) -> None: ...

    def allocate(self, layout: Layout, content: float | NDArray[Any], number: int) -> Any:
        """A new array, which is the `number`-th of one tensor's state."""

    @staticmethod
    def on_host(buffer: Buffer) -> NDArray[Any]:
        """A view if the host can read it, and else a copy, once the device has finished its work."""

    def compile_pass(self, kind: int, subject: Variant | str, geometry: Geometry | None) -> Launch:
        """Compile a pass: the update or the survey of a variant, or another over gradients of a dtype."""

    def compile_means(self, variant: Variant, axis_means: Sequence[AxisMean]) -> Launch:
        """Compile the means that come before a survey."""

    def choose_stream(self, keep_alive: KeepAlive, given: Any) -> None:
        """Choose where the next calls are queued, if this device has streams."""

    def step(self, work: Work, counts: Counts) -> Readback | None:
        """Every pass, and the counts, of a step that is all on this device, with no Python in between. A
        receipt if the host must wait to learn the verdict."""

    def measure(self, work: Work) -> Squares:
        """Of the gradients on this device, whose norms it also fills in. Waits for it."""

    def run(self, kind: int, work: Work, counts: Counts) -> None:
        """The update or the clearing of the jobs on this device, for a step that is decided and counted
        elsewhere. An update takes its own sums, unless a SURVEY has brought them to the host. The CPU also
        takes ONLY_COUNT."""
