"""Tuning changes no result and no state, on either target."""

from dataclasses import replace

import numpy as np
import pytest

import attngen as ag
from attngen.api.attending import forget_replays
from attngen.conformance.specs import PAGES
from attngen.runtime.launch import Launcher
from attngen.tuning import search
from attngen.tuning.workload import Workload
from tests.support.backends import assert_close, qkv

pytestmark = pytest.mark.wide

SPEC = ag.Spec(head_dim=8, takes=PAGES)


@pytest.fixture
def fastest(target, monkeypatch, tmp_path):
    """The only candidate beside the default, with a time that beats it."""
    monkeypatch.setenv("ATTNGEN_CACHE_DIR", str(tmp_path))
    default = ag.compile(SPEC, target=target, schedule=ag.Schedule(decode=True)).schedule
    fastest = replace(default, tile_kv=default.tile_kv // 2)
    monkeypatch.setattr(search, "candidates", lambda *_: [fastest])
    monkeypatch.setattr(Workload, "seconds", lambda _, kernel, n: 2 - (kernel.schedule == fastest))
    yield fastest
    forget_replays()


def tune(target):
    shape = dict(batch=1, heads=1, q_len=1, kv_len=48)
    return ag.autotune(SPEC, shape=shape, target=target, budget=600)


def test_a_candidate_that_writes_nothing_after_one_that_wrote(target, fastest, monkeypatch):
    run, skipped = Launcher.run, []

    def run_all_but_the_fastest(launcher, *arguments):
        if ag.Schedule(**launcher.program.manifest["schedule"]) == fastest:
            return skipped.append(launcher)
        return run(launcher, *arguments)

    monkeypatch.setattr(Launcher, "run", run_all_but_the_fastest)
    assert tune(target) != fastest
    assert skipped


def test_tuning_between_appends_leaves_the_cache_as_it_was(target, fastest):
    q, k, v = qkv(1, 1, 40, 8)
    pools = [ag.to_device(np.full((3, 1, 16, 8), np.nan), target=target) for _ in "kv"]
    pages = dict(page_table=ag.to_device([[2, 0, 1]], target=target))
    ag.append_kv(*pools, k[:, :, :39], v[:, :, :39], kv_lens=[0], **pages)
    before = [pool.numpy().tobytes() for pool in pools]
    assert tune(target) == fastest
    assert [pool.numpy().tobytes() for pool in pools] == before

    ag.append_kv(*pools, k[:, :, 39:], v[:, :, 39:], kv_lens=[39], **pages)
    assert_close(ag.attention(q[:, :, :1], *pools, kv_lens=[40], **pages), q[:, :, :1], k, v)
