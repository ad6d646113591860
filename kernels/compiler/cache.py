"""The disk cache of compiled kernels. Each file is named by a digest of everything that went into it.

A changed input gives a different file name, so no file is ever stale. The cache only saves time: when it is
unreadable, damaged or read-only, kernels are compiled in memory.

A cached file is run, so nobody else may have written it. On POSIX its owner and mode, and its folder's, show
that. Windows reports neither, so there the checksum is keyed by a secret in the user's profile.
"""

import contextlib
import functools
import hashlib
import hmac
import inspect
import os
import re
import stat
import sys
import time
import uuid
import zipfile
from pathlib import Path
from types import ModuleType

import llvmlite
import numba
import numpy as np

_CHECKSUM_BYTES = 32
_SECRET_BYTES = 32
_DAY = 86_400
_UNUSED_DAYS = 30
_OWN_NAME = re.compile(r"[0-9a-f]{40}(\.[0-9a-f]{32})?")  # a cached file, or its temporary one
# These are the variables of Numba and numba-cuda that change the code that they generate.
_CODE_SETTING = re.compile(
    r"NUMBA_(CPU_.*|OPT|ENABLE_AVX|.*_VECTORIZE|DISABLE_INTEL_SVML|BOUNDSCHECK|LLVM_REFPRUNE_.*|NRT_STATS"
    r"|DEBUG(_JIT|_NRT.*)?|.*DEBUGINFO|ENABLE_PROFILING|EXTEND_VARIABLE_LIFETIMES"
    r"|FORCE_CUDA_CC|CUDA_(DEFAULT_PTX_CC|ENABLE_.*|INCLUDE_PATH|NVRTC_.*))"
)


def _read_sources() -> dict[Path, bytes]:
    """Return the source of every file in `kernels`, since any of them may go into a kernel."""
    folder = Path(__file__).parents[1]
    try:
        if archive := next(filter(Path.is_file, folder.parents), None):
            with zipfile.ZipFile(archive) as zipped:
                names = {archive / name: name for name in sorted(zipped.namelist()) if name.endswith(".py")}
                return {path: zipped.read(name) for path, name in names.items() if folder in path.parents}
        return {path: path.read_bytes() for path in sorted(folder.rglob("*.py"))}
    except (OSError, zipfile.BadZipFile):
        return {}


# The sources are read at import, so that they match the running code even after an upgrade on disk.
_SOURCES = _read_sources()
_LIBRARY = hashlib.sha256(b"".join(_SOURCES.values())).hexdigest() if _SOURCES else None


def source_of(module: ModuleType) -> bytes | str:
    try:
        return _SOURCES.get(Path(str(module.__file__)).with_suffix(".py")) or inspect.getsource(module)
    except OSError:
        raise RuntimeError(
            f"fusestep compiles its kernels from its own source, but this install lacks the .py file of "
            f"{module.__name__}; ship all the .py files of fusestep, and not only the .pyc files"
        ) from None


def key(*facts: object) -> str:
    """Return a cached file's name: a digest of `facts`, our sources, library versions and Numba settings."""
    settings = sorted(item for item in os.environ.items() if _CODE_SETTING.fullmatch(item[0]))
    versions = (sys.version, numba.__version__, llvmlite.__version__, np.__version__)
    return hashlib.sha256(repr((_LIBRARY, versions, settings, facts)).encode()).hexdigest()[:40]


def _folder() -> Path:
    if chosen := os.environ.get("FUSESTEP_CACHE_DIR"):
        return Path(chosen)
    if shared := os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME"):
        return Path(shared, "fusestep")
    return _home_folder()


def _home_folder() -> Path:
    return Path.home() / ".cache" / "fusestep"


def _has_owners() -> bool:
    return hasattr(os, "geteuid")


def _is_trusted(status: os.stat_result) -> bool:
    """Return whether only this user and root can write a file or folder, as far as its status tells."""
    if not _has_owners():
        return True
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _secret() -> bytes:
    """Return this user's secret, making it if need be. A process that loses a race only wastes its files."""
    file = _home_folder() / "secret"
    with contextlib.suppress(FileNotFoundError):
        if len(secret := file.read_bytes()) == _SECRET_BYTES:
            return secret
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    secret = os.urandom(_SECRET_BYTES)
    _write(file, secret)
    return secret


def _checksum(name: str, payload: bytes) -> bytes:
    message = name.encode() + payload
    return hashlib.sha256(message).digest() if _has_owners() else hmac.digest(_secret(), message, "sha256")


def _write(file: Path, content: bytes) -> None:
    draft = file.with_name(f"{file.name}.{uuid.uuid4().hex}")
    try:
        draft.touch(0o644, exist_ok=False)  # Under a lax umask, the usual mode would make it untrusted.
        draft.write_bytes(content)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def load(name: str) -> bytes | None:
    """Return a cached file's payload, or None if it is missing, unreadable, damaged or untrusted."""
    try:
        file = _folder() / name
        if not _is_trusted(file.parent.stat()):
            return None
        with file.open("rb") as opened:
            status = os.fstat(opened.fileno())  # The name may lead to another file by now.
            if not _is_trusted(status):
                return None
            checksum = opened.read(_CHECKSUM_BYTES)
            payload = opened.read()
        with contextlib.suppress(OSError):
            if status.st_mtime < time.time() - _DAY:
                file.touch()  # Many file systems do not record reads.
        return payload if checksum == _checksum(name, payload) else None
    except (OSError, RuntimeError):  # A RuntimeError means that there is no home folder.
        return None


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
        if _is_trusted(folder.stat()):
            _drop_unused(folder)
            _write(folder / name, _checksum(name, payload) + payload)
