"""What a torch class's run has besides its options and each parameter's state.

It is JSON under the key `progress` of the first group, where torch's tools will keep it. The live group has
only the counters, which is enough for a wrapper such as ZeRO that saves the groups and the state itself. A
state dict also says which parameters have accumulated gradients.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...kernels.interface import SUM_SLOT
from ..accumulated import SavedGradients
from ..accumulation import Accumulator
from ..options import DynamicScale, needs_steps
from .param_groups import Group, by_path
from .state import TorchState

PROGRESS = "progress"
COUNTERS = ("steps", "good_steps", "skips_in_a_row", "loss_scale")


class SavedProgress(NamedTuple):
    counters: dict[str, float]
    gradients: SavedGradients
    unstepped: Sequence[Any]  # the parameters that have state with no `step`, and a count of 0


def is_needed(groups: Sequence[Group], accumulator: Accumulator) -> bool:
    """Return whether these options depend on progress. torch's own checkpoints lack the key."""
    settings = accumulator.stepper.settings
    options = {name for part in settings.parts() for name in part.values}
    values = (value for group in groups for name, value in group.items() if name in options)
    has_curve = any(needs_steps(value) or isinstance(value, DynamicScale) for value in values)
    return has_curve or settings.accumulates or bool(accumulator.gradients)


def counters_of(accumulator: Accumulator) -> str:
    """Return the JSON for the live group. It is written in every step, so it never waits for a GPU."""
    now = accumulator.stepper.state.counts.counters
    gradients = accumulator.gradients
    scale = (
        f', "summed_scale": {gradients.loss_scale}'
        if gradients and gradients.calls and gradients.loss_scale
        else ""
    )
    return (
        f'{{"steps": {now.steps}, "good_steps": {now.good_steps}, "skips_in_a_row": {now.skips_in_a_row}, '
        f'"loss_scale": {now.loss_scale}, "accumulated": {accumulator.calls}{scale}}}'
    )


def for_first_group(
    groups: Sequence[Group], state: TorchState, progress: SavedProgress, accumulator: Accumulator
) -> Group:
    """Return the key to save, or nothing if the state alone tells the progress."""
    counts = _counts_in(state)
    is_told = not counts or progress.counters["steps"] == max(counts)
    has_skipped_first = progress.unstepped and progress.counters["skips_in_a_row"]
    if is_told and not (has_skipped_first or PROGRESS in groups[0] or is_needed(groups, accumulator)):
        return {}
    paths = {param: path for path, param in by_path(groups).items()}
    gradients = progress.gradients
    fields: dict[str, Any] = {**progress.counters, "accumulated": gradients.calls}
    fields["summed"] = {paths[param]: gradients.rows.get(param) for param in gradients.arrays}
    if gradients.calls and gradients.loss_scale:
        fields["summed_scale"] = gradients.loss_scale
    if progress.unstepped:
        fields["unstepped"] = [paths[param] for param in progress.unstepped]
    return {PROGRESS: json.dumps(fields)}


def read(groups: Sequence[Group], state: TorchState, was_scaled: bool = True) -> SavedProgress:
    """Return the progress that the groups and the state tell.

    `was_scaled` is whether the run that wrote it had a loss scale. If not, a dynamic one starts afresh.
    """
    fields = json.loads(groups[0].get(PROGRESS, "{}"))
    params = by_path(groups)
    counters = {name: fields[name] for name in COUNTERS if name in fields}
    counters["steps"] = max(counters.get("steps", 0), *_counts_in(state), 0)
    if not was_scaled:
        counters = {
            name: value for name, value in counters.items() if name not in ("loss_scale", "good_steps")
        }
    summed = fields.get("summed", {})
    if lost := [path for path in summed if SUM_SLOT not in state.get(params.get(path), ())]:
        raise ValueError(
            f"the state dict is from within an accumulation, but has no {SUM_SLOT} for {lost[:5]}"
        )
    gradients = SavedGradients(
        fields.get("accumulated", 0),
        {params[path]: state[params[path]][SUM_SLOT] for path in summed},
        {params[path]: rows for path, rows in summed.items() if rows is not None},
        fields.get("summed_scale", None if was_scaled else 1.0),
    )
    unstepped = [params[path] for path in fields.get("unstepped", ()) if path in params]
    return SavedProgress(counters, gradients, unstepped)


def _counts_in(state: TorchState) -> list[float]:
    entries = (entry for entry in state.values() if isinstance(entry, dict))
    return [float(entry["step"]) for entry in entries if entry.get("step") is not None]
