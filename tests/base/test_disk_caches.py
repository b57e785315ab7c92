"""Programs, cubins and tuning results on disk: whatever happens there costs a miss at worst."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

import attngen as ag
from attngen.base import disk_cache
from attngen.compiler.programs.attention import build_program
from attngen.dispatch import stored, tuned
from attngen.program.arch import PORTABLE
from attngen.runtime.cuda import nvrtc

KEY = tuned.key_of("GPU", "1.0", PORTABLE, ag.Spec(softcap=30))
# Stores a result and a cubin of its own, and one of each that all share. Writer 0 dies in a write.
WRITER = """
import os, pathlib, sys
import attngen as ag
from attngen.dispatch import tuned
from attngen.program.arch import PORTABLE
from attngen.runtime.cuda import nvrtc

def die(path, content):
    with open(path, "wb") as file:
        file.write(content[: len(content) // 2])
    os.kill(os.getpid(), 9)

def store(number):
    if sys.argv[1] == "cubins":
        nvrtc.compile_into_cache(f"__global__ void f(int* x) {{ *x = {number}; }}", "sm_80")
        return
    key = tuned.key_of("GPU", "1.0", PORTABLE, ag.Spec(softcap=30))
    schedule = ag.Schedule(family="tiled", tile_q=number + 1)
    assert not tuned.save(tuned.Entry(key, (1, 1, 2**number), schedule, 1, 2))

print(flush=True)
sys.stdin.read()
store(own := int(sys.argv[2]))
for turn in range(10):
    if own == 0 and turn == 5:
        pathlib.Path.write_bytes = die
    store(8)
"""


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTNGEN_CACHE_DIR", str(tmp_path / "cache"))
    yield tmp_path / "cache"
    tuned.clear()


def entry(number, key=KEY):
    schedule = ag.Schedule(family="tiled", tile_q=number + 1)
    return tuned.Entry(key, (1, 1, 2**number), schedule, 1, 2)


def source(number):
    return f"__global__ void f(int* x) {{ *x = {number}; }}"


def race(kind):
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    command = [sys.executable, "-c", WRITER, kind]
    writers = [subprocess.Popen([*command, str(own)], **pipes) for own in range(8)]
    for writer in writers:
        with writer.stdout:
            writer.stdout.readline()
    for writer in writers:
        writer.stdin.close()
    assert [writer.wait() == 0 for writer in writers] == [False] + [True] * 7


def refuse_writes(monkeypatch):
    """Modes do not bind root, so a read-only folder is imitated."""

    def refuse(*args):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "write_bytes", refuse)


@pytest.mark.wide
def test_eight_tuners_and_one_killed(cache):
    race("tuning")
    assert tuned.entries() == sorted(map(entry, range(9)), key=tuned._path)
    assert not list(tuned.problems())
    assert tuned.clear() == 9
    assert not [path for path in cache.rglob("*") if path.is_file()]


@pytest.mark.wide
def test_eight_compilers_and_one_killed(monkeypatch):
    race("cubins")
    wanted = [nvrtc.compile_source(source(number), "sm_80").cubin for number in range(9)]
    monkeypatch.delattr(nvrtc, "compile_source")
    assert [nvrtc.cached_cubin(source(number), "sm_80") for number in range(9)] == wanted


def test_a_read_only_folder_still_serves_what_it_holds(monkeypatch):
    tuned.save(entry(0))
    cubin = nvrtc.cached_cubin(source(0), "sm_80")
    refuse_writes(monkeypatch)
    assert tuned.save(entry(1)).errno == errno.EROFS
    assert tuned.winners(KEY) == {e.bucket: e.schedule for e in map(entry, range(2))}
    assert nvrtc.cached_cubin(source(1), "sm_80") != cubin
    monkeypatch.delattr(nvrtc, "compile_source")
    assert nvrtc.cached_cubin(source(0), "sm_80") == cubin


def test_only_the_latest_unsaved_results_are_held(monkeypatch):
    refuse_writes(monkeypatch)
    monkeypatch.setattr(tuned, "_MOST_UNSAVED", 2)
    for number in (0, 1, 0, 2):
        tuned.save(entry(number))
    assert tuned.entries() == [entry(0), entry(2)]


def test_a_full_folder_loses_what_was_used_longest_ago(cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_FOLDER_BYTES", 3500)
    slots = [disk_cache.Slot("programs", number) for number in range(4)]
    for second, slot in enumerate(slots[:3], 1):
        slot.write(bytes(1000))
        os.utime(slot._path, (second, second))
    foreign, draft = cache / "programs" / "mine.bin", cache / "programs" / f".{'0' * 32}.tmp"
    for path in (foreign, draft):
        path.write_bytes(bytes(1000))
        os.utime(path, (0, 0))
    slots[0].read()
    slots[3].write(bytes(1000))
    assert [slot.read() is not None for slot in slots] == [True, False, True, True]
    assert (foreign.exists(), draft.exists()) == (True, False)


def test_a_new_driver_or_compiler_misses_and_loses_nothing(cache, monkeypatch):
    newer = KEY | {"driver": "2.0"}
    tuned.save(entry(0))
    assert not tuned.winners(newer)
    tuned.save(entry(1, newer))
    assert tuned.winners(KEY) == {(1, 1, 1): entry(0).schedule}
    nvrtc.cached_cubin(source(0), "sm_80")
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
    nvrtc.cached_cubin(source(0), "sm_80")
    assert len(list(cache.glob("cubins/*"))) == 2


class TestCubins:
    SOURCE = 'extern "C" __global__ void f(int* x) { *x = 1; }'

    @pytest.fixture
    def compilations(self, monkeypatch):
        calls, real = [], nvrtc.compile_source
        monkeypatch.setattr(
            nvrtc, "compile_source", lambda *a, **k: calls.append(a) or real(*a, **k)
        )
        return calls

    def test_source_and_chip_make_the_key(self, compilations):
        cubins = [nvrtc.cached_cubin(self.SOURCE, chip) for chip in ("sm_80", "sm_90", "sm_80")]
        assert cubins[0] == cubins[2] != cubins[1]
        assert len(compilations) == 2
        assert nvrtc.cached_cubin(self.SOURCE.replace("1", "2"), "sm_80") != cubins[0]

    def test_a_cut_or_foreign_file_is_a_miss(self, compilations, cache):
        cubin = nvrtc.cached_cubin(self.SOURCE, "sm_80")
        (path,) = cache.glob("cubins/*")
        nvrtc.cached_cubin(self.SOURCE, "sm_90")
        (other,) = set(cache.glob("cubins/*")) - {path}
        for content in (path.read_bytes()[:-9], b"", other.read_bytes()):
            path.write_bytes(content)
            assert nvrtc.cached_cubin(self.SOURCE, "sm_80") == cubin
        assert len(compilations) == 5

    def test_a_folder_that_cannot_be_written(self, compilations, cache):
        cache.mkdir()
        (cache / "cubins").touch()
        assert nvrtc.cached_cubin(self.SOURCE, "sm_80").startswith(b"\x7fELF")


class TestPrograms:
    @pytest.fixture
    def builds(self):
        self.calls = []
        return self.calls

    def program(self, tile_kv=16, **fields):
        def build(**arguments):
            self.calls.append(arguments)
            return build_program(**arguments)

        wanted = ag.Schedule(tile_kv=tile_kv)
        return stored.stored_program(build, spec=ag.Spec(**fields), arch=PORTABLE, wanted=wanted)

    def test_it_comes_back_whole(self, builds):
        first = self.program(rope=ag.Rope(style="half"))
        assert self.program(rope=ag.Rope(style="half")) == first
        assert len(builds) == 1

    def test_all_that_it_depends_on_makes_the_key(self, builds, monkeypatch):
        self.program()
        self.program(tile_kv=8)
        self.program(mask_mod=lambda b, h, q_idx, kv_idx: kv_idx < 3)
        self.program(mask_mod=lambda b, h, q_idx, kv_idx: kv_idx < 4)
        monkeypatch.setattr(stored, "_installation", list)
        self.program()
        assert len(builds) == 5

    def test_a_damaged_file_is_a_miss(self, builds, cache):
        first = self.program()
        (path,) = cache.glob("programs/*")
        path.write_bytes(path.read_bytes().replace(b"TILE_KV = 16", b"TILE_KV = 32"))
        assert self.program() == first
        assert len(builds) == 2
