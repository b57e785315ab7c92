"""The tuner, and the use of its winners. Times are made up here: benchmarks show real ones."""

from types import SimpleNamespace

import numpy as np
import pytest

import attngen as ag
from attngen.api.attending import forget_replays
from attngen.dispatch import tuned as tuning_store
from attngen.dispatch.devices import Site
from attngen.dispatch.loading import Repertoire
from attngen.dispatch.schedules import Defaults, default_for, tuning_key, winner_for
from attngen.program.arch import PORTABLE, PRESETS
from attngen.program.schedule import Shape
from attngen.runtime import open_device
from attngen.runtime.launch import Launcher
from attngen.tuning import search
from attngen.tuning.workload import Workload, workload_for
from tests.support.backends import assert_close, qkv
from tests.support.commands import attngen
from tests.support.substitutes import substitute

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
    forget_replays()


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
    return ag.autotune(SPEC, shape=SHAPE, **PLACE | dict(budget=600) | options)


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


def silence(monkeypatch, broken, takes=()):
    """Makes the kernel of one schedule write nothing, for specs that take these."""

    def program_for(spec, schedule):
        program = ag.emit(spec, schedule=schedule)
        source = program.source.replace("if (row >= tile.rows", "if (row >= 0")
        is_broken = schedule == broken and spec.takes == takes
        return ag.Program(source, program.manifest) if is_broken else program

    substitute(monkeypatch, program_for)


def spoil(monkeypatch, broken, takes=()):
    """Makes the source of one schedule fail to compile, for specs that take these."""

    def program_for(spec, schedule):
        program = ag.emit(spec, schedule=schedule)
        is_broken = schedule == broken and spec.takes == takes
        return ag.Program("no shader", program.manifest) if is_broken else program

    substitute(monkeypatch, program_for)


@pytest.mark.parametrize("damage", [silence, pytest.param(spoil, marks=pytest.mark.wide)])
def test_a_winner_must_be_right_with_the_log_sum_exp_too(timed, monkeypatch, damage):
    damage(monkeypatch, FASTEST, takes=("lse",))
    default = ag.compile(SPEC, **PLACE).schedule
    # FAST wins only if it came first, and so was checked as a leader.
    assert tune() in (FAST, default)


def store_winner(schedule):
    key = tuning_key(SPEC, Site(open_device("wgsl"), PORTABLE))
    tuning_store.save(tuning_store.Entry(key, tuning_store.bucket_of(**SHAPE), schedule, 1, 2))


@pytest.mark.parametrize(
    ("takes", "call"),
    [
        ((), lambda *arrays: ag.compile(SPEC, **PLACE)(*arrays)),
        ((), lambda *arrays: ag.attention(*arrays, causal=True, **PLACE)),
        (("lse",), lambda *arrays: ag.compile(SPEC, **PLACE).state(*arrays).out),
    ],
    ids=["compile", "attention", "state"],
)
def test_the_default_stands_in_for_a_winner_that_cannot_be_loaded(monkeypatch, takes, call):
    store_winner(FASTEST)
    spoil(monkeypatch, FASTEST, takes)
    q, k, v = qkv(2, 40, 4)
    with pytest.warns(UserWarning, match="tile_kv=8.* the default runs in its place"):
        assert_close(call(q, k, v), q, k, v, causal=True)


def test_a_schedule_that_was_asked_for_has_no_stand_in(monkeypatch):
    store_winner(FASTEST)
    spoil(monkeypatch, FASTEST)
    with pytest.raises(ag.DeviceError):
        ag.compile(SPEC, **PLACE, schedule=FASTEST)


def test_bench_times_what_a_call_would_run(timed, monkeypatch):
    monkeypatch.setattr(Defaults, "for_shape", lambda *_: FAST)
    attngen(f"bench {FLAGS}")
    store_winner(FASTEST)
    attngen(f"bench {FLAGS}")
    assert timed == [FAST, FASTEST]


