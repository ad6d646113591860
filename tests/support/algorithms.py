"""The table of built-in algorithms, from which every list of algorithms in the tests is made.

A new algorithm needs a row here and a formula in reference.py.
"""

import dataclasses
import inspect
from collections.abc import Callable

import numpy as np
import pytest

from fusestep import kernels, optim
from fusestep.kernels.api.declare import algorithm_of

from . import reference

# These only choose or fill slots, so a kernel function, which is given its slots, does not take them.
SLOT_OPTIONS = {"amsgrad", "centered", "initial_accumulator_value", "initial_square_avg"}


@dataclasses.dataclass(frozen=True)
class Algorithm:
    cls: type
    kernel: Callable
    reference: Callable
    # The option sets to try, by name, with the one that has the most slots last.
    # Their values are far enough from the defaults to show in a few steps.
    cases: dict[str, dict]
    # It takes sums over a whole tensor, so it cannot step single rows or elements.
    takes_sums: bool = False
    # It works along a matrix's axes, so it can be neither sharded nor complex.
    needs_whole_matrices: bool = False
    # It multiplies matrices, so it refuses vectors and needs temporaries.
    multiplies_matrices: bool = False
    # It applies weight decay in a way that has no cautious form.
    refuses_caution: bool = False
    # Its decay, cautious or not, is not always `lr * weight_decay` of the weight.
    scales_decay: bool = False
    # It has averaged weights of its own, which `averaged` swaps in.
    averages: bool = False
    # It carries a product of earlier steps' options, which its reference takes to be constant.
    remembers_options: bool = False
    # The slots that keep their full precision under 8-bit state.
    exact_slots: tuple[str, ...] = ()
    # It keeps bfloat16 in place of 8-bit state, which would make its steps far longer.
    needs_fine_state: bool = False
    # Its rate enters otherwise than as a factor on the step. Like `takes_sums`, that rules out array scales.
    has_curved_rate: bool = False
    in_torch: bool = False
    # torch keeps one of its scalars in float32, even for float64 parameters.
    torch_rounds: bool = False
    # The values that each option cycles through beside torch's class, if the algorithm is plain.
    torch_changes: dict[str, list] | None = None

    @property
    def name(self):
        return self.cls.__name__

    @property
    def plain(self):
        """Whether its reference is marked `reference.plain`, and so takes the options that all share.

        Tests follow the reference of a plain algorithm through each feature. They give the others
        tensors of many shapes, and compare a run that has a feature with one that has not.
        """
        return hasattr(self.reference, "is_plain")

    @property
    def scales_elements(self):
        """Whether `lr_scale` may be an array."""
        return not (self.takes_sums or self.has_curved_rate)

    def reference_step(self, param, grad, state, count, **options):
        """Return the new parameter and the new state of one tensor."""
        state = dict(state)
        return self.reference(param, grad, state, count, **options), state

    def reference_run(self, tensors, options):
        """Return a reference that keeps the state of that many tensors."""
        if isinstance(self.reference, type):
            return self.reference(tensors, options)
        return reference.EachTensor(self.reference, tensors, options)

    def keywords(self, options):
        """Return the options that the kernel function takes."""
        return {key: value for key, value in options.items() if key not in SLOT_OPTIONS}


ADAM = {"lr": 0.1, "betas": (0.8, 0.7), "eps": 0.02}
RMSPROP = {"lr": 0.1, "alpha": 0.8, "eps": 0.02}

