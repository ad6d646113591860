"""Translates a kernel's real PTX to C, one statement for each instruction, and builds it.

Every global access is checked for bounds and alignment. An instruction that is not known is an error.
"""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

DEVICE_OFFSET = 1 << 56  # A device address is a host address plus this, so the CPU cannot use one by mistake.
FAULTS = {1: "misaligned access", 2: "access out of bounds", 3: "divergent barrier"}

OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
LIBRARY = {"sqrt": "sqrt", "abs": "fabs", "min": "fmin", "max": "fmax", "fma": "fma"}
TO_INTEGRAL = {"rzi": "trunc", "rni": "rint", "rmi": "floor", "rpi": "ceil"}


def c_type(kind):
    return "u8" if kind == "pred" else "u" + kind[1:] if kind[0] == "b" else kind


def bits(kind):
    return int(c_type(kind)[1:])


def parts(operand):
    return [part.strip() for part in operand.strip("{}()").split(",")]


class Function:
    """One `.entry` or `.func`. Registers and parameters are all cells of the array `r`."""

    def __init__(self, parameters, shared):
        self.cells = {name: index for index, name in enumerate(parameters)}
        self.shared, self.barriers = shared, 0

    def cell(self, name):
        return f"r[{self.cells.setdefault(name, len(self.cells))}]"

    def read(self, operand, kind):
        kind = c_type(kind)
        if known := {"%tid.x": "thread", "%ctaid.x": "block", "%ntid.x": "block_size", **self.shared}.get(
            operand
        ):
            return f"({kind}){known}"
        if re.fullmatch(r"0[fd][0-9A-F]+", operand):
            return f"(Register){{.u64 = 0x{operand[2:]}ULL}}.{kind}"
        if re.fullmatch(r"-?(0x)?[0-9A-F]+U?", operand):
            return f"({kind}){int(operand.rstrip('U'), 0) % 2**64}ULL"
        if not re.fullmatch(r"%(temp|[a-z]+\d+)", operand):
            raise NotImplementedError(operand)
        return f"{self.cell(operand)}.{kind}"

    def write(self, operand, kind, value):
        kind = c_type(kind)
        if kind[0] == "f":
            return f"{self.cell(operand)}.{kind} = {value};"
        return (
            f"{self.cell(operand)}.u64 = ({kind})({value});"  # Extended, as a load into a wider register is.
        )

    def translate(self, body):
        body = re.sub(r"^\s*[{}]\s*$", "", body, flags=re.M)
        lines = []
        for statement in re.sub(r"(\$\w+):", r"\1:;", body).split(";"):
            statement = " ".join(statement.split())
            if statement.endswith(":"):
                lines.append(statement + ";")
            elif statement and not statement.startswith((".reg", ".param", ".pragma", ".shared")):
                negated, guard, opcode, rest = re.fullmatch(
                    r"(?:@(!?)(%\w+) )?(\S+) ?(.*)", statement
                ).groups()
                operands = [operand.strip() for operand in re.findall(r" ?(\{.*?\}|\(.*?\)|[^,]+)", rest)]
                name, *modifiers = opcode.split(".")
                try:
                    code = getattr(self, f"do_{name}", self.arithmetic)(name, modifiers, *operands)
                except (KeyError, TypeError, ValueError) as error:
                    raise NotImplementedError(statement) from error
                lines.append(f"if ({negated}{self.read(guard, 'pred')}) {{ {code} }}" if guard else code)
        return "\n".join(lines)

    def do_ret(self, name, modifiers):
        return "return FINISHED;"

    def do_bra(self, name, modifiers, label):
        return f"goto {label};"

    def do_bar(self, name, modifiers, number):
        self.barriers += 1
        return f"return {self.barriers}; case {self.barriers}:;"

    def do_shfl(self, name, modifiers, targets, source, bits_apart, clamp, members):
        """As two barriers of the whole block, which is stricter than a GPU."""
        if modifiers != ["sync", "bfly", "b32"]:
            raise ValueError(modifiers)
        theirs = f"shuffled[thread ^ {self.read(bits_apart, 'u32')}]"
        give, take = (
            f"shuffled[thread] = {self.read(source, 'u32')};",
            self.write(targets.partition("|")[0], "u32", theirs),
        )
        return " ".join(f"{code} {self.do_bar(name, (), 0)}" for code in (give, take))

    def do_call(self, name, modifiers, result, callee, arguments):
        given = ", ".join(self.cell(argument) for argument in ["unused", *parts(arguments)])
        target = self.cell(parts(result)[0])
        return f"{{ Register own[REGISTERS] = {{{given}}}; {callee}(own); {target} = own[0]; }}"

    def place(self, modifiers, address, count):
        kind = c_type(modifiers[-1])
        (space,) = [modifier for modifier in modifiers[:-1] if modifier not in ("v2", "v4")] or ["global"]
        base, _, offset = address.strip("[]").partition("+")
        if space == "param":
            return f"{kind} *p = (void *)((u8 *)&{self.cell(base)} + {offset or 0});"
        finder = {"global": "in_global", "shared": "in_shared"}[space]
        return f"{kind} *p = {finder}({self.read(base, 'u64')} + {offset or 0}, {count * bits(kind) // 8});"

    def do_ld(self, name, modifiers, targets, address):
        loads = [self.write(target, modifiers[-1], f"p[{k}]") for k, target in enumerate(parts(targets))]
        return f"{{ {self.place(modifiers, address, len(loads))} {' '.join(loads)} }}"

    def do_st(self, name, modifiers, address, sources):
        stores = [f"p[{k}] = {self.read(source, modifiers[-1])};" for k, source in enumerate(parts(sources))]
        return f"{{ {self.place(modifiers, address, len(stores))} {' '.join(stores)} }}"

    def do_mov(self, name, modifiers, target, source):
        (kind,) = modifiers
        half = f"u{bits(kind) // 2}"
        if source.startswith("{"):
            low, high = (self.read(part, half) for part in parts(source))
            return self.write(target, kind, f"{low} | (u64){high} << {bits(half)}")
        if target.startswith("{"):
            halves = zip(parts(target), (0, bits(half)), strict=True)
            return " ".join(
                self.write(part, half, f"{self.read(source, kind)} >> {shift}") for part, shift in halves
            )
        return self.write(target, kind, self.read(source, kind) + (" & 1" if kind == "pred" else ""))

    def do_cvta(self, name, modifiers, target, source):
        if modifiers[-2:] != ["global", "u64"]:
            raise ValueError(modifiers)
        return self.write(target, "u64", self.read(source, "u64"))

    def do_cvt(self, name, modifiers, target, source):
        *mode, to, of = modifiers
        value = self.read(source, of)
        if mode not in ([], ["rn"]):
            (rounding,) = mode
            value = f"__builtin_{TO_INTEGRAL[rounding]}({value})"
        return self.write(target, to, value)

    def do_setp(self, name, modifiers, target, *sources):
        test, kind = modifiers
        a, b = (self.read(source, kind) for source in sources)
        unordered = f"({a} != {a} || {b} != {b})" if kind[0] == "f" else "0"
        if test in ("nan", "num"):
            return self.write(target, "pred", unordered if test == "nan" else f"!{unordered}")
        either = {"": f"!{unordered} &&", "u": f"{unordered} ||"}[test[2:]]
        return self.write(target, "pred", f"{either} {a} {COMPARISONS[test[:2]]} {b}")

    def do_selp(self, name, modifiers, target, yes, no, test):
        (kind,) = modifiers
        return self.write(
            target, kind, f"{self.read(test, 'pred')} ? {self.read(yes, kind)} : {self.read(no, kind)}"
        )

    def do_shl(self, name, modifiers, target, source, amount):
        (kind,) = modifiers
        value, amount = f"({kind[0].replace('b', 'u')}64){self.read(source, kind)}", self.read(amount, "u32")
        too_far = f"{value} >> 63" if kind[0] == "s" else "0"
        shifted = f"{value} {'<<' if name == 'shl' else '>>'} {amount}"
        return self.write(target, kind, f"{amount} < {bits(kind)} ? {shifted} : {too_far}")

    do_shr = do_shl

    def do_prmt(self, name, modifiers, target, *sources):
        (kind,) = modifiers
        return self.write(target, kind, f"permute_bytes({', '.join(self.read(s, kind) for s in sources)})")

    def do_bfi(self, name, modifiers, target, field, base, start, length):
        (kind,) = modifiers
        mask = f"{((1 << int(length)) - 1 << int(start)) % 2**64}ULL"
        inserted = f"((u64){self.read(field, kind)} << {start} & {mask})"
        return self.write(target, kind, f"{inserted} | ({self.read(base, kind)} & ~{mask})")

    def arithmetic(self, name, modifiers, target, *sources):
        *mode, kind = modifiers
        a, *rest = values = [self.read(source, kind) for source in sources]
        if kind[0] == "f":
            # pow refines its approximate reciprocal, so an exact one serves.
            if mode not in ([], ["rn"]) and (name, *mode) != ("rcp", "approx", "ftz"):
                raise ValueError(mode)
            suffix = "f" if kind == "f32" else ""
            if name in LIBRARY:
                return self.write(target, kind, f"__builtin_{LIBRARY[name]}{suffix}({', '.join(values)})")
            if name == "copysign":
                return self.write(target, kind, f"__builtin_copysign{suffix}({rest[0]}, {a})")
        elif name in ("mul", "mad"):
            (half,) = mode
            if (name, half, kind) == ("mul", "hi", "u64"):
                return self.write(target, kind, f"(unsigned __int128){a} * {rest[0]} >> 64")
            result = {"lo": kind, "wide": f"{kind[0]}{2 * bits(kind)}"}[half]
            addend = self.read(sources[2], result) if name == "mad" else "0"
            return self.write(target, result, f"(u64){a} * (u64){rest[0]} + {addend}")
        elif mode:
            raise ValueError(mode)
        elif name in ("min", "max"):
            return self.write(
                target, kind, f"{a} {'<' if name == 'min' else '>'} {rest[0]} ? {a} : {rest[0]}"
            )
        if not rest:
            return self.write(
                target, kind, {"neg": "-", "rcp": "1 / ", "not": "!" if kind == "pred" else "~"}[name] + a
            )
        return self.write(target, kind, f"{a} {OPERATORS[name]} {rest[0]}")


