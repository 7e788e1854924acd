"""Atomic replacement of output files."""

import errno

import pytest

from torch_corrmetrics.io.writing import replace_atomically


def write_until_the_disk_is_full(path):
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text("partial")
        raise OSError(errno.ENOSPC, "No space left on device")


def test_failed_write_keeps_the_previous_file(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("previous")
    with pytest.raises(OSError, match="No space left") as error:
        write_until_the_disk_is_full(path)
    assert error.value.filename == str(path)
    assert path.read_text() == "previous"
    assert list(tmp_path.iterdir()) == [path]


def test_symbolic_link_and_permissions_are_kept(tmp_path):
    target = tmp_path / "target"
    target.write_text("previous")
    target.chmod(0o600)
    link = tmp_path / "table.csv"
    link.symlink_to(target)
    with replace_atomically(link) as temporary_path:
        assert temporary_path.suffix == ".csv"
        temporary_path.write_text("new")
    assert link.is_symlink()
    assert target.read_text() == "new"
    assert target.stat().st_mode & 0o777 == 0o600
