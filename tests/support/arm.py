"""Compiles routines and kernels for arm64 on any machine.

`python -m support.arm PYTHON LIBSYSTEM.tbd` checks that macOS exports every symbol that they need.
"""

import importlib
import platform
import re
import struct
import sys
from pathlib import Path
from unittest import mock

import llvmlite.binding as llvm
from numba.core import codegen

from fusestep import kernels
from fusestep.kernels.backends.cpu import compiler, loop, primitives
from fusestep.kernels.codegen.variant import Variant
from fusestep.kernels.compiler import routines
from fusestep.kernels.formats import floats
from fusestep.kernels.hyperparams import Flags

IS_NATIVE = platform.machine().lower() in ("aarch64", "arm64")
LINUX, MACOS = ("aarch64-unknown-linux-gnu", "neoverse-n1"), ("arm64-apple-macosx11.0.0", "apple-m1")
MOMENTS, EVERYTHING = ("exp_avg", "exp_avg_sq"), Flags(*[True] * len(Flags._fields))
ADAM = kernels.adam._algorithm
VARIANTS = {
    "float32": Variant(ADAM, *["float32"] * 3, MOMENTS),
    "float64, every option": Variant(ADAM, *["float64"] * 3, MOMENTS, flags=EVERYTHING, zero_grads=True),
    "all float16": Variant(ADAM, *["float16"] * 3, MOMENTS),
    "float16, compensated": Variant(ADAM, "float16", "float16", "float32", MOMENTS, "compensated"),
    "float16, stochastic": Variant(ADAM, "float16", "float64", "float16", MOMENTS, "stochastic"),
    "all bfloat16, stochastic": Variant(ADAM, *["bfloat16"] * 3, MOMENTS, "stochastic"),
    "bfloat16, compensated": Variant(ADAM, "bfloat16", "bfloat16", "float32", MOMENTS, "compensated"),
    "8-bit state": Variant(ADAM, "bfloat16", "bfloat16", "8bit", MOMENTS, "stochastic"),
    "float16 state of float64": Variant(ADAM, "float64", "float64", "float16", MOMENTS),
    "lion": Variant(kernels.lion._algorithm, *["float32"] * 3, ("exp_avg",)),
}


def machine_for(system):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(system[0]).create_target_machine(
        system[1], opt=3, reloc="pic", codemodel="small"
    )


def compiled(build):
    """Return the library of `build()`, which compiles a function of the CPU back end, without any cache."""
    with (
        mock.patch.object(compiler, "_loaded", {}),
        mock.patch.multiple(compiler.cache, load=mock.DEFAULT, save=mock.DEFAULT) as cache,
    ):
        cache["load"].return_value = None
        return build().library


def cross_compiled(build, machine):
    """Return that function's module, optimised for another machine as Numba would there."""
    modules = []

    def capture(library):
        modules.append(str(library._final_module))
        optimise(library)

    optimise = codegen.CPUCodeLibrary._optimize_final_module
    with (
        mock.patch.object(codegen.CPUCodeLibrary, "_optimize_final_module", capture),
        mock.patch.object(floats, "_converts_float16", return_value=True),
    ):
        compiled(build)
    module = llvm.parse_assembly(modules[-1])
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = True
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return module


def assembly_of(build):
    if IS_NATIVE:
        return compiled(build).get_asm_str()
    return (machine := machine_for(LINUX)).emit_assembly(cross_compiled(build, machine))


def entry_points():
    """Yield every routine that Python calls."""
    package = Path(kernels.__file__).parent
    for path in sorted(package.rglob("*.py")):
        for name in sorted(
            set(re.findall(r"(?<!def )entry_point\(([\w.]+)\)", path.read_text(encoding="utf-8")))
        ):
            parts = path.relative_to(package).with_suffix("").parts
            if "cuda" not in parts:  # No Mac has a CUDA driver.
                yield eval(name, vars(importlib.import_module(".".join((kernels.__name__, *parts)))))


def symbols_in(mach_o):
    """Return the names that a 64-bit Mach-O file defines, and those that it needs."""
    place, defined, needed = 32, set(), set()
    while (command := struct.unpack_from("<6I", mach_o, place))[0] != 2:  # LC_SYMTAB
        place += command[1]
    _, _, table, count, strings, _ = command
    for start, kind, *_, value in struct.iter_unpack("<IBBHQ", mach_o[table : table + 16 * count]):
        name = mach_o[strings + start : mach_o.index(0, strings + start)].decode().removeprefix("_")
        if kind & 1:  # It is external.
            (defined if kind & 0xE or value else needed).add(name)  # A common symbol has only a size.
    return defined, needed


def needed_on_macos():
    """Compile for macOS. Return the functions needed from Python, and those needed from the system."""
    machine, from_python, from_system = machine_for(MACOS), set(), set()
    with (
        mock.patch.object(routines, "_machine", return_value=machine),
        mock.patch.multiple(primitives, _ARCHITECTURE="arm64", DEFAULT_FLOAT_MODE=0),
    ):
        for number, routine in enumerate(set(entry_points())):
            _, _, code = routines._compile(routine, f"entry{number}").partition(b"\n")
            for name in symbols_in(code)[1]:  # Our own objects are named "module:name", and linked by us.
                from_python.add(name[2:]) if name.startswith("C:") else ":" in name or from_system.add(name)
    builds = [lambda own=own: loop.update_loop.__wrapped__(own) for own in VARIANTS.values()]
    builds += [lambda: loop.norm_loop.__wrapped__("float16"), loop.decider.__wrapped__]
    for name in ("adam", "nadam", "radam", "asgd", "adafactor", "schedulefreeadamw"):  # Their powers differ.
        builds.append(lambda name=name: loop.filler.__wrapped__(getattr(kernels, name)._algorithm))
    for build in builds:
        from_system |= symbols_in(machine.emit_object(cross_compiled(build, machine)))[1]
    return from_python, {name for name in from_system if not name.startswith("numba_")}


if __name__ == "__main__":
    python, library = map(Path, sys.argv[1:])
    from_python, from_system = needed_on_macos()
    missing = from_python - symbols_in(python.read_bytes())[0]
    missing |= {name for name in from_system if not re.search(rf"[ \[]_{name}[, \]]", library.read_text())}
    print(f"{len(from_python)} functions of Python's, and from the system {sorted(from_system)}")
    sys.exit(f"macOS lacks {sorted(missing)}" if missing else 0)
