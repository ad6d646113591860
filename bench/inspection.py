"""Report what the CUDA update kernels compile to, read from their PTX and from ptxas."""

import argparse
import importlib.metadata
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from .. import kernels
from ..kernels.api.declare import algorithm_of
from ..kernels.backends.cuda.compiler import toolchain
from ..kernels.codegen.variant import Variant
from ..kernels.definition import Algorithm
from ..kernels.formats.dtypes import FLOATS
from . import report


def find_ptxas() -> str:
    try:
        packaged = [
            file.locate()
            for file in importlib.metadata.files("nvidia-cuda-nvcc") or ()
            if file.stem == "ptxas"
        ]
    except importlib.metadata.PackageNotFoundError:
        packaged = []
    if not (found := packaged[0] if packaged else shutil.which("ptxas")):
        raise ValueError(
            "ptxas is not on the PATH; install the CUDA toolkit, or fusestep's `cuda-tools` extra"
        )
    return str(found)


def examine(ptx: str, arch: str) -> dict[str, int]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        done = subprocess.run(
            [find_ptxas(), "-v", f"-arch={arch}", "kernel.ptx"], cwd=folder, capture_output=True, text=True
        )
    if done.returncode:
        raise ValueError(f"ptxas failed for {arch}: {done.stderr.strip()}")
    opcodes = [opcode.split(".") for opcode in re.findall(r"^\s*(?:@!?%p\d+\s+)?([a-z][\w.]+)\s", ptx, re.M)]
    wide = [{"v4", "f32"}, {"v4", "u32"}, {"v4", "b32"}, {"v2", "f64"}, {"v2", "u64"}, {"v2", "b64"}]
    return {
        "registers": max(map(int, re.findall(r"Used (\d+) registers", done.stderr))),
        "spill_bytes": sum(map(int, re.findall(r"(\d+) bytes spill", done.stderr))),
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


def _row(name: str, dtype: str, arch: str, folder: str | None) -> dict[str, Any]:
    """Return the table row for the variant with the most state, with every buffer in `dtype`."""
    capability = capability_of(arch)
    from ..kernels.backends.cuda.loop import update_ptx

    algorithm = algorithm_of(getattr(kernels, name))
    ptx = update_ptx(Variant(algorithm, dtype, dtype, dtype, fullest_slots(algorithm)), False, capability)
    if folder:
        Path(folder, f"{name}-{dtype}-{arch}.ptx").write_text(ptx)
    return {"algorithm": name, "dtype": dtype, "arch": arch, **examine(ptx, arch)}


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
    report.emit(rows, report.table(rows), arguments.json)
