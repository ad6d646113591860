"""An optimizer with every feature, in float64 NumPy. It shares nothing with the library."""

import numpy as np

from .. import reference
from ..algorithms import ALGORITHMS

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
    """Step `tensors`, each (p, g, s, n). Those of `states` that are idle add their last sums."""
    d, d_max = (max([s[key] for s in states if key in s], default=d0) for key in ("d", "d_max"))
    rates = [d * lr * np.sqrt(1 - betas[1] ** n) / (1 - betas[0] ** n) for *_, n in tensors]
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
        p * (1 - rate * weight_decay) - rate * s["exp_avg"] / (np.sqrt(s["exp_avg_sq"]) + d * eps)
        for (p, _, s, _), rate in zip(tensors, rates, strict=True)
    ]


class Model:
    def __init__(self, name, own_options, features, params):
        self.name, self.own, self.options = name, set(own_options), own_options | features
        self.params, self.state, self.sums, self.masks = dict(params), {}, {}, {}
        self.is_dense = {}  # whether any gradient in a sum has had no mask
        self.steps = self.calls = self.good_steps = 0
        self.dynamic_scale = getattr(features.get("loss_scale"), "initial", None)

    @property
    def loss_scale(self):
        return self.dynamic_scale or self.options.get("loss_scale") or 1

    def step(self, grads, mask=None):
        """Return whether the step was applied."""
        for key, grad in grads.items():
            rows = np.ones(len(grad), bool) if mask is None else mask
            grad, self.masks[key] = np.where(rows[:, None], grad, 0), self.masks.get(key, False) | rows
            self.is_dense[key] = mask is None or (key in self.sums and self.is_dense[key])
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
            self._update({key: self._prepared(grad, norm) for key, grad in means.items()})
            for key, (param, state) in before.items():
                self._put_back(key, ~masks[key][:, None], param, state)
        return is_good

    def may_step_in_parts(self):
        is_on = [self.options.get(name) for name in NEED_ALL_GRADIENTS - {"accumulate"}]
        return not (
            any(is_on) or self.options.get("accumulate", 1) > 1 or self.calls or self.name == "Prodigy"
        )

    def reindex(self, key, param, index):
        self.params[key], is_fresh, state = param, index[:, None] < 0, self.state.get(key, {})
        for name in self._slots_by_row(key):
            state[name] = np.where(is_fresh, self._start(name, param), state[name][index])
        if key in self.sums:
            self.sums[key] = np.where(is_fresh, 0, self.sums[key][index])
            self.masks[key] = self.masks[key][index] & (~is_fresh[:, 0] | self.is_dense[key])

    def _slots_by_row(self, key):
        return [name for name, own in self.state.get(key, {}).items() if np.ndim(own) and name != "col_var"]

    def _start(self, slot, param):
        if slot in ("ema", "z", "ax", "p0"):
            return param
        option = {"sum": "initial_accumulator_value", "square_avg": "initial_square_avg", "step_size": "lr"}
        return self.options.get(option.get(slot), 0)

    def _put_back(self, key, rows, param, state):
        """Undo the update of the rows that no mask chose."""
        self.params[key] = np.where(rows, param, self.params[key])
        for name in self._slots_by_row(key) if rows.any() else ():
            self.state[key][name] = np.where(
                rows, state.get(name, self._start(name, param)), self.state[key][name]
            )

    def averages(self):
        return {key: self._average(param, self.state.get(key, {})) for key, param in self.params.items()}

    def _average(self, param, state):
        if "ema" in state and (self.options["ema"] or not ALGORITHMS[self.name].averages):
            return state["ema"]
        if "z" in state:
            return param + (1 - 1 / self.options["betas"][0]) * (state["z"] - param)
        return state.get("ax", param)

    def _rescale(self, is_good):
        if self.dynamic_scale:
            policy, self.good_steps = self.options["loss_scale"], (self.good_steps + 1) * is_good
            if not is_good:
                self.dynamic_scale *= policy.backoff
            elif self.good_steps == policy.interval:
                self.dynamic_scale, self.good_steps = self.dynamic_scale * policy.growth, 0

    def _prepared(self, grad, norm):
        names = ("clip_norm", "clip_tensor_norm", "clip_value")
        limit, own_limit, largest = (self.options.get(name) or np.inf for name in names)
        grad = grad * (limit / norm if norm > limit else 1)
        grad = np.clip(grad / max(reference.norm(grad) / own_limit, 1), -largest, largest)
        return -grad if self.options.get("maximize") else grad

    def _update(self, grads):
        own, bounds = (
            {name: self.options[name] for name in self.own},
            self.options.get("bounds") or (None, None),
        )
        own["lr"] = own["lr"](self.steps) if callable(own["lr"]) else own["lr"]
        tensors, decay_rate = [], 0
        if self.options.get("cautious_decay") and "weight_decay" in own:
            decay_rate = own["lr"] * own["weight_decay"]
            own["weight_decay"] = 0
        for key, grad in grads.items():
            state = self.state.setdefault(key, {})
            state["n"] = state.get("n", 0) + 1
            if self.options.get("ema"):
                state.setdefault("ema", self.params[key])
            tensors.append((self.params[key], grad, state, state["n"]))
        for key, free, (_, _, state, n) in zip(grads, self._rule(tensors, own, bounds), tensors, strict=True):
            if decay_rate:
                free = free - decay_rate * self.params[key] * (
                    (self.params[key] - free) * self.params[key] >= 0
                )
            self.params[key] = param = np.clip(free, *bounds)
            if "ax" in state:  # It follows the weight after its bounds.
                state["ax"] = state["ax"] + (param - free) / max(1, n - 1 - own["t0"])
            if decay := self.options.get("ema"):
                state["ema"] = reference.average(state["ema"], decay, param)
        self.steps += 1

    def _rule(self, tensors, own, bounds):
        if self.name == "Prodigy":
            return prodigy(tensors, self.state.values(), **own) if tensors else []
        if self.name == "ScheduleFreeAdamW":
            return [schedule_free(*tensor, bounds, **own) for tensor in tensors]
        return [ALGORITHMS[self.name].reference(*tensor, **own) for tensor in tensors]
