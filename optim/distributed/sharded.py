"""Data-parallel steps over MPI, with each rank keeping the state of its share of the elements."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ... import kernels
from ...kernels.api import options
from ...kernels.backends.arrays import on_host
from ...kernels.backends.cpu.pool import usable_cores
from ...kernels.codegen.coefficients import LR
from ...kernels.codegen.verdict import StepResult, Sums, add_sums
from ...kernels.interop.buffers import CPU, Buffer, describe
from ...kernels.plan import checks
from ...kernels.plan.geometry import size_of
from ...kernels.plan.overlap import Separation
from ...kernels.plan.rows import Rows
from .. import tree
from ..checkpoint import file as checkpoint
from ..checkpoint import state_dicts as snapshot
from ..optimizer import Optimizer
from ..planner import owners_of_ties
from ..settings import Rate
from ..state import State
from .agreement import gathered, require_close, together
from .shares import Array, Exchange, Partition, buckets_by_dtype, flat_copy

_ABSENT, _NARROW, _FLOAT64 = range(3)  # A gradient on one rank. The highest over the ranks counts.


class _Local(NamedTuple):
    """This rank's view of one parameter."""

    param: Buffer
    grad: Buffer | None

    @property
    def kind(self) -> int:
        if self.grad is None:
            return _ABSENT
        return _FLOAT64 if "float64" in (self.param.layout.dtype, self.grad.layout.dtype) else _NARROW


def _on_cpu(leaf: Any, label: str) -> Buffer:
    if isinstance(leaf, Rows):
        raise TypeError(f"{label} is Rows, which Sharded does not take; pass a dense gradient")
    if hasattr(leaf, "__cuda_array_interface__") or (buffer := describe(leaf, label)).layout.device != CPU:
        raise TypeError(f"{label} is a CUDA array, and Sharded works on the CPU only")
    return buffer


