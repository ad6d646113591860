"""One run, of three optimizers that get the same gradients, changes of options and edits of the state.

The subject is also saved, loaded and asked for its averages. It must keep the bits of an optimizer that is
left in peace, and both must follow the float64 model as closely as their format allows.

A move is a method of `Run` and its arguments, as words: "step ab spoilt". A failure lists the setup and the
moves, which `play` repeats.
"""

import ast
import contextlib
import copy
import functools
import random
import signal
import warnings

import numpy as np
import pytest

from fusestep import optim

from ..algorithms import cases
from .model import WITH_ARRAYS, Model
from .setups import FEATURES, FORMATS, SHAPES, has_rate, random_setup

# A run may later turn these off. It may turn on only those that need no state.
OFF = {
    "accumulate": 1,
    "loss_scale": None,
    "clip_norm": None,
    "bounds": None,
    "ema": None,
    "maximize": False,
    "clip_tensor_norm": None,
}
STATELESS = ("clip_norm", "bounds", "maximize", "clip_tensor_norm")
EXPECTED_WARNINGS = (
    "a schedule-free optimizer is being saved",
    "no parameter claims",
    "the group .* matches no path",  # A first step in parts may leave that weight out.
    "muon is copying its matrices",
)


MOVES = {
    "step": 20,
    "set": 6,
    "delete": 2,
    "reload": 10,
    "average": 4,
    "reindex": 2,
    "rename": 2,
    "remember": 2,
    "roll_back": 3,
    "edit": 3,
    "broadcast": 2,
    "refill": 2,
}
# An option's array keeps these axes of its parameter.
AXES = {"rows": (True, False), "columns": (False, True), "all": (True, True)}
# A step in parts may be cut short by one of these, once it has reached the weights that the move names.
ERRORS = {"failing": MemoryError, "interrupted": KeyboardInterrupt}


def _fail(error, *_):
    if error is not KeyboardInterrupt:
        raise error
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, handler)