ROWS = [
    Algorithm(
        optim.AdaBound,
        kernels.adabound,
        reference.adabound,
        {
            "adabound": ADAM | {"final_lr": 0.2, "gamma": 0.5, "base_lr": 0.2},
            "amsbound": ADAM | {"gamma": 0.5, "base_lr": 0.05, "amsgrad": True},
        },
    ),
    Algorithm(
        optim.Adadelta,
        kernels.adadelta,
        reference.adadelta,
        {"adadelta": {"lr": 0.7, "rho": 0.8, "eps": 0.02}},
        needs_fine_state=True,
        in_torch=True,
        torch_changes={"rho": [0.9, 0.5], "eps": [1e-6, 1e-2]},
    ),
    Algorithm(
        optim.Adagrad,
        kernels.adagrad,
        reference.adagrad,
        {
            "adagrad": {
                "lr": 0.1,
                "lr_decay": 0.2,
                "initial_accumulator_value": 0.25,
                "eps": 0.02,
                "eps_root": 0.05,
            }
        },
        in_torch=True,
        torch_changes={"lr_decay": [0, 0.5, 0.1]},
    ),
    Algorithm(
        optim.Adam,
        kernels.adam,
        reference.adam,
        {"adam": ADAM | {"eps_root": 0.05}, "amsgrad": ADAM | {"amsgrad": True}},
        in_torch=True,
        torch_changes={
            "weight_decay": [0, 0.3, 0],
            "eps": [1e-8, 0.1, 1e-3],
            "maximize": [False, True, False],
        },
    ),
    Algorithm(
        optim.AdamW,
        kernels.adamw,
        reference.adamw,
        {"adamw": ADAM | {"weight_decay": 0.2}},
        in_torch=True,
        torch_changes={"betas": [(0.9, 0.999), (0.5, 0.9), (0.7, 0.8)], "weight_decay": [0, 0.3, 0.1]},
    ),
    Algorithm(
        optim.Adamax,
        kernels.adamax,
        reference.adamax,
        {"adamax": ADAM},
        in_torch=True,
        torch_changes={"betas": [(0.9, 0.99), (0.5, 0.9)]},
    ),
    Algorithm(
        optim.AdEMAMix,
        kernels.ademamix,
        reference.ademamix,
        {"ademamix": ADAM | {"betas": (0.8, 0.7, 0.9), "alpha": 2, "eps_root": 0.05, "weight_decay": 0.2}},
    ),
    Algorithm(
        optim.ASGD,
        kernels.asgd,
        reference.asgd,
        {"asgd": {"lr": 0.1, "lambd": 0.5, "alpha": 0.5, "t0": 1, "weight_decay": 0.2}},
        averages=True,
        has_curved_rate=True,
        exact_slots=("ax",),
        in_torch=True,
        torch_rounds=True,
    ),
    Algorithm(
        optim.Lion,
        kernels.lion,
        reference.lion,
        # With a round beta1, a blend of 16-bit values can be exactly 0, where the sign depends on rounding.
        {"lion": {"lr": 0.1, "betas": (0.8137, 0.7), "weight_decay": 0.2}},
    ),
    Algorithm(
        optim.NAdam,
        kernels.nadam,
        reference.nadam,
        {"nadam": ADAM | {"momentum_decay": 0.5}},
        remembers_options=True,
        in_torch=True,
        torch_rounds=True,
        torch_changes={"betas": [(0.9, 0.99), (0.5, 0.9), (0.8, 0.9)], "momentum_decay": [4e-3, 0.1]},
    ),
    Algorithm(
        optim.RAdam,
        kernels.radam,
        reference.radam,
        {"radam": ADAM | {"betas": (0.8, 0.99)}},
        in_torch=True,
        torch_changes={"betas": [(0.9, 0.99), (0.5, 0.9)]},
    ),
    Algorithm(
        optim.RMSprop,
        kernels.rmsprop,
        reference.rmsprop,
        {
            "rmsprop": RMSPROP | {"eps_root": 0.05, "initial_square_avg": 0.5},
            "centered": RMSPROP | {"centered": True},
            "rmsprop-momentum": RMSPROP | {"momentum": 0.7},
            "centered-momentum": RMSPROP | {"momentum": 0.7, "centered": True},
        },
        in_torch=True,
        torch_changes={"alpha": [0.9, 0.5, 0.99], "momentum": [0.5, 0, 0.9]},
    ),
    Algorithm(
        optim.Rprop,
        kernels.rprop,
        reference.rprop,
        {"rprop": {"lr": 0.1, "etas": (0.4, 1.5), "step_sizes": (0.03, 0.2)}},
        exact_slots=("step_size",),
        has_curved_rate=True,
        needs_fine_state=True,
        in_torch=True,
    ),
    Algorithm(
        optim.ScheduleFreeAdamW,
        kernels.schedulefreeadamw,
        reference.schedulefreeadamw,
        {
            "schedulefreeadamw": ADAM
            | {"warmup_steps": 3, "r": 0.5, "weight_lr_power": 1, "weight_decay": 0.2}
        },
        averages=True,
        refuses_caution=True,
        exact_slots=("z",),
        has_curved_rate=True,
    ),
    Algorithm(
        optim.SGD,
        kernels.sgd,
        reference.sgd,
        {
            "sgd": {"lr": 0.1},
            "momentum": {"lr": 0.1, "momentum": 0.8, "dampening": 0.3},
            "nesterov": {"lr": 0.1, "momentum": 0.8, "nesterov": True},
        },
        in_torch=True,
        torch_changes={"momentum": [0, 0.9, 0, 0.5], "lr": [0.1, 0.2, 0.05]},
    ),
    Algorithm(
        optim.AdaBelief,
        kernels.adabelief,
        reference.adabelief,
        {"adabelief": ADAM | {"weight_decay": 0.2}, "amsbelief": ADAM | {"amsgrad": True}},
    ),
    Algorithm(
        optim.ADOPT,
        kernels.adopt,
        reference.adopt,
        {"adopt": ADAM | {"eps": 0.5, "clip_exp": 0.5, "weight_decay": 0.2, "decoupled_weight_decay": True}},
        scales_decay=True,
    ),
    Algorithm(
        optim.Adan,
        kernels.adan,
        reference.adan,
        {"adan": ADAM | {"betas": (0.8, 0.6, 0.7), "weight_decay": 0.2}},
        has_curved_rate=True,
        scales_decay=True,
    ),
    Algorithm(
        optim.CautiousAdamW,
        kernels.cautiousadamw,
        reference.cautiousadamw,
        # As with Lion, a round beta1 could make a blend of 16-bit values exactly 0.
        {"cautiousadamw": ADAM | {"betas": (0.8137, 0.7), "weight_decay": 0.2}},
        takes_sums=True,
    ),
    Algorithm(
        optim.StableAdamW,
        kernels.stableadamw,
        reference.stableadamw,
        {"stableadamw": ADAM | {"weight_decay": 0.2}},
        takes_sums=True,
        scales_decay=True,
    ),
    Algorithm(
        optim.LAMB,
        kernels.lamb,
        reference.lamb,
        {"lamb": ADAM | {"eps_root": 0.05, "weight_decay": 0.2}},
        needs_fine_state=True,
        takes_sums=True,
        scales_decay=True,
    ),
    Algorithm(
        optim.LARS,
        kernels.lars,
        reference.lars,
        {
            "lars": {
                "lr": 0.5,
                "momentum": 0.8,
                "nesterov": True,
                "trust_coefficient": 0.1,
                "eps": 3,
                "weight_decay": 0.2,
            }
        },
        takes_sums=True,
    ),
    Algorithm(
        optim.Prodigy,
        kernels.prodigy,
        reference.Prodigy,
        {
            "prodigy": {
                "lr": 0.9,
                "betas": (0.8, 0.7),
                "beta3": 0.6,
                "eps": 0.02,
                "use_bias_correction": True,
                "d0": 0.01,
                "d_coef": 4,
                "growth_rate": 1.5,
                "weight_decay": 0.2,
            }
        },
        takes_sums=True,
        refuses_caution=True,
        exact_slots=("p0",),
    ),
    Algorithm(
        optim.Adafactor,
        kernels.adafactor,
        reference.adafactor,
        {"adafactor": {"lr": 0.5, "beta2_decay": -0.5, "eps": (0.3, 0.9), "d": 1.02, "weight_decay": 0.2}},
        takes_sums=True,
        needs_whole_matrices=True,
        exact_slots=("row_var", "col_var"),
        in_torch=True,
    ),
    Algorithm(
        optim.Muon,
        kernels.muon,
        reference.muon,
        {
            "muon": {
                "lr": 0.1,
                "momentum": 0.8,
                "ns_coefficients": (2, -1.5, 0.5),
                "ns_steps": 3,
                "stack_axes": 0,
                "eps": 50,
                "adjust_lr_fn": "match_rms_adamw",
                "weight_decay": 0.2,
            }
        },
        takes_sums=True,
        needs_whole_matrices=True,
        multiplies_matrices=True,
        needs_fine_state=True,
        in_torch=True,
    ),
]
ALGORITHMS = {row.name: row for row in ROWS}


