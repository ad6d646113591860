"""Keeps a plan's rows of options up to date: one for each combination of groups that it has met."""

import math
import weakref
from typing import Any

import numpy as np

from ..kernels.interface import Template, TreePlan, rows
from .options import Rate, needs_steps
from .settings import PathSettings, Settings

_COMMON_CELLS = {
    "weight_decay": rows.WEIGHT_DECAY,
    "clip_value": rows.CLIP_VALUE,
    "ema": rows.EMA_DECAY,
    "bounds": rows.LOW,
}
_ABSENT = {"clip_value": math.inf, "ema": 1.0, "bounds": rows.UNBOUNDED}


class Group:
    """The paths that the same groups match."""

    def __init__(self, number: int, own: PathSettings) -> None:
        self.number, self.own, self.template = number, own, Template()
        self.paths: set[str] = set()

    def follow(self, own: PathSettings) -> bool:
        """Whether its kernels may need more than they have. They never get less: that would compile."""
        given, before, earlier = own.given, self.template, self.own
        self.own, self.template = (
            own,
            Template(
                rounding=given["rounding"],
                clips=before.clips or given["clip_value"] is not None,
                l2=before.l2 or (given["weight_decay"] != 0 and not given["decoupled_weight_decay"]),
                bounded=before.bounded or own.bounds is not None,
            ),
        )
        has_more = not set(own.slots) <= set(earlier.slots) or (own.ema is not None and earlier.ema is None)
        return has_more or self.template != before


class OptionRows:
    def __init__(self, plan: TreePlan, settings: Settings) -> None:
        self._plan: TreePlan = weakref.proxy(plan)  # A cycle would keep freed state until a collection.
        self._settings, algorithm = settings, settings.algorithm
        self._cells = _COMMON_CELLS | rows.first_cells(algorithm)
        self._switches = [
            (1 << k, self._cells[slot.when]) for k, slot in enumerate(algorithm.slots.values()) if slot.when
        ]
        self._groups: dict[tuple[int, ...], Group] = {}
        self.written_lr: Rate | None = None  # None if they have to be written in each step
        self.membership = settings.membership
        self.follow_settings()

    def group_for(self, own: PathSettings) -> Group:
        if own.matches not in self._groups:
            self._groups[own.matches] = group = Group(self._plan.add_group(self._row(own)), own)
            group.follow(own)
            self._note(own)
        return self._groups[own.matches]

    def follow_settings(self) -> list[str]:
        """Returns the paths that need another kernel."""
        settings, plan, outgrown = self._settings, self._plan, list[str]()
        self.version, self._varies, self._needs_steps = settings.version, False, False
        plan.work.guarded = settings.is_guarded
        plan.weigh_gradients(1.0)
        self._note(settings.for_groups(()))
        for matches, group in self._groups.items():
            if group.follow(own := settings.for_groups(matches)):
                outgrown += group.paths
            plan.options[group.number] = self._row(own)
            self._note(own)
        return outgrown

    def write(self, lr: Rate) -> None:
        """Those that may differ from the last step's."""
        plan, values, at = self._plan, self._settings.values, self._settings.checks.at
        if self._needs_steps or (type(lr) is not float and needs_steps(lr)):
            plan.counts.catch_up()
        steps, cells = int(plan.counts.ledger.steps), plan.options.data
        base = lr if type(lr) is float else at("lr", lr, steps)
        for group in self._groups.values():
            given = group.own.given
            try:
                rate = base if given["lr"] is None else at("lr", given["lr"], steps)
                if group.own.varying:
                    self._write_varying(group, cells, steps)
                    rate *= at("lr_scale", given["lr_scale"], steps)
                else:
                    rate *= given["lr_scale"]
            except (TypeError, ValueError) as error:
                if not group.own.matches or type(error) not in (TypeError, ValueError):
                    raise
                raise type(error)(f"in the groups that match {min(group.paths)!r}: {error}") from error
            cells[group.number, rows.LR] = rate
        plan.work.clip_norm = at("clip_norm", values["clip_norm"], steps) or math.inf
        if callable(values["loss_scale"]):
            plan.counts.catch_up()
            plan.counts.ledger.loss_scale = at("loss_scale", values["loss_scale"], steps)
        self.written_lr = None if callable(lr) or self._varies else lr

    def varying_cells(self) -> list[float]:
        """What processes that step together should agree on."""
        if self.written_lr is not None:
            return []
        plan, varying = self._plan, [group.number for group in self._groups.values() if group.own.varying]
        cells: list[float] = plan.options[: plan.work.group_count, rows.LR].tolist()
        if varying:
            guards = (plan.work.clip_norm, plan.counts.ledger.loss_scale)
            cells += np.nan_to_num(np.append(plan.options[varying], guards), posinf=-1, neginf=-1).tolist()
        return cells

    def _write_varying(self, group: Group, cells: Any, steps: int) -> None:
        algorithm, number = self._settings.algorithm, group.number
        for name in group.own.varying:
            if (first := self._cells.get(name)) is not None:
                value = self._settings.checks.at(name, group.own.given[name], steps)
                if name in algorithm.defaults:
                    value = algorithm.as_numbers(name, value)
                elif value is None:
                    value = _ABSENT[name]
                for cell, part in enumerate(value if type(value) is tuple else (value,), first):
                    cells[number, cell] = part
        cells[number, rows.PAUSED] = sum([bit for bit, cell in self._switches if not cells[number, cell]])
        if algorithm.check:
            cells[number, rows.LR] = 1.0
            try:
                algorithm.check(rows.options_in(algorithm, self._plan.options[number].tolist()))
            except ValueError as error:
                raise ValueError(f"with the options for step {steps}: {error}") from None

    def _note(self, own: PathSettings) -> None:
        self.written_lr = None
        self._varies |= callable(own.given["lr"]) or bool(own.varying)
        self._needs_steps |= any(needs_steps(own.given[name]) for name in ("lr", *own.varying))

    def _row(self, own: PathSettings) -> list[float]:
        """Cells that vary are written later."""
        given: dict[str, Any] = own.given | dict.fromkeys(own.varying)
        row = rows.options_row(
            own.options,
            weight_decay=given["weight_decay"] or 0.0,
            decoupled=given["decoupled_weight_decay"],
            maximize=given["maximize"],
            clip_value=given["clip_value"],
            seed=given["seed"],
            ema_decay=self._settings.feature("ema", given),
            bounds=self._settings.feature("bounds", given),
        )
        row[rows.PAUSED] = sum([bit for bit, cell in self._switches if not row[cell]])
        return row
