"""Stand-ins for the parts of torch and CuPy that need a GPU: their streams, and products in TF32."""

import contextlib
import sys
import types
import warnings

import numpy as np

TF32_BITS, BFLOAT16_BITS = 10, 7  # of mantissa


def shortened(values, bits):
    """Return a NumPy array as a product with `bits` of mantissa reads it. Only float32 is affected."""
    if bits is None or values.dtype != np.float32:
        return values
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.rint(np.ldexp(fraction, bits + 1)), exponent - bits - 1)


def torch_streams(monkeypatch):
    """Return a list that gets the driver's handle of each stream that torch is switched to."""
    cuda, entered = sys.modules["torch"].cuda, []

    def external(handle, device):
        assert handle, "torch would take an unrelated stream from its pool"
        if handle % 2:
            raise RuntimeError(f"invalid StreamId{handle}")
        return handle

    monkeypatch.setattr(cuda, "ExternalStream", external)
    monkeypatch.setattr(cuda, "default_stream", lambda device: 1)
    monkeypatch.setattr(cuda, "stream", lambda handle: contextlib.nullcontext(entered.append(handle)))
    return entered


def cupy(monkeypatch, has_from_external=True, stream=0, compute_type=1, math_mode=0):
    """Install NumPy as CuPy, and return it. Its `entered` lists the streams that it is switched to."""
    module = types.SimpleNamespace(**vars(np), entered=[])

    def use(handle):
        return contextlib.nullcontext(module.entered.append(handle))

    def from_external(source):
        version, handle = source.__cuda_stream__()
        assert version == 0
        return use(handle)

    def external(handle):
        if has_from_external:
            warnings.warn("ExternalStream is deprecated", DeprecationWarning, stacklevel=2)
        return use(handle)

    class Device(contextlib.nullcontext):
        cublas_handle = 0x1000

    module.ndarray = ()
    module._core = types.SimpleNamespace(get_compute_type={"float32": compute_type}.get)
    module.cuda = types.SimpleNamespace(
        Device=Device,
        Stream=types.SimpleNamespace(**{"from_external": from_external} if has_from_external else {}),
        ExternalStream=external,
        get_current_stream=lambda device: types.SimpleNamespace(ptr=stream),
        cublas=types.SimpleNamespace(getMathMode={Device.cublas_handle: math_mode}.get),
    )
    monkeypatch.setitem(sys.modules, "cupy", module)
    return module
