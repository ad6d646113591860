"""Released pickles of adapted classes name `_unmade` in this module."""

from .adapting import unpickle_adapted

_unmade = unpickle_adapted
