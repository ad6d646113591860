"""One random run, of three optimizers that get the same gradients, changes of options and deletions.

The subject is also saved, loaded and asked for its averages at random. It must keep the bits of an optimizer
that is left in peace, and both must follow the float64 model as closely as their format allows.
"""

import contextlib
import random
import warnings

import numpy as np

from fusestep import optim

from ..algorithms import cases
from .model import NEED_ALL_GRADIENTS, Model

SHAPES = {"a": (66, 64), "b": (3, 5), "c": (4, 2)}  # The first is large enough for 8-bit state.
# Each has the parameters' dtype, its options, and the error allowed, as a share of the distance travelled.
FORMATS = {
    "float64": ("float64", {}, 1e-9),
    "float32": ("float32", {}, 1e-3),
    "bfloat16": ("bfloat16", {}, 0.03),
    "float16": ("float16", {}, 0.03),
    "lean": ("bfloat16", {"state_dtype": "bfloat16", "rounding": "stochastic"}, 0.2),
    "8bit": ("float32", {"state_dtype": "8bit"}, 0.3),
}
# A run starts with about half of these, at any of their values.
FEATURES = {
    "accumulate": [2, 3],
    "loss_scale": [8.0, 0.5, optim.DynamicScale(4, interval=2)],
    "clip_norm": [20.0, 1000.0],
    "clip_value": [0.5],
    "clip_tensor_norm": [2.0, 30.0],
    "bounds": [(-0.75, 0.5)],
    "ema": [0.5, 0.9],
    "maximize": [True],
    "skip_nonfinite": [True],
}
# It may later turn these off. It may turn on only those that need no state.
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
    "muon is copying its matrices",
    r"\w+ can take far longer steps",
)