def test_a_candidate_that_writes_nothing_cannot_win(timed, monkeypatch):
    silence(monkeypatch, FASTEST)
    assert tune() == FAST


def test_with_no_time_the_default_stays(timed):
    with pytest.warns(UserWarning, match="Raise the budget"):
        best = tune(budget=1e-9)
    assert [best] == timed == [ag.compile(SPEC, **PLACE).schedule]
    assert tune(budget=1e30) == FASTEST


def test_a_short_forced_search_keeps_the_stored_winner(timed):
    tune()
    timed.clear()
    assert tune(force=True, budget=1e-9) == FASTEST
    assert len(timed) == 2
    assert [entry.schedule for entry in tuning_store.entries()] == [FASTEST]


@pytest.mark.parametrize("budget", [10, 14, 30])
def test_slow_kernels_keep_to_the_budget(timed, monkeypatch, budget):
    clock, real = [0.0], Workload.seconds

    def seconds(self, kernel, repeats):
        clock[0] += (each := real(self, kernel, repeats)) * repeats
        return each

    monkeypatch.setattr(Workload, "seconds", seconds)
    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    tune(budget=budget)
    # One call of the slowest schedule may have started in time.
    assert clock[0] <= budget + 9


@pytest.mark.parametrize("check", ["is_right", "verify_each"])
def test_either_check_keeps_a_candidate_from_winning(timed, monkeypatch, check):
    monkeypatch.setattr(Workload, "is_right", lambda *_: True)
    monkeypatch.setattr(search, "verify_each", lambda *_: True)
    if check == "is_right":
        monkeypatch.setattr(Workload, check, lambda _, kernel: kernel.schedule != FASTEST)
    else:
        monkeypatch.setattr(search, check, lambda kernels, _: kernels[0].schedule != FASTEST)
    assert tune() == FAST


def failing(monkeypatch, error, when):
    real = Workload.seconds

    def seconds(self, kernel, repeats):
        result = real(self, kernel, repeats)
        if when(kernel.schedule):
            raise error
        return result

    monkeypatch.setattr(Workload, "seconds", seconds)


def test_a_candidate_that_runs_out_of_memory_costs_only_itself(timed, monkeypatch):
    failing(monkeypatch, ag.DeviceError("out of memory"), FASTEST.__eq__)
    assert tune() == FAST


@pytest.mark.parametrize("error", [ag.DeviceError("lost"), KeyboardInterrupt()])
def test_a_lost_device_or_ctrl_c_leaves_the_store_as_it_was(timed, monkeypatch, error):
    tune()
    before = tuning_store.entries()
    timed.clear()
    failing(monkeypatch, error, lambda _: SLOW in timed)
    with pytest.raises(type(error)):
        tune(force=True)
    assert tuning_store.entries() == before


def test_verify_checks_the_stored_winners(timed, monkeypatch):
    tune()
    silence(monkeypatch, FASTEST)
    report = ag.verify(ag.compile(SPEC, **PLACE))
    tuned = [check for check in report.checks if check.name.startswith("tiled 32 x 8")]
    assert tuned
    assert not any(check.ok for check in tuned)


@pytest.mark.parametrize("kv_len", [5, 100])
@pytest.mark.parametrize("takes", [("kv_lens", "page_table"), ("cu_seqlens_q", "cu_seqlens_kv")])
def test_the_tuned_call_falls_in_its_own_bucket(takes, kv_len):
    spec, shape = ag.Spec(head_dim=4, layout="bshd", takes=takes), Shape(3, 2, 1, kv_len)
    site = Site(open_device("wgsl"), PORTABLE)
    call = workload_for(spec, site, shape, None)._call
    repertoire = Repertoire(spec, site, ag.Schedule(), {tuning_store.bucket_of(*shape): FAST})
    chosen = repertoire.choose(call.batch, call.heads, call.q_len, call.kv_len)
    assert chosen is repertoire.launchers[FAST]


