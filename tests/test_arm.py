"""The code for arm64. It is cross-compiled, except on an arm64 machine."""

import hashlib
import re

import numpy as np
import pytest

from fusestep import optim
from fusestep.kernels.backends.cpu import loop
from support import arm


@pytest.mark.integration
@pytest.mark.parametrize("name", arm.VARIANTS)
def test_the_loops_use_neon_and_call_nothing(name):
    variant = arm.VARIANTS[name]
    code = arm.assembly_of(lambda: loop.update_loop.__wrapped__(variant))
    lanes = "2d" if variant.param == "float64" else "4s"
    for operation in ("fmul", *(("fsqrt", "fdiv") if variant.squared else ())):
        assert re.search(rf"\b{operation}(\.{lanes}\s|\s+v\d+\.{lanes})", code), operation
    if "float16" in variant.dtypes:
        assert re.search(r"\bfcvtl2?\b", code) and re.search(r"\bfcvtn2?\b", code)
    assert not re.search(r"\bbl\s", code)


@pytest.mark.integration
@pytest.mark.skipif(arm.IS_NATIVE, reason="it cross-compiles")
def test_macos_is_asked_only_for_pythons_api_and_the_standard_c_library():
    from_python, from_system = arm.needed_on_macos()
    assert len(from_python) > 20 and "pow" in from_system
    assert from_system <= {"bzero", "exp2", "memcpy", "memmove", "memset", "pow"}


@pytest.mark.parametrize(
    ("name", "dtype", "options", "digest"),
    [
        ("AdamW", "float32", {"clip_norm": 1, "ema": 0.9}, "447e9de89f2d"),
        ("Lion", "float64", {"bounds": (-1, 1)}, "57311d79e948"),
        ("Adam", "float16", {}, "6e1f62d27efe"),
        ("Adam", "bfloat16", {"state_dtype": "bfloat16", "rounding": "stochastic"}, "07ea4041b974"),
        ("AdamW", "bfloat16", {"state_dtype": "8bit", "accumulate": 2}, "54b06d65023e"),
        ("LAMB", "float32", {}, "4f040e23aef7"),
        ("Adafactor", "float16", {"rounding": "nearest"}, "705dfaed7b25"),
    ],
)
def test_every_system_gives_the_bits_that_were_recorded_on_x86_64_linux(
    set_threads, name, dtype, options, digest
):
    set_threads(2)
    values = (np.arange(5 * 300 * 400) * 7919 % 2003 / 1024 - 1).astype(dtype).reshape(5, 300, 400)
    param, opt = values[0].copy(), getattr(optim, name)(0.01, **options)
    for number, grad in enumerate(values[1:]):
        opt.step(param, np.asfortranarray(grad) if number == 3 else grad)
    assert hashlib.sha256(param.tobytes()).hexdigest()[:12] == digest
