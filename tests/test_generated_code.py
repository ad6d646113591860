"""What the loops compile to: vectors on the CPU, and wide loads without spills on three GPU generations."""

import itertools
import re

import pytest
from numba.core.registry import cpu_target

from fusestep import kernels
from fusestep.bench.disassembly import Listing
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


def adamw_with(dtype, state, rounding):
    return Variant(kernels.adamw._algorithm, dtype, dtype, state, ("exp_avg", "exp_avg_sq"), rounding)


@pytest.mark.parametrize(
    ("dtype", "rounding", "most"), [("float32", "nearest", 110), ("bfloat16", "stochastic", 125)]
)
def test_8_bit_adamw_takes_few_instructions_and_three_blocks_fit(dtype, rounding, most):
    require_cuda_compiler()
    from fusestep.bench.inspection import cost

    found = cost(adamw_with(dtype, "8bit", rounding), "sm_90")
    assert (
        cost(adamw_with(dtype, "float32", rounding), "sm_90")["instructions"] < found["instructions"] <= most
    )
    assert found["registers"] <= 80 and found["spill_bytes"] == 0


def test_ptxas_may_fuse_nothing_in_the_8_bit_kernel():
    """It would fuse the weight decay of only some elements, and the emulated GPU cannot show that."""
    require_cuda_compiler()
    from fusestep.bench.inspection import update_ptx

    ptx = update_ptx(adamw_with("float32", "8bit", "nearest"), "sm_90")
    assert set(re.findall(r"\b(?:add|sub|mul)(\S*)\.f32", ptx)) == {".rn"}


def assert_8_bit_kernel_spills_nothing(variant, strided, arch):
    require_cuda_compiler()
    from fusestep.bench.inspection import capability_of, examine
    from fusestep.kernels.backends.cuda.quantized import update_ptx

    found = examine(update_ptx(variant, strided, capability_of(arch)), arch)
    assert found["spill_bytes"] == 0
    assert (found["f64_ops"] > 0) == ("float64" in variant.dtypes)


@pytest.mark.parametrize(("dtype", "rounding"), [("float32", "nearest"), ("bfloat16", "stochastic")])
def test_the_strided_8_bit_kernel_spills_nothing(dtype, rounding):
    assert_8_bit_kernel_spills_nothing(adamw_with(dtype, "8bit", rounding), True, "sm_80")


@pytest.mark.integration
@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("array_dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("dtype", "state"), [("float32", "float32"), ("bfloat16", "float32"), ("float32", "8bit")]
)
def test_arrays_for_options_cause_no_spill(dtype, state, array_dtype, strided):
    require_cuda_compiler()
    from fusestep.bench.inspection import capability_of, examine
    from fusestep.kernels.backends.cuda import loop, quantized

    arrays = tuple((name, array_dtype) for name in ("bounds[0]", "bounds[1]", "lr_scale"))
    variant = adamw_with(dtype, state, "compensated")._replace(flags=Flags(bounded=True), arrays=arrays)
    ptx = (quantized if state == "8bit" else loop).update_ptx(variant, strided, capability_of("sm_90"))
    assert examine(ptx, "sm_90")["spill_bytes"] == 0


@pytest.mark.integration
@pytest.mark.parametrize("name", FACTORS["name"])
def test_no_algorithm_spills_with_8_bit_state(name):
    plain = {"name": name, "param": "bfloat16", "grad": "bfloat16", "state": "8bit", "rounding": "stochastic"}
    fullest = plain | {"param": "float64"} | dict.fromkeys(Flags._fields, True)
    for variant in (variant_of(plain), variant_of(fullest)):
        if variant.quantized_operands:
            assert_8_bit_kernel_spills_nothing(variant, False, "sm_90")
        else:
            assert not variant.narrow_slots


LISTING = """
        /*0000*/                   STG.E.64 desc[UR4][R2.64], R4 ;
.L_x_0:
        /*0010*/                   LDG.E.128 R4, desc[UR4][R2.64] ;
        /*0020*/              @!P0 BRA `(.L_x_1) ;
        /*0030*/                   CALL.REL.NOINC `($__internal_0_slowpath) ;
        /*0040*/                   BRA `(.L_x_2) ;
.L_x_1:
        /*0050*/                   FMUL R4, R4, R8 ;
        /*0060*/                   FMUL R5, R5, R8 ;
        /*0070*/                   FMUL R6, R6, R8 ;
.L_x_2:
        /*0080*/                   STG.E.128 desc[UR4][R2.64], R4 ;
        /*0090*/              @!P1 BRA `(.L_x_3) ;
        /*00a0*/                   FMNMX R4, R4, R9, PT ;
.L_x_3:
        /*00b0*/               @P2 BRA `(.L_x_0) ;
.L_x_4:
        /*00c0*/                   STG.E desc[UR4][R2.64], R4 ;
        /*00d0*/               @P2 BRA `(.L_x_4) ;
        /*00e0*/                   EXIT ;
"""


def test_the_fast_path_avoids_calls_rare_branches_and_other_loops():
    path = [instruction.opcode for instruction in Listing(LISTING).main_loop()]
    assert path == ["STG.E.128", "BRA", "BRA", "LDG.E.128", "BRA", "FMUL", "FMUL", "FMUL"]
    with pytest.raises(ValueError, match="no loop that stores vectors"):
        Listing(LISTING.replace("STG.E.128", "STG.E")).main_loop()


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
