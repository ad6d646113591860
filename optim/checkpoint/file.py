"""A config and a state dict as one safetensors file. docs/checkpoints.md describes the format."""

import json
import os
import stat
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...kernels.interface import numpy_dtype

FORMAT, VERSION = "fusestep", 1
File = str | os.PathLike[str]


def write(file: File, config: Mapping[str, Any], state_dict: Mapping[str, Any]) -> None:
    """Whatever goes wrong, `file` is afterwards either as it was or complete."""
    import safetensors.numpy

    tensors = {
        f"state/{path}/{slot}": array
        for path, slots in state_dict["state"].items()
        for slot, array in slots.items()
    }
    progress = {key: value for key, value in state_dict.items() if key != "state"}
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "config": json.dumps(config),
        "progress": json.dumps(progress),
    }
    target = Path(file).resolve()  # Through a link, which is to stay one.
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.touch(exist_ok=False)
        mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        safetensors.numpy.save_file(tensors, draft, metadata)
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        draft.chmod(mode)
        draft.replace(target)
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {file}: {error}") from None
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(file)) from None
    finally:
        draft.unlink(missing_ok=True)
    if sys.platform != "win32":  # The rename lasts only once its folder is synced too.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def read(file: File) -> tuple[Any, dict[str, Any]]:
    """The config and the state dict. The caller adds the file's name to a ValueError."""
    import safetensors

    Path(file).open("rb").close()  # For Python's own error if it is missing or a folder.
    try:
        with safetensors.safe_open(os.fspath(file), "np") as opened:
            metadata = opened.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError("it is a safetensors file, but not a fusestep checkpoint")
            if metadata["version"] != str(VERSION):
                raise ValueError(
                    f"it has format version {metadata['version']}, and this fusestep reads {VERSION}; "
                    "a newer file needs a newer fusestep"
                )
            state_dict = json.loads(metadata["progress"])
            state_dict["state"] = {path: {} for path in state_dict["counts"]}
            for name in opened.keys():  # noqa: SIM118 (not a dict)
                if opened.get_slice(name).get_dtype() == "BF16":
                    numpy_dtype("bfloat16")  # safetensors finds the type by name, once it is registered.
                path, _, slot = name.removeprefix("state/").rpartition("/")
                state_dict["state"][path][slot] = opened.get_tensor(name)
            return json.loads(metadata["config"]), state_dict
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is cut short, damaged, or not a safetensors file ({error})") from None
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"its description is damaged ({error!r})") from None