class Run:
    def __init__(self, seed, kind, device):
        self.random, self.rng, self.log = random.Random(seed), np.random.default_rng(seed), []
        choices = cases()
        # Neighbouring seeds take the algorithms in turn, so that a few runs cover many.
        row, own = [*choices.values()][seed % len(choices)]
        self.dtype, formats, self.tolerance = FORMATS[self.random.choice([*FORMATS])]
        offered = FEATURES.keys() - (NEED_ALL_GRADIENTS if self.random.random() < 0.3 else ())
        features = {
            name: self.random.choice(own)
            for name, own in FEATURES.items()
            if self.random.random() < 0.5 and name in offered
        }
        if row.cls(**own).decoupled_weight_decay:
            features |= (
                {"cautious_decay": True} if self.random.random() < 0.3 and not row.refuses_caution else {}
            )
        self.base_lr = own["lr"]
        # Rprop's rate is only where its state starts, and a skipped step may make that early.
        self.has_rate = row.name != "Rprop"
        if self.has_rate and self.random.random() < 0.3:
            own = own | {"lr": optim.schedules.linear(own["lr"], 12, own["lr"] / 2)}
        self.features, self.log = features, [(kind.__name__, row.name, self.dtype, own | formats | features)]
        start = {key: self._values(shape, 0.3) for key, shape in SHAPES.items()}
        self.start = {key: values.astype(np.float64) for key, values in start.items()}
        self.subject, self.undisturbed = (
            kind(row.name, own | formats | features, start, device) for _ in range(2)
        )
        self.model, self.has_average = Model(row.name, own, features, self.start), row.averages
        self.distance = dict.fromkeys(SHAPES, 0.0)
        self.takes_masks = not row.takes_sums and formats.get("state_dtype") != "8bit"

    def _values(self, shape, spread):
        return self.rng.normal(0, spread, shape).astype(self.dtype)

    def step(self):
        keys = [key for key in SHAPES if self.random.random() < 0.8]
        mask = None
        if keys and self.takes_masks and self.random.random() < 0.3:  # A torch class takes one for all.
            keys = [self.random.choice(keys)]
            mask = np.append(True, self.rng.random(len(self.model.params[keys[0]]) - 1) < 0.5)
        scale, before = self.model.loss_scale, dict(self.model.params)
        assert self.subject.opt.loss_scale == scale
        grads = {
            key: (self._values(before[key].shape, 1).astype("f8") * scale).astype(self.dtype) for key in keys
        }
        is_guarded = self.features.get("skip_nonfinite")  # The other guards may be turned off meanwhile.
        if is_spoilt := bool(keys and is_guarded and self.random.random() < 0.15):
            grads[keys[-1]][0, 0] = np.inf
        in_parts = (
            bool(keys) and mask is None and self.model.may_step_in_parts() and self.random.random() < 0.7
        )
        self.log.append(("step", keys, is_spoilt, mask is not None, in_parts))
        applied = self.model.step({key: grad.astype(np.float64) for key, grad in grads.items()}, mask)
        if in_parts:
            self.subject.step_in_parts(grads)
        assert (in_parts or self.subject.step(grads, mask)) == self.undisturbed.step(grads, mask) == applied
        for key, param in self.model.params.items():
            self.distance[key] += np.linalg.norm(param - before[key])

    def change_option(self):
        options = self.model.options
        names = [name for name in OFF if name in self.features or name in STATELESS]
        names = [name for name in names if not isinstance(options.get(name), optim.DynamicScale)]
        name = self.random.choice(names + ["lr"] * (self.has_rate and not callable(options["lr"])))
        if name == "lr":
            value = self.base_lr * self.random.choice([0.5, 0.75, 1])
        else:
            value = self.random.choice(
                [OFF[name], *(own for own in FEATURES[name] if own != FEATURES["loss_scale"][-1])]
            )
        self.log.append(("set", name, value))
        options[name] = value
        for own in (self.subject, self.undisturbed):
            own.set(name, value)

    def delete_state(self):
        self.log.append(("delete", key := self.random.choice([*SHAPES])))
        self.model.state.pop(key, None)
        for own in (self.subject, self.undisturbed):
            own.delete_state(key)

    def reindex(self):
        if not self.model.state:
            return
        key = self.random.choice([*self.model.state])
        rows = index = self.rng.permutation(len(self.model.params[key]))
        if self.model.name != "Prodigy":  # Its sums remember pruned rows, which the model's do not.
            rows = np.append(rows[1:], rows[-2:])
            index = np.append(rows[:-1], -1)
        self.log.append(("reindex", key))
        self.model.reindex(key, self.model.params[key][rows], index)
        self.distance[key] *= 2  # Cloning a row repeats its error.
        for own in (self.subject, self.undisturbed):
            own.reindex(key, rows, index)

    def reload(self):
        self.log.append(("reload", route := self.random.choice(self.subject.ROUTES)))
        self.subject.reload(route)

    def average(self):
        self.log.append(("averaged", is_nested := self.random.random() < 0.3))
        has_slot = any("ema" in state for state in self.model.state.values())
        with contextlib.ExitStack() as blocks:
            try:
                for _ in range(1 + is_nested):
                    blocks.enter_context(self.subject.averaged())
            except ValueError as error:
                assert "keeps no average" in str(error)
                assert not (self.has_average or has_slot or self.model.options.get("ema"))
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


def run(seed, kind, device, moves=30):
    """Make one random run, and return whether it went ahead. The one refusal allowed comes at the start."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for message in EXPECTED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        try:
            own = Run(seed, kind, device)
        except ValueError as error:
            assert "cannot learn with 8-bit state and centered" in str(error)
            return False
        choices = [own.step, own.change_option, own.delete_state, own.reload, own.average, own.reindex]
        try:
            for move in own.random.choices(choices, [10, 3, 1, 5, 2, 1], k=moves):
                move()
                own.check()
        except Exception as error:
            error.add_note("\n".join([f"Seed {seed}:", *map(str, own.log)]))
            raise
    return True
