"""What a run starts with: its algorithms, format, features, group and tied weight."""

import dataclasses

from fusestep import optim

from ..algorithms import cases
from .model import NEED_ALL_GRADIENTS

SHAPES = {"a": (66, 64), "b": (3, 5), "c": (4, 2)}  # The first is large enough for 8-bit state.
# Each has the parameters' dtype, its options, and the error allowed, as a share of the distance travelled.
FORMATS = {
    "float64": ("float64", {}, 1e-9),
    "float32": ("float32", {}, 1e-3),
    "bfloat16": ("bfloat16", {}, 0.03),
    "float16": ("float16", {}, 0.03),
    "lean": ("bfloat16", {"state_dtype": "bfloat16", "rounding": "stochastic"}, 0.2),
    "8bit": ("float32", {"state_dtype": "8bit"}, 0.3),
}
# A run starts with about half of these, at any of their values.
FEATURES = {
    "accumulate": [2, 3],
    "loss_scale": [8.0, 0.5, optim.DynamicScale(4, interval=2)],
    "clip_norm": [20.0, 1000.0],
    "clip_value": [0.5],
    "clip_tensor_norm": [2.0, 30.0],
    "bounds": [(-0.75, 0.5)],
    "ema": [0.5, 0.9],
    "maximize": [True],
    "skip_nonfinite": [True],
}
GROUPED = "b"
IN_SECOND_PART = "c"
OF_A_GROUP = {"maximize": True, "bounds": (-0.25, 0.625), "clip_tensor_norm": 1.0, "ema": 0.75}


@dataclasses.dataclass(frozen=True)
class Setup:
    case: str
    format: str
    features: dict = dataclasses.field(default_factory=dict)
    is_scheduled: bool = False
    is_cautious: bool = False
    group: dict = dataclasses.field(default_factory=dict)  # the options that differ for GROUPED
    second_case: str | None = None  # the algorithm of IN_SECOND_PART, which makes this a Partition
    tied: str | None = None  # the weight that the model has under two names

    def parts(self):
        """Return each algorithm's row of the table, and its own options."""
        row, options = cases()[self.case]
        if self.is_scheduled:
            options = options | {"lr": optim.schedules.linear(options["lr"], 12, options["lr"] / 2)}
        if self.is_cautious:
            options = options | {"cautious_decay": True}
        return [(row, options), *([cases()[self.second_case]] if self.second_case else [])]

    def part_of(self, key):
        return int(bool(self.second_case) and key == IN_SECOND_PART)

    def group_of(self, key):
        return self.group if key == GROUPED else {}

    def shared_options(self):
        return FORMATS[self.format][1] | self.features


def random_setup(random, case, kind):
    row, options = cases()[case]
    offered = FEATURES.keys() - (NEED_ALL_GRADIENTS if random.random() < 0.3 else set())
    features = {
        name: random.choice(values)
        for name, values in FEATURES.items()
        if random.random() < 0.5 and name in offered
    }
    may_be_cautious = row.cls(**options).decoupled_weight_decay and not row.refuses_caution
    of_a_group = OF_A_GROUP | {name: options[name] / 2 for name in ("lr", "weight_decay") if name in options}
    group = {name: value for name, value in of_a_group.items() if random.random() < 0.4}
    parts = [name for name, (other, _) in cases().items() if other.name not in kind.REFUSED_AS_PARTS]
    return Setup(
        case,
        random.choice([*FORMATS]),
        features,
        is_scheduled=has_rate(row) and random.random() < 0.3,
        is_cautious=may_be_cautious and random.random() < 0.3,
        group=group if random.random() < 0.4 else {},
        second_case=random.choice(parts) if case in parts and random.random() < 0.3 else None,
        tied=random.choice([*SHAPES]) if random.random() < 0.3 else None,
    )


def has_rate(row):
    """Rprop's rate is only where its state starts, and a skipped step may make that early."""
    return row.name != "Rprop"
