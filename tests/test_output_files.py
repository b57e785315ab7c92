"""A write leaves the old file or the new one, and touches nothing else."""

import errno
import os
import stat
from pathlib import Path

import pytest

import attngen as ag
from attngen import files

pytestmark = pytest.mark.usefixtures("in_a_folder")

posix = pytest.mark.skipif(os.name != "posix", reason="needs links, modes and named pipes")


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left"), ag.InputError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failure_part_way_changes_no_file(monkeypatch, failure, raised):
    files.write_outputs({Path("a"): b"old", Path("b"): b"old"})
    write = Path.write_bytes

    def failing(path, content):
        write(path, content[:5])
        if len(content) > 5:
            raise failure

    monkeypatch.setattr(Path, "write_bytes", failing)
    with pytest.raises(raised):
        files.write_outputs({Path("a"): b"new", Path("b"): b"new and long"})
    assert contents() == {"a": b"old", "b": b"old"}


@pytest.mark.parametrize("name", [".", "a/b", "a/b/c", "x" * 300, "nul\0"])
def test_a_path_that_cannot_be_written(name):
    Path("a").write_bytes(b"old")
    with pytest.raises(ag.InputError, match="Cannot write"):
        files.write_output(Path(name), b"new")
    assert contents() == {"a": b"old"}


def test_a_read_only_file_is_kept(monkeypatch):
    Path("a").write_bytes(b"old")
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # Modes do not bind root.
    with pytest.raises(ag.InputError, match="Permission denied"):
        files.write_output(Path("a"), b"new")
    assert contents() == {"a": b"old"}


@posix
def test_a_link_and_a_mode_survive():
    Path("real").touch(0o600)
    Path("link").symlink_to("real")
    files.write_output(Path("link"), b"new")
    assert Path("link").is_symlink()
    assert (Path("real").read_bytes(), stat.S_IMODE(os.stat("real").st_mode)) == (b"new", 0o600)


@posix
def test_a_pipe_is_written_into():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        files.write_output(Path("pipe"), b"new")
        assert reader.read() == b"new"
    assert Path("pipe").is_fifo()