def test_a_decode_winner_does_not_serve_a_call_too_large_to_decode():
    spec, small, large = ag.Spec(head_dim=5), Shape(4097, 32, 9, 1), Shape(8192, 32, 16, 1)
    place = (spec, Site(open_device("wgsl"), PORTABLE))
    winner = search.default_schedule(*place, small)
    winners = {tuning_store.bucket_of(*large): winner}
    assert winner.decode
    assert winner_for(spec, small, winners) == winner
    assert winner_for(spec, large, winners) is None
    assert default_for(*place, ag.Schedule(), large) == ag.Schedule()
    tried = [search.default_schedule(*place, large)]
    assert not any(s.decode for s in tried + search.candidates(spec, PORTABLE, large))


@pytest.mark.wide
def test_a_real_search(target):
    q, k, v = qkv(2, 40, 4)
    best = ag.autotune(SPEC, shape=SHAPE, target=target, budget=20)
    assert_close(
        ag.attention(q, k, v, causal=True, target=target, schedule=best), q, k, v, causal=True
    )


def test_candidates_fit_the_device():
    found = search.candidates(ag.Spec(head_dim=128), PORTABLE, Shape(1, 1, 4096, 4096))
    assert len(found) > 10
    assert {schedule.family for schedule in found} == {"tiled"}
    assert max(schedule.tile_kv for schedule in found) * 256 * 4 <= PORTABLE.shared_bytes


@pytest.mark.parametrize(
    ("arch", "families"), [("sm_75", ["turing_mma"]), ("sm_80", ["mma", "mma_scheduled"])]
)
def test_each_chip_searches_its_own_tensor_core_families(arch, families):
    found = search.candidates(ag.Spec(dtype="float16"), PRESETS[arch], Shape(1, 1, 4096, 4096))
    assert {schedule.family for schedule in found} == {*families, "general"}


def test_short_sequences_search_their_own_family_too():
    found = search.candidates(ag.Spec(dtype="float16"), PRESETS["sm_90"], Shape(500, 4, 200, 200))
    assert "short_mma" in {schedule.family for schedule in found}


def test_the_commands(timed, tmp_path):
    assert "attngen autotune" in attngen(f"emit --tuned {FLAGS}", 2).stderr
    result = attngen(f"autotune {FLAGS} --budget 600")
    assert "3.00x" in result.stderr
    assert "--force" in attngen(f"autotune {FLAGS}").stderr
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


def test_a_folder_that_cannot_be_written(timed, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.warns(UserWarning, match="could not be stored"):
        assert tune() == FASTEST
    timed.clear()
    assert (tune(), timed) == (FASTEST, [])
    result = attngen(f"autotune {FLAGS} --budget 600 --force", 2)
    assert "--tile-kv 8" in result.stdout
    assert "Error: The tuning result could not be stored" in result.stderr


@pytest.mark.parametrize(
    ("shape", "message"),
    [(dict(SHAPE, qlen=1), "Did you mean 'q_len'"), (dict(batch=1), "'heads'. must be an integer")],
)
def test_bad_shapes(shape, message):
    with pytest.raises(ag.InputError, match=message):
        ag.autotune(SPEC, shape=shape)


def test_a_shape_beyond_any_memory():
    with pytest.raises(ag.UnsupportedError, match="smaller shape"):
        ag.autotune(SPEC, shape=dict.fromkeys(SHAPE, 2**28), **PLACE)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("inputs", "message"), [([1, 2], "must be a dict"), ({"x": np.full(2, np.inf)}, "gives NaN")]
)
def test_bad_tables(timed, inputs, message):
    def shifted(score, b, h, q_idx, kv_idx, *, x):
        return score + x[h]

    spec = ag.Spec(head_dim=4, score_mod=shifted, inputs={"x": ag.Input("float32", 1)})
    with pytest.raises(ag.InputError, match=message):
        ag.autotune(spec, shape=SHAPE, inputs=inputs, **PLACE)
