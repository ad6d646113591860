"""Counts the times that a step has to go to Python to plan."""

import collections
import contextlib
from unittest import mock

from fusestep.kernels.plan.plan import Plan
from fusestep.optim.distributed.exchange import Exchange
from fusestep.optim.planner import Planner

METHODS = [
    ("plans", Plan, "__init__"),
    ("forms", Plan, "_examine"),
    ("exact overlap checks", Plan, "check_overlap"),
    ("adoptions", Planner, "adopt"),
    ("adoptions", Exchange, "adopt"),
]


@contextlib.contextmanager
def lessons():
    counts = collections.Counter()

    def counting(name, method):
        def counted(*arguments, **keywords):
            counts[name] += 1
            return method(*arguments, **keywords)

        return counted

    with contextlib.ExitStack() as stack:
        for name, cls, method in METHODS:
            stack.enter_context(mock.patch.object(cls, method, counting(name, getattr(cls, method))))
        yield counts