class Sharded:
    """`opt` across the ranks of an mpi4py communicator. Every rank makes every call, this one too.

    State that `opt` already has, as from `optim.load`, is split among the ranks.
    """

    # An option that was assigned here would have no effect.
    __slots__ = (
        "__weakref__",
        "_comm",
        "_exchange",
        "_first_elements",
        "_maximum",
        "_opt",
        "_partition",
        "_shapes",
    )

    def __init__(self, opt: Optimizer, comm: Any) -> None:
        try:
            from mpi4py import MPI
        except ImportError:
            raise ImportError("Sharded needs fusestep's `mpi` extra, which installs mpi4py") from None
        if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
            raise TypeError(f"comm must be an mpi4py communicator such as MPI.COMM_WORLD, not {comm!r}")
        with together(comm) as facts:
            if not isinstance(opt, Optimizer) or opt._first_elements is not None:
                raise TypeError(f"opt must be an optimizer that is not sharded yet, not {opt!r}")
            facts += [opt._name, *(f"{name}={value}" for name, value in opt.get_config()["options"].items())]
            whole = opt._snapshot(copy=False)
        self._opt, self._comm, self._maximum = opt, comm, MPI.MAX
        self._partition = Partition(comm.Get_size())
        self._shapes: dict[str, tuple[int, ...]] = {}  # of the whole tensors that the state is a share of
        self._exchange: tuple[Any, Exchange] | None = None
        self._first_elements: dict[str, int] = {}
        self.load_state_dict(whole)
        opt._first_elements = self._first_elements
        _share_cores(comm.Split_type(MPI.COMM_TYPE_SHARED))

    def step(self, params: Any, grads: Any, zero_grads: bool = False) -> StepResult:
        """Step on the mean of the ranks' gradients. All ranks end with the same bits in what was updated."""
        opt, comm = self._opt, self._comm
        with opt._lock:
            with together(comm) as facts:
                zero_grads = options.flag("zero_grads", zero_grads)
                paths, local = self._inspect(params, grads, zero_grads)
                facts += [
                    f"{path}: {own.param.layout.dtype}{own.param.layout.shape}" for path, own in local.items()
                ]
                lr = opt._settings.values["lr"]
                facts += [*sorted(paths), f"steps={opt.steps}", f"lr={'a schedule' if callable(lr) else lr}"]
            kinds = np.array([own.kind for own in local.values()], np.int8)
            comm.Allreduce(kinds.copy(), kinds, self._maximum)
            kind_of = {
                path: kind for path, kind in zip(local, kinds.tolist(), strict=True) if kind != _ABSENT
            }
            active = {path: local[path] for path in kind_of}
            held: list[Any] = []
            with self._undoing_new_state():
                with together(comm) as facts:
                    exchange = self._exchange_for(active, kind_of)
                    self._check_active(active, zero_grads)
                    wholes = {path: on_host(own.param) for path, own in active.items()}
                    shares = {path: _share(whole, *exchange.spans[path]) for path, whole in wholes.items()}
                    idle = dict.fromkeys(sorted(paths))  # For the warnings about groups and loaded state.
                    prepared = opt._prepare(idle | shares, idle | exchange.grads, False, held, None)
                    rates = prepared.plan.options[:, LR].tolist() if prepared.written_lr is None else []
                    facts.append(f"{len(rates)} scheduled rates")
                require_close(comm, rates, "the schedules' rates")

            own_grads = {path: on_host(own.grad) for path, own in active.items() if own.grad}
            for listed, buckets, memory in exchange.averages:
                buckets.average([own_grads.get(path) for path in listed], memory)
            result = opt._apply(prepared, held, None, self._add_over_ranks)
            for listed, buckets in exchange.gathers if result.applied else ():
                buckets.gather([shares[path] for path in listed], [wholes[path] for path in listed])
            for grad in own_grads.values() if zero_grads else ():
                grad[...] = 0
            return result

    def bind(self, params: Any, grads: Any, zero_grads: bool = False) -> Callable[[], StepResult]:
        """A function that steps these buffers. Ranks must agree at every step, so each step checks them."""
        with together(self._comm):
            _, local = self._inspect(params, grads, options.flag("zero_grads", zero_grads))
            self._check_active({path: own for path, own in local.items() if own.grad}, zero_grads)
        return partial(
            self.step,
            tree.flatten(params, "params").rebuilt(),
            tree.flatten(grads, "grads").rebuilt(),
            zero_grads,
        )

    def save(self, file: checkpoint.File) -> None:
        """Rank 0 writes an ordinary checkpoint, which resumes on any number of ranks, or without MPI."""
        writes = self._comm.Get_rank() == 0
        whole = self._gather_state(keep=writes)
        with together(self._comm):
            if writes:
                checkpoint.write(file, self.get_config(), whole)

    def state_dict(self) -> dict[str, Any]:
        """The whole state, on every rank."""
        return self._gather_state(keep=True)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Every rank passes the whole state, and keeps a copy of its share."""
        opt, rank = self._opt, self._comm.Get_rank()
        with opt._lock:
            with together(self._comm) as facts:
                state, progress = snapshot.read(
                    state_dict, opt._algorithm, opt._settings, State({}, {}), copy=False
                )
                shapes = {
                    path: array.shape for path, slots in state.entries.items() for array in slots.values()
                }
                for path, shape in shapes.items():
                    self._check_shape(path, shape)
                facts += [
                    str(progress),
                    *sorted(f"{path}: {shape}" for path, shape in shapes.items()),
                    *_inventory(state.entries, state.counts),
                ]
            for path in sorted(shapes):
                start, stop = self._partition.bounds(path, math.prod(shapes[path]))[rank : rank + 2]
                state.entries[path] = {
                    slot: flat_copy(array, start, stop) for slot, array in state.entries[path].items()
                }
            self._shapes = shapes
            opt._start_from(state, progress)

    def get_config(self) -> dict[str, Any]:
        return self._opt.get_config()

    def reset(self) -> None:
        self._opt.reset()

    @property
    def state(self) -> dict[str, dict[str, Any]]:
        """This rank's shares, as flat arrays."""
        return self._opt.state

    @property
    def steps(self) -> int:
        return self._opt.steps

    @property
    def loss_scale(self) -> float:
        return self._opt.loss_scale

    @property
    def lr(self) -> float:
        return self._opt.lr

    @lr.setter
    def lr(self, value: Rate) -> None:
        self._opt.lr = value

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Sharded optimizer cannot be copied or pickled; use save or state_dict")

    @contextlib.contextmanager
    def _undoing_new_state(self) -> Iterator[None]:
        """A rank may have made state by the time that it learns of another's refusal."""
        entries = self._opt.state
        known = len(entries)
        try:
            yield
        except Exception:
            for path in list(entries)[known:]:
                del entries[path]
            raise

    def _inspect(self, params: Any, grads: Any, zero_grads: bool) -> tuple[list[str], dict[str, _Local]]:
        """All paths, and this rank's distinct arrays in an order that every rank shares."""
        param_tree, grad_tree = tree.flatten(params, "params"), tree.flatten(grads, "grads")
        found: dict[str, _Local] = {}
        for path, leaf, position in zip(
            param_tree.paths, param_tree.leaves, tree.pair(param_tree, grad_tree), strict=True
        ):
            try:
                param = _on_cpu(leaf, f"parameter {path!r}")
                checks.check_float(param.layout, f"parameter {path!r}")
            except (TypeError, ValueError):
                if position is None:  # What is not updated need not be an array.
                    continue
                raise
            grad = None if position is None else _on_cpu(grad_tree.leaves[position], f"gradient {path!r}")
            if grad:
                checks.check_gradient(grad.layout, f"gradient {path!r}", param.layout, zero_grads)
            found[path] = _Local(param, grad)
        tied = owners_of_ties(
            {path: own.param for path, own in found.items()}, self._opt._settings, self._opt._state
        )
        for path, owner in tied.items():
            grad, (param, first) = found.pop(path).grad, found[owner]
            if grad and first and (grad.address, grad.layout) != (first.address, first.layout):
                raise ValueError(
                    f"{owner!r} and {path!r} are one tied weight, but have different gradient arrays"
                )
            found[owner] = _Local(param, first or grad)
        return param_tree.paths, dict(sorted(found.items()))

    def _check_active(self, active: dict[str, _Local], zero_grads: bool) -> None:
        buffers = [buffer for own in active.values() for buffer in own]
        labels = [f"{role} {path!r}" for path in active for role in ("parameter", "gradient")]
        for path, own in active.items():
            checks.check_param(own.param.layout, f"parameter {path!r}")
            self._check_shape(path, own.param.layout.shape)
        written = {
            leaf: zero_grads or leaf % 2 == 0
            for leaf, b in enumerate(buffers)
            if b and 0 not in b.layout.shape
        }
        Separation(buffers, np.empty(0, np.int64), written, [], labels.__getitem__)
        self._shapes.update({path: own.param.layout.shape for path, own in active.items()})

    def _check_shape(self, path: str, shape: tuple[int, ...]) -> None:
        if self._opt.state.get(path) and self._shapes.get(path, shape) != shape:
            raise ValueError(f"the state of {path!r} is for the shape {self._shapes[path]}, not {shape}")

    def _exchange_for(self, active: dict[str, _Local], kind_of: dict[str, int]) -> Exchange:
        layouts = {path: own.param.layout for path, own in active.items()}
        key = [(path, layout.dtype, layout.shape, kind_of[path]) for path, layout in layouts.items()]
        if self._exchange is None or self._exchange[0] != key:
            bounds = {path: self._partition.bounds(path, size_of(layout)) for path, layout in layouts.items()}
            params = {path: layout.dtype for path, layout in layouts.items()}
            grads = {path: "float64" if kind == _FLOAT64 else "float32" for path, kind in kind_of.items()}
            self._exchange = key, Exchange(self._comm, bounds, params, grads)
            self._first_elements.update({path: start for path, (start, _) in self._exchange[1].spans.items()})
        return self._exchange[1]

    def _add_over_ranks(self, sums: Sums) -> Sums:
        return add_sums(gathered(self._comm, sums, np.float64))

    def _gather_state(self, keep: bool) -> dict[str, Any]:
        with together(self._comm) as facts:
            taken = self._opt._snapshot(copy=False)
            facts += _inventory(taken["state"], taken["counts"])
            shares = {
                (path, slot): array
                for path, slots in sorted(taken["state"].items())
                for slot, array in sorted(slots.items())
            }
            for path in sorted({path for path, _ in shares}.difference(self._shapes)):
                raise ValueError(f"the state of {path!r} is a share of no parameter that has been stepped")
            bounds = {key: self._partition.bounds(key[0], math.prod(self._shapes[key[0]])) for key in shares}
            rank = self._comm.Get_rank()
            for (path, slot), own in bounds.items():
                if shares[path, slot].shape != (own[rank + 1] - own[rank],):
                    raise ValueError(
                        f"the state {slot!r} of {path!r} does not have the shape of this rank's share"
                    )
            wholes = {
                key: np.empty(self._shapes[key[0]], share.dtype) for key, share in shares.items() if keep
            }
        for keys, buckets in buckets_by_dtype(
            self._comm, bounds, {key: share.dtype.name for key, share in shares.items()}
        ):
            buckets.gather([shares[key] for key in keys], [wholes[key] for key in keys] if keep else None)
        for (path, slot), whole in wholes.items():
            taken["state"][path][slot] = whole
        return taken


def _inventory(entries: Mapping[str, Mapping[str, Array]], counts: Mapping[str, int]) -> list[str]:
    return sorted(
        f"{path}/{slot} after {counts[path]} steps: {array.dtype}"
        for path, slots in entries.items()
        for slot, array in slots.items()
    )


def _share(whole: Array, start: int, stop: int) -> Array:
    return whole.reshape(-1)[start:stop] if whole.flags.c_contiguous else flat_copy(whole, start, stop)


def _share_cores(machine: Any) -> None:
    """Ranks that may run on the same cores divide them up."""
    cores = usable_cores()
    rivals = sum(1 for theirs in machine.allgather(cores) if theirs & cores)
    machine.Free()
    kernels.set_num_threads(max(1, min(kernels.get_num_threads(), len(cores) // rivals)))
