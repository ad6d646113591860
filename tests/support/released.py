"""Files that a release saved, which every later one must open.

`python -m support.released FOLDER`, run with that release, writes them.
"""

import pickle
import sys
from pathlib import Path

import ml_dtypes  # noqa: F401 (lets NumPy find "bfloat16" by name)
import numpy as np

from fusestep import kernels, optim
from fusestep.optim import compat, schedules

GROUPS = {"*bias": {"weight_decay": 0, "lr": schedules.staircase(0.1, 0.5, 2)}, "half": {"lr_scale": 2}}
OPTIMIZERS = {
    "adamw": lambda: optim.AdamW(
        schedules.cosine(0.1, 9, warmup=2),
        amsgrad=True,
        groups=GROUPS,
        clip_norm=2,
        loss_scale=optim.DynamicScale(4, interval=2),
    ),
    "sgd": lambda: optim.SGD(schedules.one_cycle(0.1, 9), momentum=0.9, nesterov=True, clip_value=1),
    "plain-sgd": lambda: optim.SGD(schedules.linear(0.1, 9), rounding="nearest"),
    "rmsprop": lambda: optim.RMSprop(schedules.exponential(0.1, 0.5, 3), centered=True, momentum=0.5),
    "adabound": lambda: optim.AdaBound(schedules.constant(0.1, warmup=2), base_lr=0.1),
    "nadam": lambda: optim.NAdam(0.1, skip_nonfinite=True),
    "dfdx": lambda: compat.like("dfdx", "Adam", lr=0.1, weight_decay={"L2": 0.1}),
    "luma": lambda: compat.like("luma", "RMSProp"),
    "ruby-dnn": lambda: compat.like("ruby-dnn", "AdaBound", alpha=0.1, clip_norm=2),
    "sklearn": lambda: compat.like("sklearn", "SGDOptimizer"),
    "tensor-js": lambda: compat.like("tensor-js", "Adam", lr=0.1),
    "tfjs": lambda: compat.like("tfjs", "AdadeltaOptimizer", learningRate=0.1),
}

SINCE_VERSION_2 = {
    "features": lambda: optim.NAdam(
        schedules.join([0.1, schedules.wsd(0.1, 9, 8)], [1]),
        betas=(schedules.linear(0.9, 9, end=0.5), 0.9),
        ema=0.5,
        accumulate=2,
        bounds=(None, 0.5),
    ),
}

SINCE_RELEASE_2 = {
    "eight-bit": lambda: optim.AdamW(0.1, state_dtype="8bit", seed=3),
    "partition": lambda: optim.Partition(
        {"*": optim.Prodigy(), "layer/w": optim.Muon(0.1), "half": optim.ASGD(t0=1)}, clip_norm=2
    ),
    "adafactor": lambda: optim.Adafactor(0.1, accumulate=2),
    "schedule-free": lambda: optim.ScheduleFreeAdamW(0.1),
}
SINCE_RELEASE_3 = {
    "adan": lambda: optim.Adan(0.1, clip_tensor_norm=1),
    "carrying-parts": lambda: optim.Partition(
        {"*": optim.NAdam(0.1), "layer/w": optim.NAdam(0.2), "half": optim.ScheduleFreeAdamW(0.1)}, ema=0.5
    ),
}
ALL = OPTIMIZERS | SINCE_VERSION_2 | SINCE_RELEASE_2 | SINCE_RELEASE_3
LARGE = {"eight-bit"}  # These also step a tensor that is large enough for 8-bit state.
TORCH_CLASSES = {
    "AdamW": {"lr": 0.1, "state_dtype": "8bit", "ema": 0.5},
    "Prodigy": {"accumulate": 2, "loss_scale": "dynamic"},
    "OwnSGD": {"lr": 0.1, "momentum": 0.5},
}


class OwnSGD(optim.SGD):
    """A user's class. Its torch class, from `adapt`, is in no module, so it is pickled another way."""


def tree(step, is_large=False):
    def values(*shape):
        return (np.arange(np.prod(shape)).reshape(shape) * (step + 3) % 7 - 2.5) / 4

    return {
        "layer": {"w": np.asfortranarray(values(2, 3), "f4"), "bias": values(3)},
        "half": values(5).astype("bfloat16"),
    } | ({"large": values(4100).astype("bfloat16")} if is_large else {})


def advance(opt, params, steps):
    for step in steps:
        opt.step(params, tree(step + 1, "large" in params) | ({"half": None} if step == 1 else {}))
    return params


def torch_optimizer(name):
    import torch

    import fusestep.optim.torch as ours

    cls = ours.adapt(OwnSGD) if name == "OwnSGD" else getattr(ours, name)
    size = 4100 if "state_dtype" in TORCH_CLASSES[name] else 5
    return cls([torch.nn.Parameter(torch.linspace(-1, 1, size).bfloat16())], **TORCH_CLASSES[name])


def advance_torch(opt, steps):
    import torch

    (param,) = opt.param_groups[0]["params"]
    for step in steps:
        param.grad = (torch.arange(len(param)) * (step + 3) % 7 - 2.5).bfloat16()
        opt.step()
    return param.detach().float().numpy()


def save_torch_classes(folder):
    records = {}
    for name in TORCH_CLASSES:
        advance_torch(opt := torch_optimizer(name), range(3))
        opt.zero_grad()
        records[name] = {"optimizer": pickle.dumps(opt), "state_dict": pickle.dumps(opt.state_dict())}
        records[name]["later"] = pickle.dumps(advance_torch(opt, range(3, 6)))
    (folder / "torch.pickle").write_bytes(pickle.dumps(records))


def main(folder):
    save_torch_classes(folder)
    records = {}
    for name, make in ALL.items():
        opt = make()
        params = advance(opt, tree(0, name in LARGE), range(3))
        opt.save(folder / f"{name}.safetensors")
        saved = {
            "optimizer": opt,
            "config": opt.get_config(),
            "state_dict": opt.state_dict(),
            "params": params,
        }
        records[name] = {key: pickle.dumps(value) for key, value in saved.items()}
        records[name]["later"] = pickle.dumps(advance(opt, params, range(3, 6)))
    from support import devices

    devices.emulated_driver()
    on_gpu = optim.SGD(momentum=0.5)
    on_gpu.step(devices.Gpu().full(2, 0), devices.Gpu().full(2, 3))
    others = {
        "rows": optim.Rows([1], [2.0]),
        "result": optim.SGD(clip_norm=1).step(np.ones(1), np.full(1, 3.0)),
        "slot": kernels.Slot(when="momentum"),
        "sums": kernels.Sums(max, 2, squared=True),
        "function": kernels.adam,
        "state on a GPU": on_gpu.state,
    }
    records["others"] = {key: pickle.dumps(value) for key, value in others.items()}
    (folder / "pickles.pickle").write_bytes(pickle.dumps(records))


if __name__ == "__main__":
    from support import released  # Pickles must name this module, and not __main__.

    released.main(Path(sys.argv[1]))
