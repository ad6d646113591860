"""A plain class and a torch class behind the same few methods, with every way to save and load each."""

import copy
import pickle
import tempfile
from pathlib import Path

import numpy as np

from fusestep import optim


class Plain:
    ROUTES = ("file", "state dict", "pickle", "copy", "deepcopy")

    def __init__(self, name, options, params, device):
        self.device, self.opt = device, getattr(optim, name)(**options)
        self.params = {key: device.put(values) for key, values in params.items()}

    def step(self, grads, mask=None):
        given = {key: self.device.put(grad) for key, grad in grads.items()}
        if mask is not None:
            given = {key: optim.Masked(grad, self.device.put(mask)) for key, grad in given.items()}
        return self.opt.step(self.params, dict.fromkeys(self.params) | given).applied

    def step_in_parts(self, grads):
        with self.opt.in_parts():
            for key, grad in reversed(grads.items()):
                self.opt.step({key: self.params[key]}, {key: self.device.put(grad)})

    def reindex(self, key, rows, index):
        self.params[key] = self.device.put(self.device.get(self.params[key])[rows])
        self.opt.reindex(key, self.params[key], index)

    def count(self, key):
        return self.opt.counts.get(key, 0)

    def set(self, name, value):
        setattr(self.opt, name, value)

    def delete_state(self, key):
        self.opt.state.pop(key, None)

    def averaged(self):
        return self.opt.averaged(self.params)

    def weights(self):
        return {key: self.device.read(param) for key, param in self.params.items()}

    def reload(self, route):
        if route == "file":
            with tempfile.TemporaryDirectory() as folder:
                self.opt.save(Path(folder, "opt"))
                self.opt = optim.load(Path(folder, "opt"))
        elif route == "state dict":
            saved, self.opt = self.opt.state_dict(), optim.from_config(self.opt.get_config())
            self.opt.load_state_dict(saved)
        else:
            self.opt = (
                pickle.loads(pickle.dumps(self.opt)) if route == "pickle" else getattr(copy, route)(self.opt)
            )


class Torch:
    ROUTES = ("file", "into itself", "pickle", "copy", "deepcopy", "distributed", "flattened")

    def __init__(self, name, options, params, device):
        import torch

        from fusestep.optim import torch as drop_ins

        self.dtype = getattr(torch, next(iter(params.values())).dtype.name)
        self.cls, self.options = getattr(drop_ins, name), dict(options)
        self.model = torch.nn.ParameterDict({key: self._tensor(values) for key, values in params.items()})
        self.opt = self._new()

    def _new(self):
        first, *others = self.model.values()
        return self.cls([{"params": first}, {"params": others}], **self.options)

    def _tensor(self, values):
        import torch

        return torch.from_numpy(values.astype(np.float64)).to(self.dtype)

    def step_in_parts(self, grads):
        with self.opt.step_in_backward():
            sum((self.model[key] * self._tensor(grad)).sum() for key, grad in grads.items()).backward()
        self.opt.step()

    def reindex(self, key, rows, index):
        old, self.model[key] = self.model[key], self.model[key].detach()[rows]
        self.opt.reindex(old, self.model[key], index)

    def count(self, key):
        """Return None where torch's class would keep no count."""
        return self.opt.state.get(self.model[key], {}).get("step")

    def step(self, grads, mask=None):
        for key, grad in grads.items():
            self.model[key].grad = self._tensor(grad)
        self.opt.step(mask=mask)
        self.opt.zero_grad()
        return self.opt.result.applied

    def set(self, name, value):
        self.options.setdefault(name, value)  # A flattened checkpoint fills only the keys that a group has.
        for group in self.opt.param_groups:
            group[name] = value

    def delete_state(self, key):
        self.opt.state.pop(self.model[key], None)

    def averaged(self):
        return self.opt.averaged()

    def weights(self):
        return {key: param.detach().double().numpy().copy() for key, param in self.model.items()}

    def reload(self, route):
        from torch.distributed.checkpoint import state_dict as distributed

        from ..torch_runs import through_a_file

        if route in ("distributed", "flattened") and self.options.get("dampening") and not self.opt.state:
            route = "file"  # As in torch, the zero momentum that these save would count as a first step.
        if route in ("file", "into itself"):
            saved = self.opt.state_dict()
            if route == "file":
                saved, self.opt = through_a_file(saved), self._new()
            self.opt.load_state_dict(saved)
        elif route in ("distributed", "flattened"):
            how = distributed.StateDictOptions(
                flatten_optimizer_state_dict=route == "flattened", strict=False
            )
            saved = through_a_file(distributed.get_optimizer_state_dict(self.model, self.opt, options=how))
            self.opt = self._new()
            distributed.set_optimizer_state_dict(self.model, self.opt, saved, options=how)
        elif route == "copy":
            self.opt = copy.copy(self.opt)
        else:
            both = (self.model, self.opt)
            self.model, self.opt = (
                pickle.loads(pickle.dumps(both)) if route == "pickle" else copy.deepcopy(both)
            )
