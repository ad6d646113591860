"""Every way to save and load a plain optimizer, as `copy(opt, folder)`."""

import copy
import json
import pickle

from fusestep import optim


def through_a_file(opt, folder):
    opt.save(folder / "opt.safetensors")
    return optim.load(folder / "opt.safetensors")


def through_json(opt, folder):
    clone = optim.from_config(json.loads(json.dumps(opt.get_config(), allow_nan=False)))
    clone.load_state_dict(opt.state_dict())
    return clone


COPIES = {
    "file": through_a_file,
    "state_dict": through_json,
    "pickle": lambda opt, folder: pickle.loads(pickle.dumps(opt)),
    "copy": lambda opt, folder: copy.copy(opt),
    "deepcopy": lambda opt, folder: copy.deepcopy(opt),
}
