"""Keeps a plan's rows of options up to date: one for each combination of groups that it has met."""

import math
import operator
import weakref
from typing import Any

import numpy as np

from ..kernels.interface import Template, TreePlan, hyperparams, rows
from .options import Rate, needs_steps
from .settings import PathSettings, Settings


class Group:
    """The paths that the same groups match."""

    def __init__(self, number: int, own: PathSettings) -> None:
        self.number, self.own, self.template = number, own, Template()
        self.paths: set[str] = set()

    def follow(self, own: PathSettings) -> bool:
        """Whether its kernels may need more than they have. They never get less: that would compile."""
        before, earlier = self.template, self.own
        flags = own.flags._make(map(operator.or_, own.flags, before.flags))
        self.own, self.template = own, Template(rounding=own.given["rounding"], flags=flags)
        has_more = not set(own.slots) <= set(earlier.slots) or own.flags.ema > earlier.flags.ema
        return has_more or self.template != before


class OptionRows:
    def __init__(self, plan: TreePlan, settings: Settings) -> None:
        self._plan: TreePlan = weakref.proxy(plan)  # A cycle would keep freed state until a collection.
        self._settings, algorithm = settings, settings.algorithm
        places = rows.places(algorithm)
        self._places = {name: places[name] for name in algorithm.defaults} | {
            option.for_classes().name: places[option.name]
            for option in hyperparams.offered(hyperparams.CLASS | hyperparams.ROW, algorithm.features)
        }
        self._switches = [
            (1 << k, places[slot.when].first) for k, slot in enumerate(algorithm.slots.values()) if slot.when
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
        row = self._plan.options[number].data
        for name in group.own.varying:
            if place := self._places.get(name):
                place.write(row, self._settings.checks.at(name, group.own.given[name], steps))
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
        row = rows.default_row(self._settings.algorithm)
        for name, place in self._places.items():
            if name != "lr" and name not in own.varying:
                place.write(row, own.given[name])
        row[rows.PAUSED] = sum([bit for bit, cell in self._switches if not row[cell]])
        return row
