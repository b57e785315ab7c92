"""A child forked after a device was opened is refused, and hangs nowhere."""

import gc
import multiprocessing
import os
import signal
import sys

import pytest

import attngen as ag
from tests.support.backends import assert_close, qkv
from tests.support.processes import run_alone

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")


def attend(target):
    return ag.attention(*qkv(1, 2, 8), target=target)


def fork_before_and_after(target):
    forking = multiprocessing.get_context("fork")
    with forking.Pool(1) as pool:
        assert_close(pool.apply_async(attend, [target]).get(100), *qkv(1, 2, 8))
    attend(target)
    with forking.Pool(1) as pool, pytest.raises(ag.DeviceError, match="spawn"):
        pool.apply_async(attend, [target]).get(100)


def test_a_pool_works_before_the_first_call_and_is_refused_after(target):
    run_alone(fork_before_and_after, target)


def try_every_route(target):
    host = qkv(1, 2, 8)
    q, k, v, *cache = (ag.to_device(x, target=target) for x in (*host, *host[1:]))
    lens, state = ag.to_device([0], target=target), ag.attention_state(q, k, v)
    kernel = ag.compile(ag.Spec(dtype="float32", head_dim=8), target=target)
    routes = [
        lambda: ag.attention_state(q, k, v),
        lambda: kernel(q, k, v),
        lambda: kernel(*host),
        lambda: ag.append_kv(*cache, k, v, kv_lens=lens),
        lambda: ag.merge_states([state, state]),
        lambda: ag.to_device(host[0], target=target),
        lambda: lens.assign(0),
        q.numpy,
    ]
    for route in routes:
        route()
    routes.append(lambda: ag.compile(ag.Spec(causal=True), target=target))
    if not (child := os.fork()):
        signal.alarm(60)
        for route in routes:
            with pytest.raises(ag.DeviceError, match="spawn"):
                route()
        q = k = v = cache = state = kernel = routes = None
        gc.collect()
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert_close(kernel(q, k, v).numpy(), *host)


def test_every_route_is_refused_and_the_child_ends_quietly(target):
    assert "Exception ignored" not in run_alone(try_every_route, target)
