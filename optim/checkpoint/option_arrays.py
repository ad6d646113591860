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
    text = base64.b64encode(values.reshape(-1).view(np.uint8).data).decode()
    return {"dtype": values.dtype.name, "shape": list(values.shape), "base64": text}


def is_encoded_array(data: Mapping[str, Any]) -> bool:
    return data.keys() == {"dtype", "shape", "base64"}


def _values_in(data: Mapping[str, Any]) -> NDArray[Any]:
    content = base64.b64decode(data["base64"], validate=True)
    return np.frombuffer(content, dtypes.numpy_dtype(data["dtype"])).reshape(data["shape"])


def decoded_array(name: str, data: Mapping[str, Any]) -> PerElement:
    try:
        return PerElement(_values_in(data).copy(), is_portable=True)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the array of {name} is damaged: {error}") from None


def without_arrays(options: Any) -> tuple[Any, dict[str, NDArray[Any]]]:
    """Return the options with a name in place of each encoded array, and the arrays by name, each once."""
    names: dict[tuple[Any, ...], str] = {}
    tensors = {}

    def named(data: Any) -> Any:
        if isinstance(data, list | tuple):
            return [*map(named, data)]
        if not isinstance(data, Mapping):
            return data
        if not is_encoded_array(data):
            return dict(zip(data, map(named, data.values()), strict=True))
        key = (data["dtype"], *data["shape"], data["base64"])
        if key not in names:
            names[key] = f"{TENSOR_PREFIX}{len(names)}"
            tensors[names[key]] = _values_in(data)
        return {"tensor": names[key]}

    return named(options), tensors


def with_arrays(text: str, tensors: Mapping[str, NDArray[Any]]) -> Any:
    """Parse JSON, and undo `without_arrays`."""

    def restored(data: dict[str, Any]) -> Any:
        is_name = data.keys() == {"tensor"} and isinstance(data["tensor"], str)
        return PerElement(tensors[data["tensor"]].copy(), is_portable=True) if is_name else data

    return json.loads(text, object_hook=restored)
