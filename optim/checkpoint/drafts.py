"""Atomic replacement of a file through a temporary draft, and removal of killed writers' drafts."""

import contextlib
import errno
import os
import socket
import stat
import sys
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

File = str | os.PathLike[str]
# Only this machine's drafts are removed, since a shared file system may not share its locks.
_PREFIX = f".fusestep-{zlib.crc32(socket.gethostname().encode()):08x}-"


def _lock(draft: BinaryIO) -> bool:
    """Try to lock a draft for as long as it is open, and return whether that worked.

    Windows needs no lock, since an open file cannot be deleted there.
    """
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(draft, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True


def _clear_abandoned(folder: Path) -> None:
    for path in folder.glob(f"{_PREFIX}*.tmp"):
        with contextlib.suppress(OSError):
            with path.open("r+b") as draft:
                # An empty draft may belong to a writer that is about to lock it.
                is_abandoned = _lock(draft) and path.stat().st_size > 0
            if is_abandoned:
                path.unlink()


def _checked_target(file: File) -> tuple[Path, int | None]:
    """Return the real path of `file`, so that a symlink stays one, and its mode if it exists."""
    try:
        mode = os.stat(file).st_mode
    except FileNotFoundError:
        if os.path.basename(file) in ("", ".", ".."):
            raise
        return Path(os.path.realpath(file)), None
    if not stat.S_ISREG(mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "not a regular file")
    return Path(os.path.realpath(file)), stat.S_IMODE(mode)


@contextlib.contextmanager
def replacing(file: File) -> Iterator[BinaryIO]:
    """Yield a draft that replaces `file` on success. After any failure, `file` is unchanged or complete."""
    try:
        target, mode = _checked_target(file)
        _clear_abandoned(target.parent)
        path = target.with_name(f"{_PREFIX}{uuid.uuid4().hex}.tmp")
        try:
            with path.open("xb") as draft:
                _lock(draft)
                draft.write(b"\0")
                draft.seek(0)
                if mode is not None:
                    path.chmod(mode)
                yield draft
                draft.flush()
                os.fsync(draft.fileno())
                if sys.platform == "win32":
                    draft.close()
                path.replace(target)
        finally:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(file)) from None
    if sys.platform != "win32":  # The rename is durable only once its folder is synced too.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
