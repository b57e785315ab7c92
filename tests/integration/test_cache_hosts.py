"""The JavaScript, Rust and C++ hosts on quantized and latent caches, and Tint on their WGSL."""

import shutil
from itertools import product

import numpy as np
import pytest

import attngen as ag
from attngen.compiler.programs.append import build_append_program
from attngen.conformance import specs
from attngen.oracle.caches import quantized, token_scales
from attngen.program.arch import PRESETS
from attngen.spec.caches import CACHE_TYPES
from tests.integration import rust_programs, test_cpp_host, test_js_host, test_rust_host, test_tint
from tests.support import hosts, wgsl_lint
from tests.support.backends import qkv

E4M3 = ag.Spec(head_dim=32, dtype="float16", kv_dtype=specs.E4M3, takes=("kv_lens", *specs.SCALED))
LATENT = ag.Spec(head_dim=96, v_head_dim=64, kv_dtype="q4_0", v_in_k=True)
APPEND = "--kernel append --compute-scales --name attention"


def attention_jobs(spec):
    """The seeds give each shape of scale."""
    return [hosts.attention_job(spec, q_len=n, kv_len=41, seed=n) for n in (18, 1, 2)]


def with_short_scales():
    job = hosts.attention_job(E4M3, q_len=1, kv_len=41)
    job.arrays["k_scale"] = job.arrays["k_scale"][:, :, :40].copy()
    return job


def append_job():
    k, v, _ = qkv(1, 2, 3, 32, dtype="float16")
    arrays = {f"{x}_cache": quantized(np.zeros((1, 2, 5, 32)), specs.E4M3) for x in "kv"}
    arrays |= {name: np.ones((1, 2, 5, 1), np.float32) for name in specs.SCALED}

    def check(*found):
        for new, cache, scales in zip((k, v), found[:2], found[2:], strict=True):
            np.testing.assert_allclose(scales[:, :, 2:], token_scales(new, specs.E4M3), rtol=1e-6)
            values = cache.astype(np.float32) * scales
            np.testing.assert_allclose(values[:, :, 2:], new, rtol=2**-4, atol=1e-4)
            assert not values[:, :, :2].any()

    given = dict(k_new=k, v_new=v, kv_lens=np.array([2], np.int32))
    return hosts.Job(arrays | given, dict(batch=1, heads=2, q_len=3, kv_len=5), (*arrays,), check)


def test_javascript(tmp_path):
    hosts.emit(tmp_path, LATENT, "--host js")
    test_js_host.assert_right(tmp_path, attention_jobs(LATENT))
    test_js_host.write_module(tmp_path, E4M3)
    test_js_host.assert_right(tmp_path, attention_jobs(E4M3))
    assert "k_scale must broadcast to" in str(test_js_host.run(tmp_path, [with_short_scales()]))
    hosts.emit(tmp_path / "append", E4M3, f"--host js {APPEND}")
    test_js_host.assert_right(tmp_path / "append", [append_job()])


@rust_programs.needs_rustc
def test_rust(tmp_path):
    hosts.emit(tmp_path, E4M3, "--host rust")
    test_rust_host.assert_right(tmp_path, attention_jobs(E4M3))
    (plan,) = test_rust_host.planned(tmp_path, [with_short_scales()])
    assert "k_scale must broadcast to" in plan["refusal"]
    hosts.emit(tmp_path / "append", E4M3, f"--host rust {APPEND}")
    test_rust_host.assert_right(tmp_path / "append", [append_job()])


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on PATH")
def test_cpp(tmp_path):
    hosts.emit(tmp_path, E4M3, "--host cpp")
    hosts.emit(tmp_path, E4M3, "--host cpp --kernel append --compute-scales")
    append = build_append_program(E4M3, PRESETS["sm_80"], aligned=True, compute_scales=True)
    calls = test_cpp_host.attention_calls(E4M3, "sm_80", attention_jobs(E4M3))
    calls.append(("append", append_job(), append.manifest))
    refused = {"k_scale must broadcast to": with_short_scales()}
    test_cpp_host.assert_right(tmp_path, calls, "sm_80", ["-arch=sm_80"], refused)


def test_tint_takes_every_cache():
    sources, desktop = {}, PRESETS["desktop"]
    for (name, fields), decode in product(specs.CACHES.items(), (False, True)):
        form = dict(arch="desktop", schedule=ag.Schedule(decode=decode), sliced=decode)
        sources[f"{name}, {decode=}"] = ag.emit(ag.Spec(**fields), **form).source
    for name, kind in CACHE_TYPES.items():
        spec = ag.Spec(head_dim=kind.block, kv_dtype=name, takes=E4M3.takes)
        computes = kind.full_scale is not None
        sources[name] = build_append_program(
            spec, desktop, aligned=True, compute_scales=computes
        ).source
    assert test_tint.complaints(sources) == {}
    assert not [x for source in sources.values() for x in wgsl_lint.complaints(source)]
