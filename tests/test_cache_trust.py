"""The kernel cache holds code that is run, so it serves only what nobody else could have written."""

import os
from pathlib import Path

import pytest

from fusestep.kernels.compiler import cache

NAME = cache.key("an entry")
needs_owners = pytest.mark.posix("owners and modes")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSESTEP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(Path, "home", lambda: tmp_path / "home")
    return tmp_path / "cache"


@needs_owners
@pytest.mark.parametrize("mode", [0o777, 0o1777, 0o770, 0o702])
def test_a_folder_that_others_can_write_is_neither_read_nor_written(folder, mode):
    cache.save(NAME, b"code")
    folder.chmod(mode)
    assert cache.load(NAME) is None
    cache.save(cache.key("another"), b"code")
    assert os.listdir(folder) == [NAME]
    folder.chmod(0o755)
    assert cache.load(NAME) == b"code"


@needs_owners
@pytest.mark.parametrize("mode", [0o664, 0o646])
def test_an_entry_that_others_can_write_is_replaced_whatever_the_umask(folder, mode):
    cache.save(NAME, b"code")
    (folder / NAME).chmod(mode)
    assert cache.load(NAME) is None
    umask = os.umask(0)
    try:
        cache.save(NAME, b"new code")
    finally:
        os.umask(umask)
    assert cache.load(NAME) == b"new code"


@needs_owners
@pytest.mark.parametrize("name", ["", NAME], ids=["folder", "entry"])
def test_only_the_user_and_root_are_trusted(folder, monkeypatch, name):
    cache.save(NAME, b"code")
    user = os.geteuid()
    monkeypatch.setattr(os, "geteuid", lambda: user + 1)
    if user == 0:
        assert cache.load(NAME) == b"code"  # This is a container's cache, which root has warmed.
        os.chown(folder / name, 1, -1)
        assert cache.load(NAME) == b"code"
        os.chown(folder / name, 2, -1)
    assert cache.load(NAME) is None


def test_without_owners_as_on_windows_only_the_users_own_entries_are_served(folder, monkeypatch):
    monkeypatch.delattr(os, "geteuid", raising=False)
    folder.mkdir()
    folder.chmod(0o777)
    cache.save(NAME, b"code")
    assert cache.load(NAME) == b"code"
    with monkeypatch.context() as other_user:
        other_user.setattr(Path, "home", lambda: folder.parent / "another home")
        cache.save(NAME, b"their code")
    assert cache.load(NAME) is None
