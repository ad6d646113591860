"""An optimizer with every feature, in float64 NumPy. It shares nothing with the library."""

import copy

import numpy as np

from .. import reference

WITH_ARRAYS = "a"
NEED_ALL_GRADIENTS = {"accumulate", "loss_scale", "clip_norm", "skip_nonfinite"}


def schedule_free(p, g, s, n, bounds, lr, betas, eps, warmup_steps, r, weight_lr_power, weight_decay):
    """Unlike the one in reference.py, this follows changes of the rate, and bounds."""
    rate = lr * min(1, n / warmup_steps)
    s["lr_max"] = max(s.get("lr_max", 0), rate)
    weight = n**r * s["lr_max"] ** weight_lr_power
    s["weight_sum"], z = s.get("weight_sum", 0) + weight, s.get("z", p)
    v = s["exp_avg_sq"] = reference.average(s.get("exp_avg_sq", 0), betas[1], g**2)
    s["z"] = np.clip(z - rate * (g / (np.sqrt(v / (1 - betas[1] ** n)) + eps) + weight_decay * p), *bounds)
    x = reference.average(s["z"], weight / s["weight_sum"], (p - (1 - betas[0]) * z) / betas[0])
    return reference.average(x, betas[0], s["z"])


def prodigy(
    tensors, states, lr, betas, beta3, eps, use_bias_correction, d0, d_coef, growth_rate, weight_decay
):
    """Step `tensors`, each (p, g, s, n). Those of `states` that are idle add their last sums.

    `lr` and `weight_decay` have a value for each tensor.
    """
    d, d_max = (max([s[key] for s in states if key in s], default=d0) for key in ("d", "d_max"))
    corrections = [np.sqrt(1 - betas[1] ** n) / (1 - betas[0] ** n) for *_, n in tensors]
    rates = d * np.multiply(lr, corrections)
    for (p, g, s, n), rate in zip(tensors, rates, strict=True):
        s["dot"] = beta3 * s.get("dot", 0) + d * rate * np.sum(g * (s.setdefault("p0", p) - p))
        s["s"] = beta3 * s.get("s", 0) + d * rate * g
        reference.moments(d * g, s, n, betas)
    guess = d_coef * sum(s.get("dot", 0) for s in states) / sum(np.abs(s.get("s", 0)).sum() for s in states)
    d_max = max(d_max, d, guess)
    d = min(d_max, growth_rate * (max(d, guess) if d == d0 else d))
    for *_, s, _ in tensors:
        s.update(d=d, d_max=d_max)
    return [
        p * (1 - rate * decay) - rate * s["exp_avg"] / (np.sqrt(s["exp_avg_sq"]) + d * eps)
        for (p, _, s, _), rate, decay in zip(tensors, rates, weight_decay, strict=True)
    ]


