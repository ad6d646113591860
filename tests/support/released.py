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


def tree(step):
    def values(*shape):
        return (np.arange(np.prod(shape)).reshape(shape) * (step + 3) % 7 - 2.5) / 4

    return {
        "layer": {"w": np.asfortranarray(values(2, 3), "f4"), "bias": values(3)},
        "half": values(5).astype("bfloat16"),
    }


def advance(opt, params, steps):
    for step in steps:
        opt.step(params, tree(step + 1) | ({"half": None} if step == 1 else {}))
    return params


def main(folder):
    records = {}
    for name, make in (OPTIMIZERS | SINCE_VERSION_2).items():
        opt = make()
        params = advance(opt, tree(0), range(3))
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
        "function": kernels.adam,
        "state on a GPU": on_gpu.state,
    }
    records["others"] = {key: pickle.dumps(value) for key, value in others.items()}
    (folder / "pickles.pickle").write_bytes(pickle.dumps(records))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
