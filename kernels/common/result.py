"""The result that a step returns."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

from .counts import Readback
from .work import StepCounters

NORM = struct.Struct("qd")  # a `Norm` record


class StepResult:
    """What a step returns. On a GPU, reading any field waits for that step to finish."""

    __module__ = "fusestep.kernels.pickled_names"
    __slots__ = ("_applied", "_grad_norm", "_grad_norms")

    def __init__(
        self, applied: bool = True, grad_norm: float | None = None, grad_norms: dict[str, float] | None = None
    ):
        self._applied = applied
        self._grad_norm = grad_norm
        self._grad_norms = grad_norms

    @property
    def applied(self) -> bool:
        """False if the step was skipped because a gradient was NaN or infinite, or only accumulated."""
        return self._applied

    @property
    def grad_norm(self) -> float | None:
        """The global L2 norm after unscaling and before clipping, or None if it was not measured."""
        return self._grad_norm

    @property
    def grad_norms(self) -> dict[str, float] | None:
        """The norm of each gradient by path, after unscaling and before clipping, or None if not measured."""
        return self._grad_norms

    def __repr__(self) -> str:
        return f"StepResult(applied={self.applied}, grad_norm={self.grad_norm})"

    def __reduce__(self) -> tuple[Any, ...]:
        return StepResult, (self.applied, self.grad_norm, self.grad_norms)


class Measured(StepResult):
    """A result that is decoded on demand, from bytes that hold the step counters and the tasks' norms."""

    __slots__ = ("_paths", "_report", "_task_count")

    def __init__(self, report: bytes | Readback, task_count: int, paths: Sequence[str]) -> None:
        self._report = report
        self._task_count = task_count
        self._paths = paths
        self._grad_norms = None

    def _read(self) -> bytes:
        return self._report if isinstance(self._report, bytes) else self._report.read()

    @property
    def applied(self) -> bool:
        return bool(StepCounters.from_buffer_copy(self._read()).applied)

    @property
    def grad_norm(self) -> float:
        return StepCounters.from_buffer_copy(self._read()).norm

    @property
    def grad_norms(self) -> dict[str, float]:
        if self._grad_norms is None:
            report = self._read()
            unscale = StepCounters.from_buffer_copy(report).unscale
            norms = report[len(report) - self._task_count * NORM.size :]
            self._grad_norms = {
                self._paths[tensor]: norm * unscale for tensor, norm in NORM.iter_unpack(norms)
            }
        return self._grad_norms


class _Norms(dict[str, float]):
    """Norms by path, which can also be looked up by name."""

    def __init__(self, norms: Mapping[str, float], names: Mapping[str, str]) -> None:
        super().__init__(norms)
        self._by_name = {names[path]: norm for path, norm in norms.items() if path in names}

    def __missing__(self, name: str) -> float:
        return self._by_name[name]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self._by_name

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (dict.get ignores __missing__)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class NamedResult(StepResult):
    """A step's result, whose `grad_norms` also takes names. It waits for a GPU only when it is read."""

    __slots__ = ("_names", "_result")

    def __init__(self, result: StepResult, names: Mapping[str, str]) -> None:
        self._result = result
        self._names = names
        self._grad_norms = None

    @property
    def applied(self) -> bool:
        return self._result.applied

    @property
    def grad_norm(self) -> float | None:
        return self._result.grad_norm

    @property
    def grad_norms(self) -> dict[str, float] | None:
        if self._grad_norms is None and (norms := self._result.grad_norms) is not None:
            self._grad_norms = _Norms(norms, self._names)
        return self._grad_norms
