"""A config and a state dict as one safetensors file. docs/checkpoints.md describes the format.

The safetensors library only checks a file's header. Tensors are read and written here, because the library
would hold all of them in memory at once, and panics when memory runs out.
"""

import errno
import hashlib
import json
import math
import os
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...kernels.interface import BlockArray, blockwise, describe, dtypes
from .drafts import File, replacing
from .option_arrays import TENSOR_PREFIX, with_arrays, without_arrays
from .state_dicts import as_complex, as_reals, host_array

FORMAT = "fusestep"
VERSION = 2
_OPTION_ARRAYS = "option arrays"
_FEATURES = frozenset((*blockwise.STATE_DTYPES, _OPTION_ARRAYS))  # what a file may require of this version
_QUANTIZED = "8bit"  # the key that lists the slots in any block format
_CODES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "bool": "BOOL",
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_LENGTH = struct.Struct("<Q")
_LONGEST_HEADER = 100_000_000

__all__ = ["File", "read", "write"]


def _fingerprint(array: np.ndarray[Any, Any]) -> list[Any]:
    return [_CODES[array.dtype.name], array.shape, hashlib.sha256(_bytes_of(array)).hexdigest()]


def _bytes_of(array: np.ndarray[Any, Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _checksum(metadata: Mapping[str, str], fingerprints: Mapping[str, Any]) -> str:
    covered = {key: value for key, value in metadata.items() if key != "checksum"}
    return hashlib.sha256(json.dumps([covered, fingerprints], sort_keys=True).encode()).hexdigest()


def write(file: File, config: Mapping[str, Any], state_dict: Mapping[str, Any]) -> None:
    """Write a checkpoint. The state's arrays may be of any kind, and at most one is copied at a time."""
    for path in state_dict["state"]:
        if re.search("[\ud800-\udfff]", path):
            raise ValueError(
                f"cannot save {file}: the path {path!r} has a lone surrogate, and safetensors takes only "
                "valid Unicode; rename that parameter, or pickle the state_dict()"
            )
    arrays = {
        f"state/{path}/{slot}": (array, describe(array, "").layout)
        for path, slots in state_dict["state"].items()
        for slot, array in slots.items()
    }
    progress = {key: value for key, value in state_dict.items() if key != "state"}
    (config, assigned), of_options = without_arrays([config, progress.get("assigned")])
    if assigned:
        progress["assigned"] = assigned
    arrays |= {name: (array, describe(array, "").layout) for name, array in of_options.items()}
    required = {
        blockwise.state_dtype_of(layout.dtype) for _, layout in arrays.values() if layout.block_format
    }
    required |= {_OPTION_ARRAYS} if of_options else set()
    metadata = {"format": FORMAT, "version": str(VERSION), "requires": json.dumps(sorted(required))}
    metadata |= {"checksum": "0" * 64, "config": json.dumps(config), "progress": json.dumps(progress)}
    if paired := [name for name, (_, layout) in arrays.items() if layout.is_complex]:
        metadata["complex"] = json.dumps(paired)
        arrays = {name: (array, layout.in_reals()) for name, (array, layout) in arrays.items()}
    if coded := {
        name: (layout.dtype, layout.shape) for name, (_, layout) in arrays.items() if layout.block_format
    }:
        metadata[_QUANTIZED] = json.dumps(coded)
        arrays = {name: (array, layout.in_bytes()) for name, (array, layout) in arrays.items()}
    header: dict[str, Any] = {"__metadata__": metadata}
    order = sorted(arrays, key=lambda name: -arrays[name][1].itemsize)  # This keeps each aligned.
    end = 0
    for name in order:
        layout = arrays[name][1]
        start = end
        end = end + layout.size * layout.itemsize
        header[name] = {"dtype": _CODES[layout.dtype], "shape": layout.shape, "data_offsets": [start, end]}

    def encoded_header() -> bytes:
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return _LENGTH.pack(len(text)) + text

    if (size := len(encoded_header()) - _LENGTH.size) > _LONGEST_HEADER:
        cure = "; it lists the Rows that have been accumulated, so save after the step that applies them"
        raise ValueError(
            f"cannot save {file}: its header would take {size:,} bytes, and safetensors reads only "
            f"{_LONGEST_HEADER:,}{cure if state_dict.get('summed_rows') else ''}"
        )
    with replacing(file) as draft:
        draft.write(encoded_header())
        fingerprints = {}
        for name in order:
            array = arrays[name][0]
            on_host = array.packed() if name in coded else as_reals(host_array(array, copy=False))
            fingerprints[name] = _fingerprint(on_host)
            draft.write(_bytes_of(on_host))
            del on_host  # Free this copy before the next is made.
        metadata["checksum"] = _checksum(metadata, fingerprints)
        draft.seek(0)
        draft.write(encoded_header())


def _header(file: File) -> tuple[dict[str, str], list[tuple[str, str, list[int]]]]:
    """Return the metadata, and each tensor's name, dtype and shape in the file's order."""
    import safetensors

    try:
        with safetensors.safe_open(os.fspath(file), "np") as opened:
            slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
            return opened.metadata() or {}, [
                (name, s.get_dtype(), s.get_shape()) for name, s in slices.items()
            ]
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is cut short, damaged, or not a safetensors file ({error})") from None
    except OSError as error:
        if error.errno == errno.ENOMEM or f"os error {errno.ENOMEM}" in str(error):
            raise MemoryError(f"there is too little memory to open {file}") from None
        raise


def _check_version(metadata: Mapping[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise ValueError("it is a safetensors file, but not a fusestep checkpoint")
    if metadata["version"] not in map(str, range(1, VERSION + 1)):
        raise ValueError(
            f"it has format version {metadata['version']}, and this fusestep reads up to {VERSION}; "
            "a newer file needs a newer fusestep"
        )
    if unknown := set(json.loads(metadata.get("requires", "[]"))) - _FEATURES:
        raise ValueError(f"it holds {', '.join(sorted(unknown))}, which needs a newer fusestep")


def read(file: File) -> tuple[Any, dict[str, Any], bool]:
    """Return the config, the state dict and whether the checksum matches. A ValueError names no file."""
    if os.path.exists(file) and not os.path.isfile(file) and not os.path.isdir(file):
        raise OSError(errno.EINVAL, "not a regular file", os.fspath(file))  # Opening a FIFO would wait.
    with Path(file).open("rb") as stream:
        metadata, tensors = _header(file)
        try:
            _check_version(metadata)
            state: dict[str, Any] = {path: {} for path in json.loads(metadata["progress"])["counts"]}
            of_options = {}
            fingerprints = {}
            stream.seek(_LENGTH.size + _LENGTH.unpack(stream.read(_LENGTH.size))[0])
            has_checksum = metadata["version"] != "1" or "checksum" in metadata
            paired = set(json.loads(metadata.get("complex", "[]")))
            coded = json.loads(metadata.get(_QUANTIZED, "{}"))
            for name, code, shape in tensors:
                array = np.empty(math.prod(shape), dtypes.numpy_dtype(_DTYPES[code])).reshape(shape)
                if stream.readinto(_bytes_of(array)) != array.nbytes:
                    raise ValueError("it is cut short")
                fingerprints[name] = has_checksum and _fingerprint(array)
                path, _, slot = name.removeprefix("state/").rpartition("/")
                if name.startswith(TENSOR_PREFIX):
                    of_options[name] = array
                elif name in coded:
                    state[path][slot] = BlockArray(array, tuple(coded[name][1]), coded[name][0])
                else:
                    state[path][slot] = as_complex(array) if name in paired else array
            is_intact = not has_checksum or metadata["checksum"] == _checksum(metadata, fingerprints)
            config, progress = (with_arrays(metadata[key], of_options) for key in ("config", "progress"))
            return config, progress | {"state": state}, is_intact
        except (KeyError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"its description is damaged ({error!r})") from None
