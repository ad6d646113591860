"""Writes the reference page and the torch classes' type stub, from the docstrings and the signatures.

Run `python docs/generate.py` after changing either. With `--check` it writes nothing, and fails if a file is
out of date. It needs torch 2.13, whose classes give ours the order of their arguments.
"""

import argparse
import ast
import inspect
import re
import sys
import textwrap
from pathlib import Path

from fusestep import kernels, optim
from fusestep.kernels.api import docstrings
from fusestep.kernels.common.result import StepResult
from fusestep.optim import classes, torch as drop_in
from fusestep.optim.docstrings import OF_CLASSES
from fusestep.optim.torch.arguments import TORCH_ARGUMENTS
from fusestep.optim.torch.optimizer import TorchOptimizer
from fusestep.optim.torch.schedule_free import ScheduleFree
from fusestep.optim.torch.sharing import Shareable

ROOT = Path(__file__).parents[1]
ALGORITHMS = sorted(classes.__all__, key=str.lower)
COMMON_OF_CLASSES = {
    name: own.default
    for name, own in inspect.signature(optim.SGD).parameters.items()
    if name in optim.options.Common.__annotations__
}
COMMON_OF_KERNELS = {
    name: own.default
    for name, own in inspect.signature(kernels.sgd).parameters.items()
    if name in kernels.api.declare.Common.__annotations__
}


def literal(value):
    return "..." if value is ... else repr(value).replace("'", '"')


def arguments_of(signature, spell, left_out=()):
    """Return the arguments as source text, each written by `spell`, with a `*` before the keywords."""
    kept = [own for own in signature.parameters.values() if own.name not in left_out]
    found = [("**" if own.kind is own.VAR_KEYWORD else "") + spell(own) for own in kept]
    keywords = [place for place, own in enumerate(kept) if own.kind is own.KEYWORD_ONLY]
    return [*found[: keywords[0]], "*", *found[keywords[0] :]] if keywords else found


