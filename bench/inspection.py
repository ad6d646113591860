"""Report what the CUDA update kernels compile to, read from their PTX, from ptxas and from nvdisasm."""

import argparse
import importlib.metadata
import itertools
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from .. import kernels
from ..kernels.api.declare import algorithm_of
from ..kernels.backends.cuda.compiler import toolchain
from ..kernels.codegen.variant import Variant
from ..kernels.common.work import UPDATE
from ..kernels.definition import Algorithm
from ..kernels.formats.dtypes import FLOATS, ITEMSIZE
from . import disassembly, report

_PACKAGES = {"ptxas": "nvidia-cuda-nvcc", "nvdisasm": "nvidia-cuda-nvdisasm"}
# These are the state's dtype and the rounding for which instructions are counted, by the weights' dtype.
FORMATS = {
    "float32": [("float32", "nearest"), ("8bit", "nearest")],
    "bfloat16": [
        ("float32", "compensated"),
        ("bfloat16", "nearest"),
        ("bfloat16", "stochastic"),
        ("8bit", "stochastic"),
    ],
}


@cache
def find_tool(name: str) -> str:
    try:
        packaged = [
            file.locate() for file in importlib.metadata.files(_PACKAGES[name]) or () if file.stem == name
        ]
    except importlib.metadata.PackageNotFoundError:
        packaged = []
    if not (found := packaged[0] if packaged else shutil.which(name)):
        raise ValueError(
            f"{name} is not on the PATH; install the CUDA toolkit, or fusestep's `cuda-tools` extra"
        )
    return str(found)


def _run(tool: str, *arguments: str, folder: str) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([find_tool(tool), *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise ValueError(f"`{tool} {' '.join(arguments)}` failed: {done.stderr.strip()}")
    return done


def _assemble(ptx: str, arch: str, folder: str) -> dict[str, int]:
    """Write `kernel.cubin` in the folder, and return what ptxas says of its registers."""
    Path(folder, "kernel.ptx").write_text(ptx)
    said = _run("ptxas", "-v", f"-arch={arch}", "kernel.ptx", "-o", "kernel.cubin", folder=folder).stderr
    return {
        "registers": max(map(int, re.findall(r"Used (\d+) registers", said))),
        "spill_bytes": sum(map(int, re.findall(r"(\d+) bytes spill", said))),
    }


def examine(ptx: str, arch: str) -> dict[str, int]:
    with tempfile.TemporaryDirectory() as folder:
        usage = _assemble(ptx, arch, folder)
    opcodes = [opcode.split(".") for opcode in re.findall(r"^\s*(?:@!?%p\d+\s+)?([a-z][\w.]+)\s", ptx, re.M)]
    wide = [{"v4", "f32"}, {"v4", "u32"}, {"v4", "b32"}, {"v2", "f64"}, {"v2", "u64"}, {"v2", "b64"}]
    return {
        **usage,
        "wide_loads": sum(opcode[:2] == ["ld", "global"] and set(opcode[-2:]) in wide for opcode in opcodes),
        "f64_ops": sum("f64" in opcode for opcode in opcodes),
    }


def capability_of(arch: str) -> tuple[int, int]:
    if (capability := divmod(int(arch.removeprefix("sm_")), 10)) not in toolchain()[2]:
        raise ValueError(f"this CUDA toolkit cannot compile for {arch}")
    return capability


def fullest_slots(algorithm: Algorithm) -> tuple[str, ...]:
    """Return every slot that a matrix can have, including the optional ones."""
    return tuple(name for name in algorithm.slots if algorithm.shape_of(name, (2, 2)))


def update_ptx(variant: Variant, arch: str) -> str:
    """Return the update kernel for flat operands."""
    capability = capability_of(arch)
    from ..kernels.backends.cuda import loop, quantized

    make = quantized.update_ptx if variant.quantized_operands else loop.update_ptx
    return make(variant, False, capability)


def cost(variant: Variant, arch: str) -> dict[str, int]:
    """Return the instructions and the bytes that an update takes for each element, and its registers."""
    ptx = update_ptx(variant, arch)
    from ..kernels.backends.cuda.walks import lanes_of

    with tempfile.TemporaryDirectory() as folder:
        usage = _assemble(ptx, arch, folder)
        listing = _run("nvdisasm", "--print-code", "kernel.cubin", folder=folder).stdout
    path = disassembly.Listing(listing).main_loop()
    sizes = [ITEMSIZE[dtype] for dtype in variant.dtypes]
    written = list(itertools.compress(sizes, variant.written(UPDATE)))
    # The stores show how many elements a turn of the loop takes, however the compilers have unrolled it.
    in_vectors = sum(size for size in written if size * lanes_of(variant.dtypes) >= disassembly.VECTOR_BYTES)
    elements = disassembly.vector_bytes_stored(path) / in_vectors
    return {"instructions": round(len(path) / elements), "bytes": sum(sizes) + sum(written), **usage}


def _formats(algorithm: Algorithm, dtype: str, arch: str) -> list[dict[str, Any]]:
    """Return the cost of each usual format, with the optional slots only if there are no others."""
    fullest = fullest_slots(algorithm)
    slots = tuple(name for name in fullest if not algorithm.slots[name].when) or fullest
    rows = []
    for state, rounding in FORMATS.get(dtype, ()):
        variant = Variant(algorithm, dtype, dtype, state, slots, rounding)
        if variant.narrow_slots or state == "float32":
            rows.append({"state": state, "rounding": rounding, **cost(variant, arch)})
    return rows


def _row(name: str, dtype: str, arch: str, folder: str | None) -> dict[str, Any]:
    """Describe the variant with the most state and every buffer in `dtype`, and then the usual formats."""
    algorithm = algorithm_of(getattr(kernels, name))
    ptx = update_ptx(Variant(algorithm, dtype, dtype, dtype, fullest_slots(algorithm)), arch)
    if folder:
        Path(folder, f"{name}-{dtype}-{arch}.ptx").write_text(ptx)
    formats = _formats(algorithm, dtype, arch)
    return {"algorithm": name, "dtype": dtype, "arch": arch, **examine(ptx, arch), "formats": formats}


def _tables(rows: list[dict[str, Any]]) -> str:
    largest = [{column: value for column, value in row.items() if column != "formats"} for row in rows]
    costs = [
        {"algorithm": row["algorithm"], "dtype": row["dtype"], "arch": row["arch"], **found}
        for row in rows
        for found in row["formats"]
    ]
    parts = (
        "Each algorithm's largest variant:",
        report.table(largest),
        "For each element, on the fast path of the main loop. These are counts, not timings:",
        report.table(costs),
    )
    return "\n\n".join(parts)


def main(arguments: argparse.Namespace) -> None:
    if arguments.ptx:
        Path(arguments.ptx).mkdir(parents=True, exist_ok=True)
    wanted = [
        (name, dtype, arch) for name in arguments.algorithm for dtype in FLOATS for arch in arguments.arch
    ]
    rows = [
        _row(*kernel, arguments.ptx)
        for kernel in report.with_progress([(" ".join(kernel), kernel) for kernel in wanted])
    ]
    report.emit(rows, _tables(rows), arguments.json)
