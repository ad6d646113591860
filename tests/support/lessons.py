"""Counts the times that a step has to go to Python to plan."""

import collections
from unittest import mock

from fusestep.kernels.dispatch import dispatcher


def lessons():
    return mock.patch.object(dispatcher, "SLOW_PATH_CALLS", collections.Counter())
