"""The tuner and its store. Times are made up here: benchmarks show real ones."""

import json
import shlex
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import attngen as ag
from attngen import api, tuning_store
from attngen import kernel as kernels
from attngen.arch import PORTABLE
from attngen.benchmark import Shape, Workload
from attngen.cli import main
from attngen.runtime.launch import Launcher
from attngen.tuning import search
from tests.backends import assert_close, qkv

SPEC, SHAPE = ag.Spec(head_dim=4, causal=True), dict(batch=1, heads=2, q_len=40, kv_len=40)
FLAGS = "--head-dim 4 --causal --heads 2 --q-len 40 --target wgsl --arch portable"
PLACE = dict(target="wgsl", arch="portable")
SLOW, FAST, FASTEST = (
    ag.Schedule(family="tiled", tile_q=32, tile_kv=tile_kv, threads=32, lanes=1)
    for tile_kv in (2, 4, 8)
)


@pytest.fixture(autouse=True)
def _own_store(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTNGEN_CACHE_DIR", str(tmp_path / "cache"))
    yield
    api.forget_replays()


@pytest.fixture
def timed(monkeypatch):
    """The schedules that were timed."""
    seen, times = [], {SLOW: 9.0, FAST: 2.0, FASTEST: 1.0}

    def seconds(self, kernel, repeats):
        seen.append(kernel.schedule)
        return times.get(kernel.schedule, 3.0)

    monkeypatch.setattr(Workload, "seconds", seconds)
    monkeypatch.setattr(search, "candidates", lambda *_: list(times))
    return seen


def tune(**options):
    return ag.autotune(SPEC, shape=SHAPE, budget=600, **PLACE | options)


def attngen(command, status=0):
    result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def entry(length):
    key = tuning_store.key_of("device", "driver", PORTABLE, SPEC)
    return tuning_store.Entry(key, (1, length, length), FAST, 1.0, 2.0)


def test_the_winner_is_stored_and_used_in_its_bucket(timed, monkeypatch):
    assert tune() == FASTEST
    assert timed.count(SLOW) == 1
    timed.clear()
    assert tune() == FASTEST
    assert not timed

    used, real = [], Launcher.run
    monkeypatch.setattr(Launcher, "run", lambda *a: used.append(a[0].program) or real(*a))
    kernel = ag.compile(SPEC, **PLACE)
    for length in (64, 65):
        q, k, v = qkv(2, length, 4)
        assert_close(kernel(q, k, v), q, k, v, causal=True)
        ag.attention_state(q, k, v, causal=True, scale=2, **PLACE)
    schedules = [ag.Schedule(**program.manifest["schedule"]) for program in used]
    assert schedules == [FASTEST, FASTEST, kernel.schedule, kernel.schedule]
    assert ag.emit(SPEC).manifest["schedule"] != used[0].manifest["schedule"]


def test_a_candidate_that_writes_nothing_cannot_win(timed, monkeypatch):
    def load(spec, device, limit, schedule):
        program = ag.emit(spec, schedule=schedule)
        source = program.source.replace("if (row >= tile.rows", "if (row >= 0")
        return Launcher(
            ag.Program(source, program.manifest) if schedule == FASTEST else program, device
        )

    monkeypatch.setattr(kernels, "load", load)
    assert tune() == FAST


def test_with_no_time_the_default_stays(timed):
    best = ag.autotune(SPEC, shape=SHAPE, budget=1e-9, **PLACE)
    assert {best} == set(timed) == {ag.compile(SPEC, **PLACE).schedule}


@pytest.mark.wide
def test_a_real_search(target):
    q, k, v = qkv(2, 40, 4)
    best = ag.autotune(SPEC, shape=SHAPE, target=target, budget=8)
    assert_close(
        ag.attention(q, k, v, causal=True, target=target, schedule=best), q, k, v, causal=True
    )


def test_candidates_fit_the_device():
    found = search.candidates(ag.Spec(head_dim=128), PORTABLE, Shape(1, 1, 4096, 4096))
    assert len(found) > 10
    assert {schedule.family for schedule in found} == {"tiled"}
    assert max(schedule.tile_kv for schedule in found) * 256 * 4 <= PORTABLE.shared_bytes


def test_the_commands(timed, tmp_path):
    assert "attngen autotune" in attngen(f"emit --tuned {FLAGS}", 2).stderr
    result = attngen(f"autotune {FLAGS} --budget 600")
    assert "3.00x" in result.stderr
    baked = attngen(f"emit --tuned {FLAGS}").stdout
    assert (
        baked
        == attngen(f"emit {FLAGS} {result.stdout}").stdout
        == ag.emit(SPEC, schedule=FASTEST).source
    )
    assert "--tile-kv 8" in attngen("tuned list").stdout
    attngen(f"tuned export {tmp_path}/all.json")
    assert "Removed 1" in attngen("tuned clear").stderr
    attngen(f"emit --tuned {FLAGS}", 2)
    attngen(f"tuned import {tmp_path}/all.json")
    assert attngen(f"emit --tuned {FLAGS}").stdout == baked


def test_a_bad_import_stores_nothing(tmp_path):
    document = json.loads(tuning_store.as_document([entry(1), entry(2)]))
    document["results"][1]["schedule"]["tile_q"] = -1
    (tmp_path / "bad.json").write_text(json.dumps(document))
    assert "tile_q must be" in attngen(f"tuned import {tmp_path}/bad.json", 2).stderr
    assert not tuning_store.entries()


def test_damaged_files_cost_only_themselves(tmp_path):
    for length in (1, 2, 4, 8):
        tuning_store.save(entry(length))
    first, *others = sorted(tmp_path.glob("cache/tuning/*/*.json"))
    for path, content in zip(others, (first.read_bytes()[:40], b"[]", b"\xff\x00"), strict=True):
        path.write_bytes(content)
    assert tuning_store.winners(entry(1).key) == {(1, 1, 1): FAST}
    assert not tuning_store.winners(entry(1).key | {"driver": "newer"})


def test_a_folder_that_cannot_be_written(timed, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.warns(UserWarning, match="could not be stored"):
        assert tune() == FASTEST
    timed.clear()
    assert (tune(), timed) == (FASTEST, [])


def test_several_writers_and_a_kill_lose_no_finished_result():
    script = (
        "import sys\nfrom tests.test_tuning import entry, tuning_store\n"
        "for i in range(10**9):\n"
        "    tuning_store.save(entry(int(sys.argv[1]) + i % 5))\n"
        "    if i == 20: print(flush=True)"
    )
    writers = [
        subprocess.Popen([sys.executable, "-c", script, str(first)], stdout=subprocess.PIPE)
        for first in (1, 3, 5)
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.kill()
        writer.communicate()
    np.testing.assert_array_equal(sorted(e.bucket[1] for e in tuning_store.entries()), range(1, 10))


@pytest.mark.parametrize(
    ("shape", "message"),
    [(dict(SHAPE, qlen=1), "Did you mean 'q_len'"), (dict(batch=1), "'heads'. must be an integer")],
)
def test_bad_shapes(shape, message):
    with pytest.raises(ag.InputError, match=message):
        ag.autotune(SPEC, shape=shape)
