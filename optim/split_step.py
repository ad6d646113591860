"""One step that is taken in several calls, each for some of the tensors, as under `in_parts`."""

import threading
from collections.abc import Sequence
from typing import Any

from ..kernels.interface import Dispatcher, KeepAlive, StepResult, checks
from .accumulation import Accumulator
from .foreign_shards import needs_whole_model
from .holds import RELINKING, REPLACING, SAVING, Block
from .planner import Planner, check_paths
from .settings import Options
from .stepped_memory import SteppedMemory, weight_of
from .stepper import Holder

_NEEDS_ALL = "needs all the gradients before it steps any, so in_parts and step_in_backward cannot use it"
_CONSEQUENCES = {
    "in_parts": "another cannot begin",
    **dict.fromkeys(SAVING, "the state cannot be saved"),
    **dict.fromkeys(REPLACING, "the state cannot be replaced"),
    "steps": "the count cannot be set",
    RELINKING: "the parameters cannot change",
}


def check_options(settings: Options) -> None:
    """Refuse the options that a step in parts cannot get right."""
    for part in settings.parts():
        if cause := needs_whole_model(part.algorithm, settings.values):
            cure = "; clip_tensor_norm clips each tensor by its own norm" if cause == "clip_norm" else ""
            raise ValueError(f"{cause} {_NEEDS_ALL}{cure}")
    if settings.accumulates:
        raise ValueError(
            "accumulate keeps a sum of every gradient, so in_parts and step_in_backward cannot use it"
        )


class SplitStep(Block):
    """Each call is an ordinary step, whose count is taken back. The block counts one step when it ends."""

    action = "in_parts"
    refusals = {  # noqa: RUF012
        action: f"a step in parts is still open, so {consequence}; leave in_parts or call step() first"
        for action, consequence in _CONSEQUENCES.items()
    }

    def __init__(self, accumulator: Accumulator) -> None:
        super().__init__(accumulator.stepper)
        self._accumulator = accumulator
        self._thread = threading.get_ident()
        self.paths: set[str] = set()  # those that have been stepped
        self._listed: set[str] = set()  # those that have been passed, with or without a gradient
        self._fresh: list[str] = []  # those whose state is new
        self._memory = SteppedMemory()
        self._has_stepped = False
        self._written: tuple[Planner, int] | None = None  # the planner that has the options, as of this edit

    def check(self, action: str) -> None:
        super().check(action)
        # A thread that Python did not start is a framework's, as when autograd calls a hook on a GPU.
        is_foreign = threading.get_ident() != self._thread
        if action == "step" and is_foreign and not threading.current_thread().name.startswith("Dummy-"):
            raise ValueError(
                "another thread has a step in parts open, of which this step would become a part; "
                "wait for it, or take all the parts on one thread"
            )

    def step(self, params: Any, grads: Any, zero_grads: bool, stream: Any) -> StepResult:
        stepper = self.stepper
        zero_grads = checks.flag("zero_grads", zero_grads)
        planner = stepper.take_planner()
        if self._written != (now := (planner, stepper.settings.edits.count)):
            check_options(stepper.settings)
            planner.write_options()
            self._written = now
        keep_alive = KeepAlive()
        planner.fill(keep_alive, params, grads, zero_grads, stream, has_all_paths=False)
        self._claim_weights(planner.dispatcher)
        self._listed.update(planner.dispatcher.leaf_paths())
        self._fresh += planner.fresh_paths()
        try:
            return stepper.run(planner, keep_alive)
        finally:
            self._take_back_count()

    def _begin(self) -> None:
        check_options(self.stepper.settings)
        if self._accumulator.calls:
            raise ValueError("accumulate has summed gradients that a step in parts would not apply")
        self._steps_before = self.stepper.steps()

    def _end(self, later: Sequence[Holder]) -> None:
        stepper = self.stepper
        self._written = None
        self._take_back_count()
        stepper.state.counts.write(steps=self._steps_before + self._has_stepped)
        check_paths(stepper.settings, stepper.state, stepper.usage, self._listed, self._fresh)

    def _take_back_count(self) -> None:
        counts = self.stepper.state.counts
        if counts.read("steps") != self._steps_before:
            self._has_stepped = True
            counts.write(steps=self._steps_before)

    def _claim_weights(self, dispatcher: Dispatcher) -> None:
        """Refuse a weight that this step has updated already, and note the others."""
        weights = []
        stepped = dispatcher.stepped_weights()
        for path, array, address in stepped:
            if path in self.paths:
                raise ValueError(f"{path!r} has been stepped already in this step; give each path only once")
            if address:
                weights.append(weight_of(path, array))
                self._memory.check(weights[-1])
        for weight in weights:
            self._memory.add(weight)
        self.paths.update(path for path, *_ in stepped)