def where(**traits):
    """Return the rows that have these traits, as in `where(takes_sums=True, averages=False)`."""
    rows = [row for row in ROWS if all(getattr(row, trait) == value for trait, value in traits.items())]
    assert rows, f"no algorithm has {traits}"
    return rows


def cases(**traits):
    """Return the option sets of those rows by name, each as (row, options)."""
    return {key: (row, options) for row in where(**traits) for key, options in row.cases.items()}


def every_algorithm(**traits):
    """Give a test each row with these traits, as `algorithm`."""
    rows = [pytest.param(row, id=row.name) for row in where(**traits)]
    return pytest.mark.parametrize("algorithm", rows)


def every_case(having=None, **traits):
    """Give a test each `algorithm` with these traits and each of its `options` that sets `having`."""
    found = [
        pytest.param(row, options, id=key)
        for key, (row, options) in cases(**traits).items()
        if having is None or having in options
    ]
    return pytest.mark.parametrize(("algorithm", "options"), found)


def carried_for(kernel):
    """Return `carried=` as it might stand part way through a run, if the kernel function requires it."""
    parameter = inspect.signature(kernel).parameters.get("carried")
    if parameter is None or parameter.default is not parameter.empty:
        return {}
    return {"carried": np.resize([0.2, 0.3, 0.0], len(algorithm_of(kernel).carries))}
