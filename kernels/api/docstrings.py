"""Completes the docstrings of the built-in algorithms, so that shared text is written once.

A kernel function's source has its update, its own options and its paper. The text of the common options is
in `hyperparams.py`, and that of the other arguments which many algorithms have is here.
"""

import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from .. import hyperparams

ARGUMENTS = {
    "param": "The weights: one buffer, or a list of buffers that are stepped together.",
    "grad": "The gradient, in the shape of `param`.",
    "exp_avg": "The first moment `m`, a moving average of the gradient.",
    "exp_avg_sq": "The second moment `v`, a moving average of the squared gradient.",
    "max_exp_avg_sq": "The greatest `v` so far. If it is passed, the step divides by it, as AMSGrad does.",
    "step": "The number of this step, counted from 1: one number, or one for each tensor.",
    "lr": "The learning rate.",
    "betas": "The decay rates of the moving averages: `beta1`, `beta2` and so on.",
    "eps": "A small number that keeps the divisor above 0.",
    "eps_root": "A further epsilon, which is added under the square root.",
    "amsgrad": "Divide by the greatest second moment so far, as AMSGrad does.",
    "nesterov": "Use Nesterov momentum.",
    "carried": "The float64 numbers that the algorithm keeps between steps. `new_state` makes the array.",
    "ema": "A buffer for the moving average of the weights. Start it as a copy of `param`.",
    "residual": 'The int16 buffer that `rounding="compensated"` needs: zeros in the shape of `param`.',
    "stream": "The CUDA stream to queue the step on. The default is the arrays' current stream.",
} | {option.name: option.doc for option in hyperparams.TABLE}
OF_KERNELS = ARGUMENTS | {
    name: f"{ARGUMENTS[name]} It may be a list, with one for each tensor." for name in ("lr", "weight_decay")
}


class Docstring(NamedTuple):
    """The sections of a docstring in Google's style."""

    summary: str
    body: str = ""
    args: Mapping[str, str] = {}
    example: str = ""
    paper: str = ""

    def __str__(self) -> str:
        args = "\n".join(_argument(name, text) for name, text in self.args.items())
        paragraphs = (
            self.summary,
            self.body,
            args and f"Args:\n{args}",
            self.example and f"Example:\n{textwrap.indent(self.example, '    ')}",
            self.paper and f"Paper:\n{textwrap.indent(self.paper, '    ')}",
        )
        return "\n\n".join(filter(None, paragraphs))

    def listing(self, names: Iterable[str], shared: Mapping[str, str]) -> "Docstring":
        """Return the docstring with just these arguments. Those that it lacks take the `shared` text."""
        return self._replace(args={name: self.args.get(name) or shared[name] for name in names})


@functools.cache
def _argument(name: str, text: str) -> str:
    return textwrap.fill(f"{name}: {text}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8)


def parse(text: str) -> Docstring:
    description, *rest = re.split(r"\n\n(Args|Example|Paper):\n", inspect.cleandoc(text))
    sections = {title: textwrap.dedent(section) for title, section in zip(rest[::2], rest[1::2], strict=True)}
    summary, _, body = description.partition("\n\n")
    args = re.findall(r"^(\w+): (.*(?:\n .*)*)", sections.get("Args", ""), re.MULTILINE)
    return Docstring(
        summary,
        body,
        {name: " ".join(words.split()) for name, words in args},
        sections.get("Example", ""),
        sections.get("Paper", ""),
    )


def of_source(kernel: Callable[..., None]) -> Docstring:
    """Return what a kernel function's source says, with a key to the letters that every update uses."""
    parsed = parse(inspect.unwrap(kernel).__doc__)
    return parsed._replace(body=f"{parsed.body}\n\n`p` is a weight, and `g` is its gradient.")


def _example(name: str, declared: Mapping[str, inspect.Parameter]) -> str:
    rates = "".join(f", {rate}={declared['lr'].default}" for rate in ("lr", "base_lr") if rate in declared)
    return (
        ">>> import numpy as np\n"
        ">>> from fusestep import kernels\n"
        '>>> param, grad = np.ones((2, 8, 4), "float32")\n'
        f">>> state = kernels.new_state(kernels.{name}, param)\n"
        f">>> kernels.{name}(param, grad, **state, step=1{rates})"
    )


def complete(kernels: Mapping[str, Callable[..., None]]) -> None:
    """Give each kernel function's docstring all its arguments, and an example."""
    for name, kernel in kernels.items():
        if kernel.__doc__:  # `python -OO` strips docstrings.
            declared = inspect.signature(kernel).parameters
            listed = of_source(kernel).listing(declared, OF_KERNELS)
            kernel.__doc__ = str(listed._replace(example=_example(name, declared)))
