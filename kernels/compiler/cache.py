"""The disk cache of compiled kernels. Each file is named by a digest of everything that went into it.

A changed input gives a different file name, so no file is ever stale. The cache only saves time: when it is
unreadable, damaged or read-only, kernels are compiled in memory.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import re
import sys
import time
import uuid
from pathlib import Path
from types import ModuleType

import llvmlite
import numba
import numpy as np

_CHECKSUM_BYTES = 32
_DAY, _UNUSED_DAYS = 86_400, 30
_OWN_NAME = re.compile(r"[0-9a-f]{40}(\.[0-9a-f]{32})?")  # a cached file, or its temporary one


def _read_sources() -> dict[Path, bytes]:
    """Return the source of every file in `kernels`, since any of them may go into a kernel."""
    try:
        return {path: path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))}
    except OSError:
        return {}


# The sources are read at import, so that they match the running code even after an upgrade on disk.
_SOURCES = _read_sources()
_LIBRARY = hashlib.sha256(b"".join(_SOURCES.values())).hexdigest() if _SOURCES else None


def source_of(module: ModuleType) -> bytes | str:
    return _SOURCES.get(Path(str(module.__file__))) or inspect.getsource(module)


def key(*facts: object) -> str:
    """Return a cached file's name: a digest of `facts`, our sources, library versions and Numba settings."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    versions = (sys.version, numba.__version__, llvmlite.__version__, np.__version__)
    return hashlib.sha256(repr((_LIBRARY, versions, settings, facts)).encode()).hexdigest()[:40]


def _folder() -> Path:
    if chosen := os.environ.get("FUSESTEP_CACHE_DIR"):
        return Path(chosen)
    if shared := os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME"):
        return Path(shared, "fusestep")
    return Path.home() / ".cache" / "fusestep"


def load(name: str) -> bytes | None:
    """Return a cached file's payload, or None if it is missing, unreadable or damaged."""
    try:
        content = (file := _folder() / name).read_bytes()
        with contextlib.suppress(OSError):
            if file.stat().st_mtime < time.time() - _DAY:
                file.touch()  # Many file systems do not record reads.
    except (OSError, RuntimeError):  # A RuntimeError means that there is no home folder.
        return None
    checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return payload if checksum == hashlib.sha256(name.encode() + payload).digest() else None


@functools.cache
def _drop_unused(folder: Path) -> None:
    """Delete the cached files that have long been unused, and leave other programs' files alone.

    This runs once in each process that adds to the folder.
    """
    for file in folder.iterdir():
        with contextlib.suppress(OSError):
            if _OWN_NAME.fullmatch(file.name) and file.stat().st_mtime < time.time() - _UNUSED_DAYS * _DAY:
                file.unlink()


def save(name: str, payload: bytes) -> None:
    if _LIBRARY is None:
        return
    with contextlib.suppress(OSError, RuntimeError):
        folder = _folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _drop_unused(folder)
        draft = folder / f"{name}.{uuid.uuid4().hex}"
        try:
            draft.write_bytes(hashlib.sha256(name.encode() + payload).digest() + payload)
            draft.replace(folder / name)
        finally:
            draft.unlink(missing_ok=True)
