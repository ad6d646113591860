"""An option's array as JSON in a config, and as a tensor in a file."""

import base64
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...kernels.interface import PerElement, copy_on_host, dtypes

TENSOR_PREFIX = "options/"


def encoded_array(option: PerElement) -> dict[str, Any]:
    """Return the array as JSON-ready data. A list of Python's numbers would take several times the memory."""
    values = copy_on_host(option)
    text = base64.b64encode(values.tobytes()).decode()
    return {"dtype": values.dtype.name, "shape": list(values.shape), "base64": text}


def is_encoded_array(data: Mapping[str, Any]) -> bool:
    return data.keys() == {"dtype", "shape", "base64"}


def decoded_array(data: Mapping[str, Any]) -> PerElement:
    content = bytearray(base64.b64decode(data["base64"], validate=True))
    values = np.frombuffer(content, dtypes.numpy_dtype(data["dtype"])).reshape(data["shape"])
    return PerElement(values, is_ours=True)


def without_arrays(options: Any, tensors: dict[str, NDArray[Any]]) -> Any:
    """Move each encoded array among these options to `tensors`, and leave its name in its place."""

    def moved(data: dict[str, Any]) -> dict[str, Any]:
        if not is_encoded_array(data):
            return data
        name = f"{TENSOR_PREFIX}{len(tensors)}"
        tensors[name] = decoded_array(data).array
        return {"tensor": name}

    return json.loads(json.dumps(options), object_hook=moved)


def with_arrays(text: str, tensors: Mapping[str, NDArray[Any]]) -> Any:
    """Parse JSON, and undo `without_arrays`."""

    def restored(data: dict[str, Any]) -> Any:
        is_name = data.keys() == {"tensor"} and isinstance(data["tensor"], str)
        return PerElement(tensors[data["tensor"]], is_ours=True) if is_name else data

    return json.loads(text, object_hook=restored)
