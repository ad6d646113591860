"""What the loops compile to: vectors on the CPU, and wide loads without spills on three GPU generations."""

import itertools
import re

import pytest
from numba.core.registry import cpu_target

from fusestep import kernels
from fusestep.bench.inspection import fullest_slots
from fusestep.kernels.backends.cpu import compiler, loop
from fusestep.kernels.codegen.variant import Variant
from fusestep.kernels.hyperparams import Flags
from support.algorithms import where
from support.devices import require_cuda_compiler
from support.reference import DTYPES

FACTORS = {
    "name": [row.kernel.__name__ for row in where()],
    "param": DTYPES,
    "grad": DTYPES,
    "state": DTYPES,
    "rounding": ("nearest", "stochastic", "compensated"),
    "clips": (False, True),
    "zero_grads": (False, True),
    "l2": (False, True),
    "ema": (False, True),
    "bounded": (False, True),
    "arch": ("sm_75", "sm_80", "sm_90"),
    "strided": (False, True),
}


def pairwise(factors):
    """Few combinations that between them hold every pair of values."""
    values = [[(factor, value) for value in own] for factor, own in enumerate(factors.values())]
    missing = dict.fromkeys(
        pair for one, other in itertools.combinations(values, 2) for pair in itertools.product(one, other)
    )
    while missing:
        chosen = list(next(iter(missing)))
        for own in values:
            if own[0][0] not in dict(chosen):
                chosen.append(
                    max(own, key=lambda v: sum((v, c) in missing or (c, v) in missing for c in chosen))
                )
        for pair in itertools.combinations(sorted(chosen), 2):
            missing.pop(pair, None)
        yield dict(zip(factors, (value for _, value in sorted(chosen)), strict=True))


every_pair = pytest.mark.parametrize(
    "case", list(pairwise(FACTORS)), ids=lambda case: "-".join(map(str, case.values()))
)


def variant_of(case):
    algorithm = getattr(kernels, case["name"])._algorithm
    fields = {field: value for field, value in case.items() if field in Variant._fields}
    flags = Flags(**{field: value for field, value in case.items() if field in Flags._fields})
    return Variant(algorithm, slots=fullest_slots(algorithm), flags=flags, **fields)


@every_pair
def test_cpu_loops_are_vectorised_and_call_nothing(monkeypatch, case):
    monkeypatch.setattr(compiler, "_loaded", {})  # Code from the cache has no IR to read.
    monkeypatch.setattr(compiler.cache, "load", lambda name: None)
    code = loop.update_loop.__wrapped__(variant_of(case)).library.get_llvm_str()
    (body,) = re.findall(r"^define [^\n]*update_run.*?^}", code, re.S | re.M)
    real = "double" if case["param"] == "float64" else "float"
    assert re.search(rf"fmul <(vscale x )?\d+ x {real}>", body), (
        cpu_target.target_context.codegen().magic_tuple()
    )
    assert not re.search(r"call [^@\n]*@(?!llvm\.|sqrtf?\()", body)  # These become instructions.
    assert "float64" in case.values() or "double" not in body


@every_pair
def test_cuda_kernels_assemble_without_spills_or_stray_float64(case):
    require_cuda_compiler()
    from fusestep.bench.inspection import capability_of, examine
    from fusestep.kernels.backends.cuda.loop import update_ptx

    variant = variant_of(case)
    ptx = update_ptx(variant, case["strided"], capability_of(case["arch"]))
    found = examine(ptx, case["arch"])
    assert not re.search(r"\b(div|rem)\.[su]\d", ptx)
    assert found["spill_bytes"] == 0 and (found["wide_loads"] > 0) != case["strided"]
    assert (found["f64_ops"] > 0) == ("float64" in variant.dtypes)


@pytest.mark.parametrize("name", FACTORS["name"])
def test_no_algorithm_spills_in_float32_with_every_slot(name):
    require_cuda_compiler()
    from fusestep.bench.inspection import examine
    from fusestep.kernels.backends.cuda.loop import update_ptx

    variant = variant_of({"name": name} | dict.fromkeys(("param", "grad", "state"), "float32"))
    assert examine(update_ptx(variant, False, (8, 0)), "sm_80")["spill_bytes"] == 0


@pytest.mark.parametrize("arch", FACTORS["arch"])
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_four_blocks_of_bfloat16_adam_fit_on_a_multiprocessor(arch, rounding):
    require_cuda_compiler()
    from fusestep.bench.inspection import capability_of, examine
    from fusestep.kernels.backends.cuda.loop import update_ptx

    variant = Variant(kernels.adam._algorithm, *["bfloat16"] * 3, ("exp_avg", "exp_avg_sq"), rounding)
    found = examine(update_ptx(variant, False, capability_of(arch)), arch)
    assert found["registers"] <= 64 and found["spill_bytes"] == 0


@pytest.mark.parametrize(("dtype", "rounding"), [("float32", "nearest"), ("bfloat16", "stochastic")])
@pytest.mark.parametrize("strided", [False, True])
def test_the_8_bit_cuda_kernel_assembles_without_spills(dtype, rounding, strided):
    require_cuda_compiler()
    from fusestep.bench.inspection import examine
    from fusestep.kernels.backends.cuda.quantized import update_ptx

    variant = Variant(kernels.adam._algorithm, dtype, dtype, "8bit", ("exp_avg", "exp_avg_sq"), rounding)
    found = examine(update_ptx(variant, strided, (8, 0)), "sm_80")
    assert found["spill_bytes"] == found["f64_ops"] == 0


@pytest.mark.parametrize("arch", FACTORS["arch"])
def test_the_small_cuda_kernels_assemble(arch):
    require_cuda_compiler()
    from fusestep.bench.inspection import capability_of, examine
    from fusestep.kernels.backends.cuda import driver, loop

    capability = capability_of(arch)
    texts = [
        loop.decide_ptx(capability),
        *(loop.fill_ptx(getattr(kernels, n)._algorithm, capability) for n in FACTORS["name"]),
    ]
    texts += [
        make(dtype, strided, capability)
        for make in (loop.norm_ptx, loop.clear_ptx)
        for dtype in DTYPES
        for strided in (False, True)
    ]
    assert all(examine(ptx, arch)["spill_bytes"] == 0 for ptx in texts)
    assert driver.assemble(texts[0], capability).startswith(b"\x7fELF")