class Model:
    def __init__(self, setup, params):
        self.setup = setup
        self.rows = [row for row, _ in setup.parts()]
        self.of_parts = [dict(options) for _, options in setup.parts()]
        self.options = dict(setup.features)
        self.arrays = {}  # the options of WITH_ARRAYS that have a value for each element
        self.params = dict(params)
        self.state = {}
        self.sums = {}
        self.masks = {}
        self.is_dense = {}  # whether any gradient in a sum has had no mask
        self.steps = self.calls = self.good_steps = 0
        self.dynamic_scale = getattr(self.options.get("loss_scale"), "initial", None)

    def row(self, key):
        return self.rows[self.setup.part_of(key)]

    def options_of(self, key):
        of_group = self.arrays if key == WITH_ARRAYS else self.setup.group_of(key)
        return self.options | self.of_parts[self.setup.part_of(key)] | of_group

    def set(self, name, value):
        (self.of_parts[0] if name == "lr" else self.options)[name] = value

    def snapshot(self, key):
        return self.params[key], copy.deepcopy(self.state[key])

    def restore(self, key, param, state):
        self.params[key] = param
        self.state[key] = state

    @property
    def loss_scale(self):
        return self.dynamic_scale or self.options.get("loss_scale") or 1

    def step(self, grads, masks):
        """Return whether the step was applied."""
        for key, grad in grads.items():
            rows = masks.get(key, np.ones(len(grad), bool))
            grad, self.masks[key] = np.where(rows[:, None], grad, 0), self.masks.get(key, False) | rows
            self.is_dense[key] = key not in masks or (key in self.sums and self.is_dense[key])
            self.sums[key] = self.sums.get(key, 0) + grad / self.loss_scale
        self.calls += 1
        if self.calls < self.options.get("accumulate", 1):
            return False
        means = {key: total / self.calls for key, total in self.sums.items()}
        masks, self.sums, self.masks, self.calls = self.masks, {}, {}, 0
        norm = np.sqrt(sum(np.sum(grad**2) for grad in means.values()))
        self._rescale(is_good := bool(np.isfinite(norm)))
        if is_good:
            before = {key: (self.params[key], dict(self.state.get(key, {}))) for key in means}
            self._update({key: self._prepared(key, grad, norm) for key, grad in means.items()})
            for key, (param, state) in before.items():
                self._put_back(key, ~masks[key][:, None], param, state)
        return is_good

    def may_step_in_parts(self):
        is_on = [self.options.get(name) for name in NEED_ALL_GRADIENTS - {"accumulate"}]
        has_prodigy = any(row.name == "Prodigy" for row in self.rows)
        return not (any(is_on) or self.options.get("accumulate", 1) > 1 or self.calls or has_prodigy)

    def reindex(self, key, param, index):
        self.params[key], is_fresh, state = param, index[:, None] < 0, self.state.get(key, {})
        for name in self._slots_by_row(key):
            state[name] = np.where(is_fresh, self._start(key, name, param), state[name][index])
        if key in self.sums:
            self.sums[key] = np.where(is_fresh, 0, self.sums[key][index])
            self.masks[key] = self.masks[key][index] & (~is_fresh[:, 0] | self.is_dense[key])

    def _slots_by_row(self, key):
        return [name for name, own in self.state.get(key, {}).items() if np.ndim(own) and name != "col_var"]

    def _start(self, key, slot, param):
        if slot in ("ema", "z", "ax", "p0"):
            return param
        option = {"sum": "initial_accumulator_value", "square_avg": "initial_square_avg", "step_size": "lr"}
        return self.options_of(key).get(option.get(slot), 0)

    def _put_back(self, key, rows, param, state):
        """Undo the update of the rows that no mask chose."""
        self.params[key] = np.where(rows, param, self.params[key])
        for name in self._slots_by_row(key) if rows.any() else ():
            self.state[key][name] = np.where(
                rows, state.get(name, self._start(key, name, param)), self.state[key][name]
            )

    def has_average(self):
        return any(
            self.row(key).averages or self.options_of(key).get("ema") or "ema" in self.state.get(key, {})
            for key in self.params
        )

    def averages(self):
        return {key: self._average(key, param) for key, param in self.params.items()}

    def _average(self, key, param):
        state = self.state.get(key, {})
        options = self.options_of(key)
        if "ema" in state and (options.get("ema") or not self.row(key).averages):
            return state["ema"]
        if "z" in state:
            return param + (1 - 1 / options["betas"][0]) * (state["z"] - param)
        return state.get("ax", param)

    def _rescale(self, is_good):
        if self.dynamic_scale:
            policy, self.good_steps = self.options["loss_scale"], (self.good_steps + 1) * is_good
            if not is_good:
                self.dynamic_scale *= policy.backoff
            elif self.good_steps == policy.interval:
                self.dynamic_scale, self.good_steps = self.dynamic_scale * policy.growth, 0

    def _prepared(self, key, grad, norm):
        names = ("clip_norm", "clip_tensor_norm", "clip_value")
        limit, own_limit, largest = (self.options_of(key).get(name) or np.inf for name in names)
        grad = grad * (limit / norm if norm > limit else 1)
        grad = np.clip(grad / max(reference.norm(grad) / own_limit, 1), -largest, largest)
        return -grad if self.options_of(key).get("maximize") else grad

    def _update(self, grads):
        for key in grads:
            state = self.state.setdefault(key, {})
            state["n"] = state.get("n", 0) + 1
            if self.options_of(key).get("ema"):
                state.setdefault("ema", self.params[key])
        for part in range(len(self.rows)):
            if of_part := {key: grad for key, grad in grads.items() if self.setup.part_of(key) == part}:
                for key, free in zip(of_part, self._rule(part, of_part), strict=True):
                    self._finish(key, free)
        self.steps += 1

    def _rate(self, key):
        lr = self.options_of(key)["lr"]
        return (lr(self.steps) if callable(lr) else lr) * self.options_of(key).get("lr_scale", 1)

    def _bounds(self, key):
        return self.options_of(key).get("bounds") or (None, None)

    def _rule_options(self, key):
        options = self.options_of(key) | {"lr": self._rate(key)}
        if options.get("cautious_decay"):
            options["weight_decay"] = 0
        names = self.of_parts[self.setup.part_of(key)].keys() - {"cautious_decay"}
        return {name: options[name] for name in names}

    def _rule(self, part, grads):
        """Return the new weights of one algorithm's tensors, before cautious decay and bounds."""
        row = self.rows[part]
        tensors = [(self.params[key], grads[key], self.state[key], self.state[key]["n"]) for key in grads]
        options = [self._rule_options(key) for key in grads]
        if row.name == "Prodigy":
            states = [state for key, state in self.state.items() if self.setup.part_of(key) == part]
            by_tensor = {name: [each[name] for each in options] for name in ("lr", "weight_decay")}
            return prodigy(tensors, states, **options[0] | by_tensor)
        calls = zip(grads, tensors, options, strict=True)
        if row.name == "ScheduleFreeAdamW":
            return [schedule_free(*tensor, self._bounds(key), **given) for key, tensor, given in calls]
        return [
            row.reference(*tensor, **self._masked(row, key, tensor, given)) for key, tensor, given in calls
        ]

    def _masked(self, row, key, tensor, given):
        """A rule that scales its own decay gets it for the weights that it would not move away from 0."""
        options = self.options_of(key)
        if not (options.get("cautious_decay") and row.scales_decay):
            return given
        param, grad, state, count = tensor
        free = row.reference(param, grad, dict(state), count, **given)
        return given | {"weight_decay": options.get("weight_decay", 0) * ((param - free) * param >= 0)}

    def _finish(self, key, free):
        options = self.options_of(key)
        state = self.state[key]
        old = self.params[key]
        if options.get("cautious_decay") and not self.row(key).scales_decay:
            decay_rate = self._rate(key) * options.get("weight_decay", 0)
            free = free - decay_rate * old * ((old - free) * old >= 0)
        self.params[key] = param = np.clip(free, *self._bounds(key))
        if "ax" in state:  # It follows the weight after its bounds.
            state["ax"] = state["ax"] + (param - free) / max(1, state["n"] - 1 - options["t0"])
        if decay := options.get("ema"):
            state["ema"] = reference.average(state["ema"], decay, param)