def to_c(ptx):
    """The source, and how many arguments the kernel takes."""
    ptx = re.sub(r"//.*", "", ptx)
    shared, shared_bytes = {}, 0
    for name, size in re.findall(r"\.shared .*? ([\w$]+)\[(\d+)\]", ptx):
        shared[name], shared_bytes = str(shared_bytes), shared_bytes + -(-int(size) // 16) * 16
    helpers, registers = [], 1
    for kind, header, body in re.findall(
        r"^(?:\.visible )?\.(entry|func)([^;{]*)^\{(.*?)^\}\s*?(?=\Z|^\.)", ptx, re.S | re.M
    ):
        parameters = re.findall(r"\.param \.\w+ ([\w$]+)", header)
        function = Function(parameters, shared)
        code = function.translate(body)
        registers = max(registers, len(function.cells))
        if kind == "entry":
            count = len(parameters)
            entry = f"switch (barrier) {{ case 0: __builtin_memcpy(r, arguments, {8 * count});\n{code}\n}}"
        else:
            name = re.search(r"\) (\w+)\(", header)[1]
            helpers.append(f"static int {name}(Register *r) {{\n{code}\n}}")
    sizes = {"REGISTERS": registers, "SHARED_BYTES": shared_bytes, "DEVICE_OFFSET": f"{DEVICE_OFFSET}ULL"}
    source = [f"#define {name} {value}" for name, value in sizes.items()]
    source += [Path(__file__).with_name("ptx_runtime.c").read_text(), *helpers]
    source.append(f"static int resume(Register *r, u64 thread, int barrier) {{\n{entry}\nreturn FINISHED; }}")
    return "\n".join(source), count


def build_library(source, *flags):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library.so")
        command = ["cc", "-shared", "-fPIC", *flags, "-xc", "-", "-o", library, "-lm"]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(library)


class Kernel:
    def __init__(self, ptx):
        source, self.argument_count = to_c(ptx)
        self._name = re.search(r"\.entry\s+([\w$]+)", ptx)[1]
        self._launch = build_library(source, "-O0", "-fwrapv", "-ffp-contract=off").launch
        self._launch.argtypes = [ctypes.c_uint64] * 7

    def run(self, arguments, blocks, threads, ranges, backwards):
        """Returns what went wrong and at which address, if anything."""
        where = ctypes.c_uint64()
        memory = (ranges.ctypes.data, len(ranges))
        fault = self._launch(
            ctypes.addressof(arguments), blocks, threads, *memory, backwards, ctypes.addressof(where)
        )
        call = f"{self._name}({', '.join(map(hex, arguments))})"
        return (f"{FAULTS[fault]} at {where.value:#x} in {call}", where.value) if fault else None
