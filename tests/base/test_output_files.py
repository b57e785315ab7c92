"""A write leaves the old file or the new one, and touches nothing else."""

import errno
import os
import stat
from pathlib import Path

import pytest

import attngen as ag
from attngen.base import files
from tests.support.commands import attngen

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
        files.write_outputs({Path(name): b"new"})
    assert contents() == {"a": b"old"}


def test_a_read_only_file_is_kept(monkeypatch):
    Path("a").write_bytes(b"old")
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # Modes do not bind root.
    with pytest.raises(ag.InputError, match="Permission denied"):
        files.write_outputs({Path("a"): b"new"})
    assert contents() == {"a": b"old"}


@posix
def test_a_link_and_a_mode_survive():
    Path("real").touch(0o600)
    Path("link").symlink_to("real")
    files.write_outputs({Path("link"): b"new"})
    assert Path("link").is_symlink()
    assert (Path("real").read_bytes(), stat.S_IMODE(os.stat("real").st_mode)) == (b"new", 0o600)


@posix
def test_a_pipe_is_written_into():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        files.write_outputs({Path("pipe"): b"new"})
        assert reader.read() == b"new"
    assert Path("pipe").is_fifo()


KINDS = {
    "prefill": "",
    "decode": "--decode",
    "append": "--kernel append",
    "merge": "--kernel merge",
}


@pytest.mark.parametrize("first", KINDS)
def test_a_kernel_is_replaced_only_by_one_of_its_kind(first):
    command = "emit -o . --name attention"
    attngen(f"{command} {KINDS[first]}")
    before = contents()
    for other in KINDS.keys() - {first}:
        assert f"holds the {first} kernel" in attngen(f"{command} {KINDS[other]}", 2).stderr
        assert contents() == before
    edited = f"{KINDS[first]} --dtype float16"
    attngen(f"{command} {edited}")
    assert Path("attention.wgsl").read_text() == attngen(f"emit {edited}").stdout


def test_save_keeps_the_prefill_kernel():
    prefill, decode = (ag.emit(ag.Spec(), schedule=ag.Schedule(decode=x)) for x in (False, True))
    path = prefill.save(".")
    with pytest.raises(ag.InputError, match="holds the prefill kernel"):
        decode.save(".")
    assert ag.Program.load(decode.save(".", name="decode")) == decode
    assert ag.Program.load(path) == prefill


@pytest.mark.parametrize("name", ["attention.wgsl", "attention.js", "index.html"])
def test_the_users_own_file_is_kept(name):
    Path(name).write_bytes(b"mine")
    assert "not written by attngen" in attngen("emit --host js --head-dim 8 -o .", 2).stderr
    assert contents() == {name: b"mine"}


@pytest.mark.parametrize("host", ["js", "cpp"])
def test_hosts_are_written_again_even_without_their_manifest(host):
    attngen(f"emit --host {host} --head-dim 8 -o .")
    next(Path().glob("*.json")).unlink()
    before = contents()
    attngen(f"emit --host {host} --head-dim 8 --causal -o .")
    assert all(contents()[name] != before[name] for name in before if not name.endswith(".d.ts"))