def wrapped(start, arguments, end, indent):
    """Join arguments into lines, breaking only between them."""
    text = start + ", ".join(own.replace(" ", "\0") for own in arguments) + end.replace(" ", "\0")
    lines = textwrap.fill(text, 110, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return lines.replace("\0", " ")


def call(name, value, common=()):
    """Return how `value` is called, with `...` for the common options that have their usual default."""
    signature = inspect.signature(value)
    usual = [
        key
        for key in common
        if key in signature.parameters and signature.parameters[key].default == common[key]
    ]

    def spell(own):
        return own.name if own.default is own.empty else f"{own.name}={literal(own.default)}"

    return wrapped(
        f"{name}(", arguments_of(signature, spell, ["self", *usual]) + ["..."] * bool(usual), ")", "    "
    )


def fenced(code, language="text"):
    return f"```{language}\n{code}\n```"


def table(texts, defaults=None):
    if not texts:
        return ""
    if defaults:
        rows = [f"| `{name}` | `{literal(defaults[name])}` | {text} |" for name, text in texts.items()]
        return "\n".join(["| Option | Default | Meaning |", "|---|---|---|", *rows])
    return "\n".join(["| Argument | Meaning |", "|---|---|", *(f"| `{k}` | {v} |" for k, v in texts.items())])


def prose(body):
    return [fenced(textwrap.dedent(own)) if own.startswith("    ") else own for own in body.split("\n\n")]


def entry(name, value, level="###", common=()):
    own = docstrings.parse(value.__doc__)
    is_called = callable(value) and value not in (optim.Optimizer, StepResult, TorchOptimizer)
    return [
        f"{level} `{name}`",
        is_called and fenced(call(name, value, common)),
        own.summary,
        *prose(own.body),
        table({key: text for key, text in own.args.items() if key not in common}),
        own.example and fenced(own.example, "pycon"),
    ]


def members(prefix, cls):
    found = []
    for name, value in vars(cls).items():
        if not name.startswith("_") and (callable(value) or isinstance(value, property)) and value.__doc__:
            own = docstrings.parse(value.__doc__)
            title = " ".join(call(name, value).split()) if callable(value) else name
            text = " ".join(f"{own.summary} {own.body}".split())
            if not callable(value):  # A property reads as a noun.
                text = re.sub(r"^Return (\w)", lambda start: start[1].upper(), text)
            found.append(f"- **`{prefix}.{title}`**: {text}")
            found += [f"  - `{key}`: {text}" for key, text in own.args.items()]
    return "\n".join(found)


def algorithm(name):
    cls, kernel = getattr(optim, name), getattr(kernels, name.lower())
    own, of_kernel = docstrings.parse(cls.__doc__), docstrings.parse(kernel.__doc__)
    shared = {*COMMON_OF_CLASSES, *COMMON_OF_KERNELS, "param", "grad", "step"}
    options = {
        key: text
        for key, text in own.args.items()
        if key not in shared and (key, text) != ("lr", OF_CLASSES["lr"])
    }
    state = {key: text for key, text in of_kernel.args.items() if key not in {*shared, *own.args}}
    calls = (
        call(f"optim.{name}", cls, COMMON_OF_CLASSES),
        call(f"kernels.{name.lower()}", kernel, COMMON_OF_KERNELS),
    )
    body = prose(own.body.rpartition("\n\n")[0].replace("The update is:", ""))
    return [
        f"### {name}",
        fenced("\n".join(calls)),
        own.summary,
        *body,
        table(options | state),
        members("opt", cls),
        own.paper,
    ]


def reference():
    others = sorted(set(kernels.__all__) - {name.lower() for name in ALGORITHMS} - {"jit"}, key=str.lower)
    parts = [
        "# Reference",
        "<!-- Written by docs/generate.py. Edit the docstrings, not this page. -->",
        "This is everything public, as `help()` shows it: [optimizer classes](#optimizer-classes),\n"
        "[kernel functions](#kernel-functions), [torch classes](#torch-classes),\n"
        "[each algorithm](#algorithms), [schedules](#schedules) and [porting](#porting).",
        "## Optimizer classes",
        "`fusestep.optim` has a class for each [algorithm](#algorithms). It keeps the state for you.",
        fenced(docstrings.parse(optim.AdamW.__doc__).example, "pycon"),
        "### Options of every class",
        "Any number but `seed` may be a [schedule](#schedules). Some algorithms have other defaults.",
        table({name: OF_CLASSES[name] for name in COMMON_OF_CLASSES}, COMMON_OF_CLASSES),
        *entry("optim.Optimizer", optim.Optimizer),
        members("opt", optim.Optimizer),
        *entry("StepResult", StepResult),
        members("result", StepResult),
    ]
    for name in sorted(set(optim.__all__) - {*ALGORITHMS, "Optimizer", "compat", "schedules"}):
        value = getattr(optim, name)
        parts += [
            *entry(f"optim.{name}", value, common=COMMON_OF_CLASSES if name == "Partition" else ()),
            members("opt", value),
        ]
    parts += [
        "## Kernel functions",
        "`fusestep.kernels` has a function for each [algorithm](#algorithms). It updates the buffers\n"
        "that you pass, and keeps nothing. It returns a `StepResult` if `clip_norm` or `skip_nonfinite`\n"
        "is on, and otherwise None.",
        fenced(docstrings.parse(kernels.adamw.__doc__).example, "pycon"),
        "### Arguments of every kernel function",
        table({name: docstrings.OF_KERNELS[name] for name in ("param", "grad", "step", "lr")}),
        table({name: docstrings.OF_KERNELS[name] for name in COMMON_OF_KERNELS}, COMMON_OF_KERNELS),
        *entry("kernels.jit", kernels.jit),
        *(part for name in others for part in entry(f"kernels.{name}", getattr(kernels, name))),
        "## Torch classes",
        "`fusestep.optim.torch` has a `torch.optim.Optimizer` for each [algorithm](#algorithms). Where\n"
        "torch has a class of that name, ours takes its arguments in its order. It also takes the\n"
        "algorithm's other options and the [common ones](#options-of-every-class), except `groups`.",
        fenced(docstrings.parse(drop_in.AdamW.__doc__).example, "pycon"),
        table(TORCH_ARGUMENTS),
        "They add these members to torch's. `eval` and `train` are on `ScheduleFreeAdamW` only, and "
        "`share_memory` is on `Adagrad`.",
        "- **`opt.result`**: The last step's [`StepResult`](#stepresult).\n"
        + "\n".join(members("opt", cls) for cls in (TorchOptimizer, ScheduleFree, Shareable)),
        *entry("optim.torch.Partition", drop_in.Partition, common=COMMON_OF_CLASSES),
        members("opt", drop_in.Partition),
        *entry("optim.torch.adapt", drop_in.adapt),
        "## Algorithms",
        "Each entry shows the class and the kernel function, with `...` for the common options. Its table\n"
        "has the options, and then the state. In the updates, `p` is a weight and `g` is its gradient.",
        *(part for name in ALGORITHMS for part in algorithm(name)),
    ]
    for title, module in (("Schedules", optim.schedules), ("Porting", optim.compat)):
        parts += [f"## {title}", module.__doc__.strip()]
        for name in module.__all__:
            parts += entry(f"{module.__name__.removeprefix('fusestep.')}.{name}", getattr(module, name))
    return "\n\n".join(filter(None, parts)) + "\n"


def declared_types(file, *names):
    """Return the annotation of each field or constructor argument of these classes, as it is written."""
    found = {}
    for cls in ast.parse((ROOT / file).read_text()).body:
        for node in ast.walk(cls) if getattr(cls, "name", None) in names else ():
            if isinstance(node, ast.arg | ast.AnnAssign) and node.annotation:
                found[node.arg if isinstance(node, ast.arg) else node.target.id] = ast.unparse(
                    node.annotation
                )
    return {name: re.sub(r"\b(Rate|Betas)\b", r"_\1", text) for name, text in found.items()}


STUB_HEADER = """\
# Written by docs/generate.py, so that editors and type checkers see each class's arguments.
# fmt: off
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from torch import Tensor

from ..options import DynamicScale
from .adapting import adapt as adapt
from .optimizer import TorchOptimizer
from .partition import Partition as Partition
from .schedule_free import ScheduleFree
from .sharing import Shareable

_Params: TypeAlias = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
_Rate: TypeAlias = float | Tensor | Callable[[int], float]
_Betas: TypeAlias = Sequence[_Rate] | Callable[[int], Sequence[float]]
"""


def stub_of(name):
    cls, types = getattr(drop_in, name), dict.fromkeys(TORCH_ARGUMENTS, "bool | None") | {"params": "_Params"}
    types |= declared_types("optim/options.py", "OfAnyPartition", "Common") | declared_types(
        "optim/classes.py", name
    )

    def spell(own):
        default = "..." if own.default == float("inf") else literal(own.default)
        return f"{own.name}: {types[own.name]}" + ("" if own.default is own.empty else f" = {default}")

    arguments = wrapped(" " * 8, ["self", *arguments_of(inspect.signature(cls), spell)], ",", " " * 8)
    summary = docstrings.parse(cls.__doc__).summary
    header = f'class {name}({cls.__base__.__name__}):\n    """{summary}"""'
    return f"{header}\n    def __init__(\n{arguments}\n    ) -> None: ...\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    only_checks = parser.parse_args().check
    stub = "\n".join([STUB_HEADER, *map(stub_of, ALGORITHMS)])
    for file, text in (("docs/reference.md", reference()), ("optim/torch/__init__.pyi", stub)):
        if not only_checks:
            (ROOT / file).write_text(text, encoding="utf-8")
        elif (ROOT / file).read_text(encoding="utf-8") != text:
            sys.exit(f"{file} is out of date; run python docs/generate.py")


if __name__ == "__main__":
    main()
