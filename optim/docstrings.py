"""Completes each built-in class's docstring from its kernel function's, which has the update and paper."""

import inspect
from collections.abc import Mapping
from typing import Any

from ..kernels.interface import declare, docstrings, functions, hyperparams

OF_CLASSES = (
    docstrings.ARGUMENTS
    | {option.name: option.doc for option in map(hyperparams.Hyperparam.for_classes, hyperparams.TABLE)}
    | {
        "lr": "The learning rate. Like most numbers here, it may be a schedule: a function of the step.",
        "groups": 'Other options for some parameters, by pattern, as in `{"*bias": {"weight_decay": 0}}`.',
    }
)


def complete(cls: type) -> None:
    if not cls.__doc__:  # `python -OO` strips docstrings.
        return
    written = docstrings.parse(cls.__doc__)
    kernel = docstrings.of_source(getattr(functions, cls.__name__.lower()))
    declared = inspect.signature(cls).parameters
    example = (
        ">>> import numpy as np\n"
        ">>> from fusestep import optim\n"
        '>>> params, grads = {"w": np.ones((8, 4))}, {"w": np.ones((8, 4))}\n'
        f">>> opt = optim.{cls.__name__}(lr={declared['lr'].default}, clip_norm=1.0)\n"
        ">>> opt.step(params, grads).applied\n"
        "True"
    )
    body = "\n\n".join(filter(None, (written.body, kernel.body)))
    whole = docstrings.Docstring(
        written.summary, body, {**kernel.args, **written.args}, example, kernel.paper
    )
    cls.__doc__ = str(whole.listing(declared, OF_CLASSES))


def add_options(cls: Any, defaults: Mapping[str, Any]) -> None:
    """List the common options that a class takes as `**options`, in its signature and its docstring."""
    signature = declare.spell_out(inspect.signature(cls.__init__), defaults)
    cls.__init__.__signature__ = declare.unannotated(signature)
    if cls.__doc__:
        written = docstrings.parse(cls.__doc__)
        cls.__doc__ = str(written.listing([*written.args, *defaults], OF_CLASSES))
