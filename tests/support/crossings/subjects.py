"""A plain class and a torch class behind the same few methods, with every way to save and load each."""

import copy
import pickle
import tempfile
from pathlib import Path

import numpy as np

from fusestep import optim

from .model import WITH_ARRAYS
from .setups import GROUPED, IN_SECOND_PART


class Plain:
    ROUTES = ("file", "state dict", "pickle", "copy", "deepcopy")
    REFUSED_AS_PARTS = ()
    HAS_LR_SCALE = True

    def __init__(self, setup, params, device):
        self.setup = setup
        self.device = device
        self.params = {key: device.put(values) for key, values in params.items()}
        self.paths = {key: key for key in params}  # A path always starts with its key.
        (row, options), *others = setup.parts()
        options = options | ({"groups": {GROUPED + "*": setup.group}} if setup.group else {})
        if others:
            ((second, second_options),) = others
            parts = {"*": row.cls(**options), IN_SECOND_PART + "*": second.cls(**second_options)}
            self.opt = optim.Partition(parts, **setup.shared_options())
        else:
            self.opt = row.cls(**options, **setup.shared_options())

    def _tree(self, by_key):
        tree = {self.paths[key]: leaf for key, leaf in by_key.items()}
        if self.setup.tied in by_key:
            tree[self.setup.tied + "_tied"] = by_key[self.setup.tied]
        return tree

    def _gradient(self, grad, mask=None):
        if isinstance(grad, tuple):
            return optim.Rows(*map(np.copy, grad))
        grad = self.device.put(grad)
        return grad if mask is None else optim.Masked(grad, self.device.put(mask))

    def step(self, grads, mask=None):
        given = dict.fromkeys(self.params) | {key: self._gradient(grad, mask) for key, grad in grads.items()}
        return self.opt.step(self._tree(self.params), self._tree(given)).applied

    def step_in_parts(self, grads, fail=None):
        with self.opt.in_parts():
            for key, grad in reversed(grads.items()):
                self.opt.step(self._tree({key: self.params[key]}), self._tree({key: self._gradient(grad)}))
            if fail:
                fail()

    def reindex(self, key, rows, index):
        self.params[key] = self.device.put(self.device.get(self.params[key])[rows])
        self.opt.reindex(self.paths[key], self.params[key], index)

    def count(self, key):
        return self.opt.counts.get(self.paths[key], 0)

    def set(self, name, value):
        setattr(self._first_part() if name == "lr" else self.opt, name, value)

    def _first_part(self):
        return self.opt.parts["*"] if self.setup.second_case else self.opt

    def set_arrays(self, arrays):
        group = {"bounds": tuple(map(self.device.put, arrays["bounds"]))}
        if "lr_scale" in arrays:
            group["lr_scale"] = self.device.put(arrays["lr_scale"].astype("f4"))
        self._first_part().groups = {**self._first_part().groups, WITH_ARRAYS + "*": group}

    def refill_arrays(self, arrays):
        group = self._first_part().groups[WITH_ARRAYS + "*"]
        for end, values in zip(group["bounds"], arrays["bounds"], strict=True):
            end[...] = values
        if "lr_scale" in arrays:
            group["lr_scale"][...] = arrays["lr_scale"]

    def delete_state(self, key):
        self.opt.state.pop(self.paths[key], None)

    def edit(self, key, name, rows, through_views):
        moment = self.opt.state[self.paths[key]][name]
        values = (self.device.get(moment).astype("f8") * 0.5).astype(moment.dtype)
        values[:rows] = 0
        moment[...] = values

    def rename(self, key):
        old = self.paths[key]
        self.paths[key] += "_new"
        self.opt.state[self.paths[key]] = self.opt.state.pop(old)

    def snapshot(self, key):
        return self.device.get(self.params[key]).copy(), copy.deepcopy(self.opt.state[self.paths[key]])

    def restore(self, key, values, entry):
        self.params[key][...] = values
        self.opt.state[self.paths[key]] = entry

    def averaged(self):
        return self.opt.averaged(self._tree(self.params))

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
    REFUSED_AS_PARTS = ("ScheduleFreeAdamW",)
    HAS_LR_SCALE = False

    def __init__(self, setup, params, device):
        import torch

        self.setup = setup
        self.dtype = getattr(torch, next(iter(params.values())).dtype.name)
        self.options = setup.shared_options()
        self.is_renamed = False
        self.has_arrays = False
        self.groups = ["a", "b", "c"] if setup.group or setup.second_case else ["a", "bc"]
        self.model = torch.nn.ParameterDict()
        for key, values in params.items():
            self._put(key, self._tensor(values))
        self.opt = self._new()

    def _put(self, key, tensor):
        self.model[key] = tensor
        if key == self.setup.tied:
            self.model[key + "_tied"] = self.model[key]

    def _new(self):
        from fusestep.optim import torch as drop_ins

        parts = []
        for part, (row, options) in enumerate(self.setup.parts()):
            groups = [
                {"params": [self.model[key] for key in keys], **self.setup.group_of(keys)}
                for keys in self.groups
                if self.setup.part_of(keys) == part
            ]
            if not self.setup.second_case:
                return getattr(drop_ins, row.name)(groups, **options, **self.options)
            parts.append(getattr(drop_ins, row.name)(groups, **options))
        return drop_ins.Partition(parts, **self.options)

    def _tensor(self, values):
        import torch

        return torch.from_numpy(values.astype(np.float64)).to(self.dtype)

    def _gradient(self, key, grad):
        import torch

        if not isinstance(grad, tuple):
            return self._tensor(grad)
        index, values = grad
        shape = self.model[key].shape
        return torch.sparse_coo_tensor(index[None], self._tensor(values), shape, check_invariants=True)

    def step_in_parts(self, grads, fail=None):
        import torch

        start = torch.zeros((), requires_grad=True).clone()  # Autograd comes to the oldest node last.
        if fail:
            start.register_hook(fail)
        terms = {key: self._tensor(grad) for key, grad in grads.items()}
        if (tied := self.setup.tied) in terms:  # Each of its two uses brings some rows of the gradient.
            terms[tied + "_tied"] = terms[tied].clone()
            terms[tied][::2] = 0
            terms[tied + "_tied"][1::2] = 0
        loss = sum(((self.model[name] * term).sum() for name, term in terms.items()), start)
        try:
            with self.opt.step_in_backward():
                loss.backward()
            self.opt.step()
        finally:
            if fail:
                self.opt.zero_grad()

    def reindex(self, key, rows, index):
        old = self.model[key]
        self._put(key, old.detach()[rows])
        self.opt.reindex(old, self.model[key], index)

    def edit(self, key, name, rows, through_views):
        entry = self.opt.state[self.model[key]]
        if through_views:
            entry[name].data.t().mul_(0.5)
            entry[name][:rows] = 0
        else:
            entry[name] = entry[name].clone().mul_(0.5)
            entry[name][list(range(rows))] = 0

    def rename(self, key):
        """A torch optimizer knows a weight by its object, so a copy of it takes over."""
        old = self.model[key]
        self._put(key, old.detach().clone())
        for group in self.opt.param_groups:
            group["params"] = [self.model[key] if param is old else param for param in group["params"]]
        self.opt.state[self.model[key]] = self.opt.state.pop(old, {})  # Plain SGD needs no entry.
        self.is_renamed = True

    def snapshot(self, key):
        return self.model[key].detach().clone(), copy.deepcopy(self.opt.state[self.model[key]])

    def restore(self, key, values, entry):
        self.model[key].detach().copy_(values)
        live = self.opt.state[self.model[key]]  # As in a plain class, the accumulation goes on undisturbed.
        kept = {name: value for name, value in entry.items() if name != "grad_sum"}
        self.opt.state[self.model[key]] = kept | {name: live[name] for name in live.keys() & {"grad_sum"}}

    def count(self, key):
        """Return None where torch's class would keep no count."""
        return self.opt.state.get(self.model[key], {}).get("step")

    def step(self, grads, mask=None):
        for key, grad in grads.items():
            self.model[key].grad = self._gradient(key, grad)
        self.opt.step(mask=mask)
        self.opt.zero_grad()
        return self.opt.result.applied

    def set(self, name, value):
        if name != "lr":  # A flattened checkpoint fills only the keys that a group has.
            self.options.setdefault(name, value)
        for keys, group in zip(self.groups, self.opt.param_groups, strict=True):
            if name == "bounds" and keys == WITH_ARRAYS and self.has_arrays:
                continue
            if name not in self.setup.group_of(keys) and not (name == "lr" and self.setup.part_of(keys)):
                group[name] = value

    def set_arrays(self, arrays):
        low, high = arrays["bounds"]
        self.options.setdefault("bounds", None)
        for group in self.opt.param_groups:
            group.setdefault("bounds", None)
        self.opt.param_groups[0]["bounds"] = (self._tensor(low), high.copy())
        self.has_arrays = True

    def refill_arrays(self, arrays):
        for end, values in zip(self.opt.param_groups[0]["bounds"], arrays["bounds"], strict=True):
            end[...] = values if isinstance(end, np.ndarray) else self._tensor(values)

    def delete_state(self, key):
        if self.is_renamed:  # A copy that lost its entry before the optimizer saw it would be a new weight.
            self.opt.state_dict()
            self.is_renamed = False
        self.opt.state.pop(self.model[key], None)

    def averaged(self):
        return self.opt.averaged()

    def weights(self):
        return {key: self.model[key].detach().double().numpy().copy() for key in "".join(self.groups)}

    def reload(self, route):
        from torch.distributed.checkpoint import state_dict as distributed

        from ..torch_runs import through_a_file

        is_dampened = any(options.get("dampening") for _, options in self.setup.parts())
        if route in ("distributed", "flattened") and is_dampened and not self.opt.state:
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
