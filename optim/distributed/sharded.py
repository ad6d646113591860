"""Data-parallel steps over MPI, with each rank keeping the state of its share of the elements."""

import contextlib
import zlib
from collections.abc import Callable, Generator, Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ...kernels.interface import (
    KeepAlive,
    Ranks,
    StepResult,
    checks,
    eager,
    norms,
    signals_deferred,
    threads,
    trees,
)
from .. import averaging
from ..accumulation import Call
from ..checkpoint import file as checkpoint, state_dicts
from ..checkpoint.config import assigned_options
from ..holds import ShardedHold, is_owned
from ..optimizer import Optimizer, accumulator_of, refuse_misnomer, stepper_of
from ..planner import Storage
from ..scopes import GeneratorScope
from .agreement import Facts, holds_everywhere, require_close, together
from .buckets import Array
from .exchange import Exchange
from .shares import Shares


class _Ready(NamedTuple):
    exchange: Exchange
    keep_alive: KeepAlive
    call: Call
    scheduled_values: list[float]


class Sharded:
    """A data-parallel optimizer on MPI. It averages the gradients, and each rank keeps a share of the state.

    Every rank must make every call, including this constructor.

    Args:
        opt: The optimizer. State that it already has, as from `optim.load`, is split among the ranks.
        comm: An mpi4py communicator.

    Example:
        >>> from mpi4py import MPI
        >>> import numpy as np
        >>> from fusestep import optim
        >>> optim.Sharded(optim.AdamW(), MPI.COMM_WORLD).step(np.ones(8), np.ones(8)).applied
        True
    """

    def __init__(self, opt: Optimizer, comm: Any) -> None:
        try:
            from mpi4py import MPI
        except ImportError:
            raise ImportError("Sharded needs fusestep's `mpi` extra, which installs mpi4py") from None
        if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
            raise TypeError(f"comm must be an mpi4py communicator such as MPI.COMM_WORLD, not {comm!r}")
        with together(comm) as facts:
            if not isinstance(opt, Optimizer) or is_owned(stepper_of(opt)):
                raise TypeError(f"opt must be an optimizer that is not sharded yet, not {opt!r}")
            for part in stepper_of(opt).settings.parts():
                if part.algorithm.derives:
                    name = part.algorithm.name
                    raise TypeError(f"{name} needs whole matrices, which Sharded splits among the ranks")
            config = opt.get_config()
            facts += [config["class"], *(f"{name}={value}" for name, value in config["options"].items())]
            stepper_of(opt).check("state_dict")
            whole = state_dicts.take(accumulator_of(opt))
        self._opt = opt
        self._stepper = stepper_of(opt)
        self._comm = comm
        self._accumulator = accumulator_of(opt)
        self._hold = ShardedHold()
        self._shares = Shares(self._accumulator, comm, self._hold)
        self._exchange: Exchange | None = None
        self._last_tensors: bytes | None = None
        # A steady run repeats its last step's tensors. Only shared facts set this, so all ranks agree on it.
        self._is_steady = False
        self._compared: set[str] = set()  # the paths whose weights have been found equal on all ranks
        with self._stepper.lock:
            self._shares.load(whole, has_the_options=True)
        ranks = Ranks(partial(_add_norms, comm), partial(_add_sums, comm))
        self._stepper.storage = Storage(shares=self._shares.by_path, ranks_for=lambda dispatcher: ranks)
        self._stepper.holders[:] = [self._hold]
        _share_cores(comm.Split_type(MPI.COMM_TYPE_SHARED))

    @eager.untraced
    def step(self, params: Any, grads: Any = trees.OWN_GRADIENTS, zero_grads: bool = False) -> StepResult:
        """Step on the mean of the ranks' gradients. All ranks end with the same bits in what was updated."""
        params = self._listed(params, grads)
        with self._stepper.lock:
            prepare = self._prepare_as_last_time if self._is_steady else self._prepare
            exchange, keep_alive, call, scheduled_values = prepare(params, grads, zero_grads)
            require_close(self._comm, scheduled_values, "the schedules' rates")
            with signals_deferred():
                exchange.average_gradients(keep_alive)
                result = self._accumulator.run(call)
                if result.applied:
                    exchange.gather_params(keep_alive)
                if zero_grads:
                    exchange.inspection.clear_gradients(keep_alive)
            self._exchange = None if exchange.dispatcher.is_stale else exchange
            self._stepper.state.counts.warn_of_skips()
            return result

    def bind(
        self, params: Any, grads: Any = trees.OWN_GRADIENTS, zero_grads: bool = False
    ) -> Callable[[], StepResult]:
        """Return a function that steps these buffers. Each step checks them, since the ranks must agree."""
        params = self._listed(params, grads)
        with self._stepper.lock:
            keep_alive = KeepAlive()
            exchange, is_wide = self._agree_on_trees(keep_alive, params, grads, zero_grads)
            with together(self._comm):
                exchange.shares(keep_alive, is_wide)
            missed_gradient = exchange.dispatcher.pairing.note_bound_gradients()
            self._exchange = exchange
            self._is_steady = False  # The first step must still compare the weights.
        params = trees.in_new_containers(params, grads is trees.OWN_GRADIENTS)
        grads = trees.in_new_containers(grads)
        if missed_gradient is None:
            return partial(self.step, params, grads, zero_grads)
        # An error in place of the parameters is raised by all ranks together.
        return lambda: self.step(missed_gradient() or params, grads, zero_grads)

    @eager.untraced
    def averaged(self, params: Any) -> contextlib.AbstractContextManager[None]:
        """Make every rank's `params` hold the whole averages inside a `with` block."""
        return GeneratorScope(self._show_averages(params))

    def _show_averages(self, params: Any) -> Generator[None, None, None]:
        with contextlib.ExitStack() as stack:
            needed = averaging.needed_slots(self._stepper.settings)
            whole = self._shares.gather(keep=True, only=needed)["state"]
            with together(self._comm):
                stack.enter_context(averaging.Averaged(self._stepper, params, whole, self._hold).opened())
            yield

    def save(self, file: checkpoint.File) -> None:
        """Write an ordinary checkpoint from rank 0. It resumes on any number of ranks, or without MPI."""
        writes = self._comm.Get_rank() == 0
        whole = self._shares.gather(keep=writes)
        with together(self._comm):
            if writes:
                checkpoint.write(file, self.get_config(), whole)

    def state_dict(self) -> dict[str, Any]:
        """Return the whole state, on every rank."""
        return self._shares.gather(keep=True)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Keep a copy of this rank's share of `state_dict`. Every rank must pass the whole state."""
        with self._stepper.lock:
            self._shares.load(state_dict, has_the_options=False)
            self._compared.clear()
            self._exchange = None

    def in_parts(self) -> NoReturn:
        raise TypeError("Sharded cannot step in parts, since it averages all the gradients together")

    def reindex(self, *arguments: Any) -> NoReturn:
        raise TypeError(
            "Sharded cannot reindex, since rows would move between ranks; load its state_dict into a plain "
            "optimizer, reindex that, and shard it again"
        )

    def get_config(self) -> dict[str, Any]:
        """Return the config of the optimizer inside."""
        return self._opt.get_config()

    def reset(self) -> None:
        """Free the state, and start the counts, the schedule and the loss scale over."""
        with self._stepper.lock:
            self._opt.reset()
            self._shares.start_over()
            self._compared.clear()
            self._exchange = None

    @property
    def state(self) -> dict[str, dict[str, Any]]:
        """Return this rank's shares of the state, as flat arrays."""
        return self._opt.state

    @property
    def steps(self) -> int:
        """Return the number of applied steps."""
        return self._opt.steps

    def __getattr__(self, name: str) -> Any:
        """Return one of the wrapped optimizer's options or public properties."""
        is_property = not name.startswith("_") and isinstance(getattr(type(self._opt), name, None), property)
        if not is_property and (name.startswith("_") or name not in self._stepper.settings.as_given()):
            raise AttributeError(f"'Sharded' object has no attribute {name!r}")
        return getattr(self._opt, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and name in self._stepper.settings.as_given():
            setattr(self._opt, name, value)
            # New groups' key functions must see whole tensors, which only a new exchange shows them.
            self._exchange = None if name == "groups" else self._exchange
        elif name.startswith("_") or type(self) is not Sharded:
            if "_opt" in vars(self) and not (hasattr(type(self), name) or name in vars(self)):
                refuse_misnomer(self._opt, name, type(self))
            object.__setattr__(self, name, value)
        else:  # Another library's name for an option would silently have no effect.
            raise AttributeError(f"{name} is not an option of this optimizer, so it cannot be set")

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Sharded optimizer cannot be copied or pickled; use save or state_dict")

    def _prepare(self, params: Any, grads: Any, zero_grads: bool) -> _Ready:
        keep_alive = KeepAlive()
        exchange, is_wide = self._agree_on_trees(keep_alive, params, grads, zero_grads)
        self._compare_new_weights(exchange)
        with together(self._comm) as facts:
            return self._prepare_shares(keep_alive, exchange, is_wide, facts)

    def _compare_new_weights(self, exchange: Exchange) -> None:
        """Refuse weights that differ among the ranks, of which a step would keep a share from each."""
        new = exchange.weights_except(self._compared)
        if not new:
            return
        with together(self._comm) as facts:
            for path, weight in new.items():
                values = state_dicts.host_array(weight, copy=False).reshape(-1)
                checksum = zlib.crc32(values.view(np.uint8).data)
                facts.append(
                    f"the weights of {path!r} with checksum {checksum}; broadcast them, or use one seed"
                )
        self._compared.update(new)

    def _prepare_as_last_time(self, params: Any, grads: Any, zero_grads: bool) -> _Ready:
        """Prepare a step with one round of agreement between the ranks instead of three.

        All ranks start again the long way unless each finds the same tensors and gradients as last time.
        """
        keep_alive = KeepAlive()
        exchange = self._exchange
        self._exchange = None
        facts = Facts()
        ready = None
        try:
            if exchange is not None:
                self._read_trees(exchange, keep_alive, params, grads, zero_grads, facts)
                exchange.read_tensors(keep_alive, facts.flags, facts)
                if exchange.is_arranged_for(facts.flags):
                    ready = self._prepare_shares(keep_alive, exchange, facts.flags, facts)
        except Exception as error:
            params = error  # `_prepare` will raise this on every rank.
            exchange = None
        self._is_steady = holds_everywhere(self._comm, facts if ready else None)
        if ready and self._is_steady:
            return ready
        if ready:
            self._accumulator.withdraw(ready.call)
        self._exchange = exchange
        return self._prepare(params, grads, zero_grads)

    def _read_trees(
        self,
        exchange: Exchange,
        keep_alive: KeepAlive,
        params: Any,
        grads: Any,
        zero_grads: bool,
        facts: Facts,
    ) -> None:
        if isinstance(params, Exception):
            raise params
        exchange.read_trees(keep_alive, params, grads, checks.flag("zero_grads", zero_grads), facts)
        settings = self._stepper.settings
        lr = settings.values.get("lr")
        calls = self._accumulator.calls
        facts += [f"steps={self.steps}", f"accumulated={calls}", f"lr={'a schedule' if callable(lr) else lr}"]
        facts += [f"{name}={value}" for name, value in assigned_options(settings).items() if name != "lr"]

    @staticmethod
    def _listed(params: Any, grads: Any) -> Any:
        """Return `params` ready to walk, or the error that this caused, for all ranks to raise together."""
        try:
            return trees.gathered(params) if grads is trees.OWN_GRADIENTS else params
        except Exception as error:
            return error

    def _prepare_shares(
        self, keep_alive: KeepAlive, exchange: Exchange, is_wide: Array, facts: Facts
    ) -> _Ready:
        self._stepper.check("step", by=self._hold)
        call = self._accumulator.prepare(keep_alive, *exchange.shares(keep_alive, is_wide), False, None)
        values = call.update.planner.scheduled_values() if call.update else []
        facts.append(f"{len(values)} scheduled rates" if call.update else "no step")
        return _Ready(exchange, keep_alive, call, values)

    def _agree_on_trees(
        self, keep_alive: KeepAlive, params: Any, grads: Any, zero_grads: bool
    ) -> tuple[Exchange, Array]:
        """Check that the ranks' trees match. Return the exchange, and which gradients travel in float64.

        The exchange is detached until the caller puts it back, so an exception discards it.
        """
        exchange = self._exchange
        self._exchange = None
        with together(self._comm) as facts:
            exchange = exchange or Exchange(self._comm, self._accumulator, self._shares.bounds_for)
            self._read_trees(exchange, keep_alive, params, grads, zero_grads, facts)
        with together(self._comm) as on_tensors:
            exchange.read_tensors(keep_alive, facts.flags, on_tensors)
        tensors = facts.shared_report and on_tensors.shared_report
        self._is_steady = tensors is not None and tensors == self._last_tensors
        self._last_tensors = tensors
        return exchange, on_tensors.flags


def _add_sums(comm: Any, paths: list[str], sums: Array) -> None:
    """Add `sums` over the ranks in place, in rank order so that all ranks get the same bits."""
    comm.Allgather(sums, everyones := np.empty((comm.Get_size(), *sums.shape)))
    with np.errstate(all="ignore"):
        sums[:] = everyones.sum(axis=0)


def _add_norms(comm: Any, sums: norms.Squares, task_norms: Array) -> norms.Squares:
    everyones = np.empty((comm.Get_size(), len(sums) + len(task_norms)))
    comm.Allgather(np.append(sums, task_norms), everyones)
    with np.errstate(all="ignore"):
        task_norms[:] = np.hypot.reduce(everyones[:, len(sums) :])
    return norms.add_sums(everyones[:, : len(sums)].tolist())


def _share_cores(machine: Any) -> None:
    """Limit this rank's threads, so that ranks that may run on the same cores divide them up."""
    cores = threads.usable_cores()
    rivals = sum(1 for theirs in machine.allgather(cores) if theirs & cores)
    machine.Free()
    threads.set_num_threads(max(1, min(threads.get_num_threads(), len(cores) // rivals)))