class Run:
    def __init__(self, setup, seed, kind, device):
        self.setup = setup
        self.device = device
        self.rng = np.random.default_rng(seed)
        self.dtype, _, self.tolerance = FORMATS[setup.format]
        start = {key: self._values(shape, 0.3) for key, shape in SHAPES.items()}
        self.subject = kind(setup, start, device)
        self.undisturbed = kind(setup, start, device)
        self.model = Model(setup, {key: values.astype(np.float64) for key, values in start.items()})
        self.distance = dict.fromkeys(SHAPES, 0.0)
        self.remembered = {}
        self.forms = ()

    def _values(self, shape, spread):
        return self.rng.normal(0, spread, shape).astype(self.dtype)

    def step(self, keys, *manner):
        """Step the weights with these letters. If "masked" or in "rows", the first has only some rows."""
        keys = keys.strip("-")
        scale = self.model.loss_scale
        before = dict(self.model.params)
        masks = {}
        if "masked" in manner or "rows" in manner:
            masks[keys[0]] = np.append(True, self.rng.random(len(before[keys[0]]) - 1) < 0.5)
        assert self.subject.opt.loss_scale == scale
        grads = {
            key: (self._values(before[key].shape, 1).astype("f8") * scale).astype(self.dtype) for key in keys
        }
        if "spoilt" in manner:
            grads[keys[-1]][0, 0] = np.inf
        applied = self.model.step({key: grad.astype(np.float64) for key, grad in grads.items()}, masks)
        mask = masks[keys] if "masked" in manner else None
        if "rows" in manner:
            grads[keys[0]] = self._as_rows(grads[keys[0]], masks[keys[0]])
        if "in_parts" in manner:
            error = next((error for word, error in ERRORS.items() if word in manner), None)
            with pytest.raises(error) if error else contextlib.nullcontext():
                self.subject.step_in_parts(grads, error and functools.partial(_fail, error))
        else:
            assert self.subject.step(grads, mask) == applied
        assert self.undisturbed.step(grads, mask) == applied
        for key, param in self.model.params.items():
            self.distance[key] += np.linalg.norm(param - before[key])

    def _as_rows(self, grad, mask):
        """Return the rows' numbers and gradients, shuffled, and with row 0 given twice as two halves."""
        index = self.rng.permutation(np.append(np.flatnonzero(mask), 0))
        return index, (grad[index].astype("f8") / np.where(index == 0, 2, 1)[:, None]).astype(self.dtype)

    def set(self, name, *words):
        value = ast.literal_eval(" ".join(words))
        for each in (self.model, self.subject, self.undisturbed):
            each.set(name, value)

    def delete(self, key):
        self.model.state.pop(key, None)
        for each in (self.subject, self.undisturbed):
            each.delete_state(key)

    def rename(self, key):
        """A new name must change nothing but the noise of stochastic rounding, which depends on the path."""
        self.subject.rename(key)
        if self.setup.format in ("lean", "8bit"):
            self.undisturbed.rename(key)

    def edit(self, key):
        """Clear some rows of the first moment, and halve the others, in place."""
        state = self.model.state[key]
        if "exp_avg" in state:
            rows = int(self.rng.integers(1, len(state["exp_avg"])))
            state["exp_avg"] = state["exp_avg"] * 0.5
            state["exp_avg"][:rows] = 0
            self.subject.edit(key, "exp_avg", rows, through_views=True)
            self.undisturbed.edit(key, "exp_avg", rows, through_views=False)

    def broadcast(self, *forms):
        """Give one weight new arrays for its scale and its two bounds, each in a form of AXES."""
        self.forms = forms
        self._draw_arrays()
        for each in (self.subject, self.undisturbed):
            each.set_arrays(self.model.arrays)

    def refill(self):
        """Change those arrays in place, whether they are still the user's or have been loaded."""
        if self.forms:
            self._draw_arrays()
            self.subject.refill_arrays(self.model.arrays)
            self.undisturbed.set_arrays(self.model.arrays)

    def _draw_arrays(self):
        shape = self.model.params[WITH_ARRAYS].shape
        scale, low, high = (
            self.rng.integers(0, 9, np.where(AXES[form], shape, 1)) / 8 for form in self.forms
        )
        self.model.arrays = {"bounds": (-low - 0.125, high + 0.125)}
        if self.subject.HAS_LR_SCALE and self.model.row(WITH_ARRAYS).scales_elements:
            self.model.arrays["lr_scale"] = 1.5 * scale

    def remember(self, key):
        self.remembered[key] = [each.snapshot(key) for each in (self.model, self.subject, self.undisturbed)]

    def roll_back(self, key):
        snapshots = copy.deepcopy(self.remembered[key])  # The same moment may be wanted again.
        for each, snapshot in zip((self.model, self.subject, self.undisturbed), snapshots, strict=True):
            each.restore(key, *snapshot)

    def reindex(self, key):
        rows = index = self.rng.permutation(len(self.model.params[key]))
        if self.model.row(key).name != "Prodigy":  # Its sums remember pruned rows, which the model's do not.
            rows = np.append(rows[1:], rows[-2:])
            index = np.append(rows[:-1], -1)
        self.model.reindex(key, self.model.params[key][rows], index)
        self.distance[key] *= 2  # Cloning a row repeats its error.
        self.remembered.pop(key, None)
        for each in (self.subject, self.undisturbed):
            each.reindex(key, rows, index)
        if key == WITH_ARRAYS and self.forms:
            self.broadcast(*self.forms)

    def reload(self, *route):
        self.subject.reload(" ".join(route))

    def average(self, depth):
        with contextlib.ExitStack() as blocks:
            try:
                for _ in range(int(depth)):
                    blocks.enter_context(self.subject.averaged())
            except ValueError as error:
                assert "keeps no average" in str(error)
                assert not self.model.has_average()
                return
            self._compare(self.subject.weights(), self.model.averages())

    def check(self):
        np.testing.assert_equal(weights := self.subject.weights(), self.undisturbed.weights())
        self._compare(weights, self.model.params)
        for key, state in self.model.state.items():
            assert self.subject.count(key) in (state["n"], None)

    def _compare(self, weights, expected):
        rounding = 2.0**-7 if np.dtype(self.dtype).itemsize == 2 else 4 * np.finfo(self.dtype).eps
        for key, values in expected.items():
            errors = np.sort(np.abs(weights[key] - values), None)
            # Outside float64, rules that take a sign may send an element in a hundred the other way.
            kept = (
                errors
                if self.dtype == "float64"
                else errors[: -(errors.size // 100 + (self.tolerance > 0.1)) or None]
            )
            allowed = (
                self.tolerance * self.distance[key]
                + rounding * np.linalg.norm(values) * (1 + self.model.steps) ** 0.5
            )
            assert np.linalg.norm(kept) <= allowed, (
                f"{key} is {np.linalg.norm(kept)} from the model, above {allowed}"
            )


def _random_step(run, random):
    keys = [key for key in SHAPES if random.random() < 0.8]
    if not keys:
        return ["-"]
    manner = []
    random.shuffle(keys)
    if not run.model.row(keys[0]).takes_sums and random.random() < 0.4:
        manner.append("masked" if run.device.is_gpu or random.random() < 0.5 else "rows")
    if "masked" in manner:
        keys = keys[:1]  # A torch class takes one mask for all.
    if run.setup.features.get("skip_nonfinite") and random.random() < 0.15:
        manner.append("spoilt")  # The other guards may be turned off meanwhile.
    if not manner and run.model.may_step_in_parts() and random.random() < 0.7:
        manner += ["in_parts", *random.choice([[], [], ["failing"], ["interrupted"]])]
    return ["".join(keys), *manner]


def _random_change(run, random):
    names = [name for name in OFF if name in run.setup.features or name in STATELESS]
    names = [name for name in names if not isinstance(run.model.options.get(name), optim.DynamicScale)]
    row, options = cases()[run.setup.case]
    name = random.choice(names + ["lr"] * (has_rate(row) and not run.setup.is_scheduled))
    if name == "lr":
        return [name, repr(options["lr"] * random.choice([0.5, 0.75, 1]))]
    values = [value for value in FEATURES[name] if not isinstance(value, optim.DynamicScale)]
    return [name, repr(random.choice([OFF[name], *values]))]


def _random_moves(run, random, count):
    """Yield moves, each of which suits the run as the last has left it."""
    for move in random.choices([*MOVES], [*MOVES.values()], k=count):
        arguments = {
            "delete": SHAPES,
            "reload": run.subject.ROUTES,
            "average": "112",
            "roll_back": run.remembered,
        }.get(move, run.model.state)
        if move == "step":
            yield " ".join([move, *_random_step(run, random)])
        elif move == "set":
            yield " ".join([move, *_random_change(run, random)])
        elif move == "broadcast":
            yield " ".join([move, *random.choices([*AXES], k=3)])
        elif move == "refill":
            yield move
        elif arguments:
            yield f"{move} {random.choice([*arguments])}"


@contextlib.contextmanager
def _only_expected_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for message in EXPECTED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        yield


def _follow(run, moves, seed):
    made = []
    try:
        for move in moves:
            made.append(move)
            name, *arguments = move.split()
            getattr(run, name)(*arguments)
            run.check()
    except Exception as error:
        error.add_note(f"{type(run.subject).__name__}, seed {seed}: {run.setup}\n{'; '.join(made)}")
        raise


@_only_expected_warnings()
def play(setup, moves, seed, kind, device):
    """Make these moves, which are separated by semicolons. The seed gives only the arrays' values."""
    _follow(Run(setup, seed, kind, device), moves.split(";"), seed)


@_only_expected_warnings()
def run(seed, kind, device, moves=30):
    """Make one random run, and return whether it went ahead. The one refusal allowed comes at the start."""
    chooser = random.Random(seed)
    # Neighbouring seeds take the algorithms in turn, so that a few runs cover many.
    setup = random_setup(chooser, [*cases()][seed % len(cases())], kind)
    try:
        started = Run(setup, seed, kind, device)
    except ValueError as error:
        assert "cannot learn with 8-bit state and centered" in str(error), setup
        return False
    _follow(started, _random_moves(started, chooser, moves), seed)
    return True
