"""The code that keeps a dispatcher's option table up to date.

The table has one row for each combination of groups that some path has matched.
"""

import operator

import numpy as np

from ..kernels.interface import Dispatcher, PathCounts, hyperparams
from .options import Rate, needs_steps
from .settings import PathSettings, Settings


class Group:
    """The paths that match the same combination of groups, and so share row `number` of the table."""

    def __init__(self, number: int, options: PathSettings) -> None:
        self.number = number
        self.options = options
        self.flags = options.flags
        self.paths: set[str] = set()
        self.is_ema_paused = False  # whether `ema` varies, and is None in this step

    def follow(self, options: PathSettings) -> bool:
        """Take new options, and return whether its paths need another kernel or more state.

        Once a flag is on it stays on, since turning it off would only cost a compilation.
        """
        earlier = self.options
        self.options = options
        self.flags = hyperparams.Flags(*map(operator.or_, options.flags, self.flags))
        has_more = not set(options.slots) <= set(earlier.slots) or any(
            map(operator.gt, options.flags, earlier.flags)
        )
        return has_more or options.given["rounding"] != earlier.given["rounding"]


class OptionRows:
    def __init__(self, dispatcher: Dispatcher, number: int, settings: Settings, counts: PathCounts) -> None:
        """Write the options of the dispatcher's part `number`."""
        self.number = number
        self.settings = settings
        self._dispatcher = dispatcher
        self._table = dispatcher.options(number)
        self._counts = counts
        self._membership = self.settings.membership
        self._groups: dict[tuple[int, ...], Group] = {}
        self.written_lr: Rate | None = None  # None if the rows have to be written in each step
        self._base_lr: float | None = None  # this step's, for the groups that have none of their own
        self.follow_settings()

    def group_for(self, options: PathSettings, path: str) -> Group:
        is_new = options.matches not in self._groups
        if is_new:
            self._groups[options.matches] = Group(self._table.add_group(), options)
        (group := self._groups[options.matches]).paths.add(path)
        if is_new:
            self._write_constants(group)
            if self._base_lr is not None:
                if self._needs_steps:
                    self._counts.catch_up()
                self._write_group(group, self._base_lr, self._counts.steps)
        return group

    @property
    def is_outdated(self) -> bool:
        return self._followed_version != self.settings.version

    def follow_settings(self) -> bool:
        """Apply the options that have been assigned. Return False if they need a new dispatcher."""
        settings = self.settings
        dispatcher = self._dispatcher
        if settings.membership is not self._membership:
            return False
        self._followed_version: int = settings.version
        self._varies = False
        self._needs_steps = False
        self._note(settings.for_groups(()))
        for matches, group in self._groups.items():
            if group.follow(settings.for_groups(matches)):
                for path in group.paths:
                    dispatcher.forget_state(path)
            self._write_constants(group)
        return True

    def write(self, lr: Rate) -> None:
        """Write the options that may differ from the last step's."""
        counts = self._counts
        table = self._table
        values = self.settings.values
        at = self.settings.checks.at
        if self._needs_steps or (type(lr) is not float and needs_steps(lr)):
            counts.catch_up()
        steps = counts.steps
        self._base_lr = base = lr if type(lr) is float else at("lr", lr, steps)
        for group in self._groups.values():
            self._write_group(group, base, steps)
        table.clip_norm = at("clip_norm", values["clip_norm"], steps)
        if callable(values["loss_scale"]):
            counts.write(loss_scale=at("loss_scale", values["loss_scale"], steps))
        self.written_lr = None if callable(lr) or self._varies else lr

    def forget_varying_arrays(self) -> None:
        """Drop the arrays that were for the last step alone. The next `write` asks for them again."""
        for group in self._groups.values():
            for name in hyperparams.OPERANDS.keys() & group.options.varying:
                self._table.note_arrays(group.number, name, None)

    def scheduled_values(self) -> list[float]:
        """Return the values written for this step, or an empty list if no option can vary between steps."""
        if self.written_lr is not None:
            return []
        table = self._table
        groups = self._groups.values()
        values = [table.lr(group.number) for group in groups]
        if varying := [table.rows[group.number] for group in groups if group.options.varying]:
            guards = (table.clip_norm, self._counts.read("loss_scale"))
            values += np.nan_to_num(np.append(varying, guards), posinf=-1, neginf=-1).tolist()
        return values

    def _write_group(self, group: Group, base_lr: float, steps: int) -> None:
        given = group.options.given
        at = self.settings.checks.at
        try:
            rate = base_lr if given["lr"] is None else at("lr", given["lr"], steps)
            if group.options.varying:
                self._write_varying(group, steps)
        except (TypeError, ValueError) as error:
            if not group.options.matches or type(error) not in (TypeError, ValueError):
                raise
            raise type(error)(f"in the groups that match {min(group.paths)!r}: {error}") from error
        self._table.write_lr(group.number, rate)

    def _write_constants(self, group: Group) -> None:
        options = group.options
        self._table.write(
            group.number,
            {name: value for name, value in options.given.items() if name not in options.varying},
        )
        if "ema" not in options.varying:
            self._pause_ema(group, False)
        self._note(options)

    def _write_varying(self, group: Group, steps: int) -> None:
        at = self.settings.checks.at
        given = group.options.given
        values = {name: at(name, given[name], steps) for name in group.options.varying if name in self._table}
        self._table.write(group.number, values)
        if "ema" in values:
            self._pause_ema(group, values["ema"] is None)
        try:
            self._table.check(group.number)
        except ValueError as error:
            raise ValueError(f"with the options for step {steps}: {error}") from None

    def _pause_ema(self, group: Group, is_paused: bool) -> None:
        """No average is made while `ema` is None, since it would keep the weights of that time."""
        if group.is_ema_paused and not is_paused:
            for path in group.paths:
                self._dispatcher.forget_state(path)
        group.is_ema_paused = is_paused

    def _note(self, options: PathSettings) -> None:
        self.written_lr = None
        self._varies |= callable(options.given["lr"]) or bool(options.varying)
        self._needs_steps |= any(needs_steps(options.given[name]) for name in ("lr", *options.varying))
