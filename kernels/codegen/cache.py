"""Compiled kernels on disk, each under a digest of everything that went into it.

A changed input is a different file name, so no entry is ever stale. The cache only saves time: when it
is unreadable, damaged or read-only, kernels are compiled in memory.
"""

import contextlib
import hashlib
import os
import sys
import uuid
from pathlib import Path

import llvmlite
import numba
import numpy as np

_CHECKSUM_BYTES = 32


def _digest_of_library() -> str | None:
    try:
        sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    except OSError:
        return None
    return hashlib.sha256(b"".join(sources)).hexdigest() if sources else None


# Read at import, so that it describes the code that is running and not a later upgrade on disk.
_LIBRARY = _digest_of_library()


def key(*facts: object) -> str:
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
    try:
        content = (_folder() / name).read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: there is no home folder.
        return None
    checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return payload if checksum == hashlib.sha256(name.encode() + payload).digest() else None


def save(name: str, payload: bytes) -> None:
    if _LIBRARY is None:
        return
    with contextlib.suppress(OSError, RuntimeError):
        folder = _folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = folder / f"{name}.{uuid.uuid4().hex}"
        try:
            draft.write_bytes(hashlib.sha256(name.encode() + payload).digest() + payload)
            draft.replace(folder / name)
        finally:
            draft.unlink(missing_ok=True)
