"""Prepared calls, and an engine's own buffers: any offset, fused q, k and v, and one arena."""

from dataclasses import replace

import numpy as np
import pytest

import attngen as ag
from attngen.conformance import specs
from tests.integration.test_js_host import SMALL, assert_right, device_file, run, write_module
from tests.support import hosts


def in_arena(job, bundles):
    """Each array at the first offset that its manifest allows, in a word after the last one's."""
    steps = {x["name"]: x.get("offset_step") for x in bundles[0].programs[0].manifest["arrays"]}
    end, views = 0, {}
    for name, array in job.arrays.items():
        offset = end + steps[name] * (name not in job.written or not end)
        offset += -offset % steps[name]
        views[name] = job.views.get(name, {}) | dict(home="arena", offset=offset)
        end = offset + array.nbytes
        end += -end % 4
    return replace(job, views=views)


def test_prepared_calls_bind_nothing_and_outlive_the_growth_of_scratch(tmp_path):
    spec = ag.Spec(**{"head_dim": 16} | specs.ALL["rope with two lists"])
    write_module(tmp_path, spec)
    report = assert_right(tmp_path, hosts.attention_jobs(spec), prepares=True, inPass=True)
    assert report["bindGroups"] == 0
    assert report["afterDestroy"].startswith("InputError: This call's kernel was destroyed")


def test_a_call_like_an_earlier_one_gets_its_own_buffers_options_and_checks(tmp_path):
    bundles = write_module(tmp_path, SMALL, decode=False)

    def job(seed, **options):
        return hosts.attention_job(SMALL, options, q_len=20, kv_len=32, seed=seed)

    apart = in_arena(job(4), bundles)
    apart.views = {name: view | {"home": name} for name, view in apart.views.items()}
    good = [job(0), job(1), job(2, scale=0.1), job(3, q_offset=2), apart, in_arena(job(5), bundles)]
    first = good[0]
    faults = {
        "its buffer has": replace(first, arrays=first.arrays | {"v": first.arrays["v"][:1]}),
        "needs the usage": replace(first, views={"k": {"usage": 4}}),
        'no size or option "sclae"': replace(first, sizes=first.sizes | {"sclae": 1}),
        "q_len must be an integer": replace(first, sizes=first.sizes | {"q_len": "20"}),
        'no key in q named "stride"': replace(
            apart, views=apart.views | {"q": apart.views["q"] | {"stride": 1}}
        ),
    }
    report = run(tmp_path, [*good, *faults.values()])
    assert "error" not in report
    for wanted, refusal in zip(faults, report["refusals"][len(good) :], strict=True):
        assert wanted in refusal
    hosts.check_results(tmp_path, good)


def test_q_k_and_v_as_slices_of_one_projection(tmp_path):
    """SmolLM2's heads, in which k starts 1152 bytes into a token's row."""
    spec = ag.Spec(dtype="float16", layout="bshd", q_heads_per_kv=3, causal=True)
    write_module(tmp_path, spec, device_file(tmp_path))
    jobs = [hosts.attention_job(spec, kv_heads=3, q_len=n, kv_len=n) for n in (40, 3)]
    for job in jobs:
        fused = np.concatenate([job.arrays[name] for name in "qkv"], axis=2)
        strides = [stride // 2 for stride in fused.strides]
        for name, first in zip("qkv", (0, 9 * 64, 12 * 64), strict=True):
            job.arrays[name] = fused.reshape(-1)[first:]
            job.views[name] = dict(home="qkv", offset=2 * first, strides=strides)
    # Nothing is copied: one dispatch for prefill, and two for decoding.
    assert assert_right(tmp_path, jobs)["bindGroups"] == 3


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("everything", {}),
        ("packed queries on pages", dict(dtype="bfloat16")),
        ("rope from tables", dict(dtype="float16", v_head_dim=5)),
    ],
)
def test_every_array_in_one_arena(tmp_path, name, fields):
    spec = ag.Spec(**{"head_dim": 16} | specs.ALL[name] | fields)
    bundles = write_module(tmp_path, spec)
    jobs = [hosts.attention_job(spec, q_len=n, kv_len=70, seed=n) for n in (41, 3)]
    assert_right(tmp_path, [in_arena(job, bundles) for job in jobs], plain=True)


def test_an_arena_costs_prefill_one_copy_and_decoding_none(tmp_path):
    bundles = write_module(tmp_path, SMALL)
    for q_len in (40, 1):
        job = in_arena(hosts.attention_job(SMALL, q_len=q_len, kv_len=50), bundles)
        assert assert_right(tmp_path, [job])["bindGroups"] == 2


def test_an_output_with_gaps_keeps_what_lies_in_them(tmp_path):
    bundles = write_module(tmp_path, SMALL, decode=False)
    job = hosts.attention_job(SMALL, q_len=20, kv_len=200)
    wide, check = np.full((*job.arrays["out"].shape[:3], 12), 7, np.float32), job.check

    def check_with_gaps(out):
        check(out[..., :8])
        assert (out[..., 8:] == 7).all()

    job.arrays["out"], job.check = wide, check_with_gaps
    job.views["out"] = dict(strides=[stride // 4 for stride in wide.strides])
    assert_right(tmp_path, [in_arena(job, bundles)])


def test_slices_of_arrays_in_an_arena(tmp_path):
    spec = ag.Spec(head_dim=16, takes=("bias", "lse"))
    bundles = write_module(tmp_path, spec, decode=False)
    job = in_arena(hosts.attention_job(spec, q_len=30, kv_len=500), bundles)
    report = assert_right(tmp_path, [job], largestBinding=24 * 1024)
    assert report["slicedShaders"] == 1
    assert report["largestBound"] <= 24 * 1024


@pytest.mark.parametrize("kernel", ["append", "merge"])
def test_append_and_merge_in_an_arena(tmp_path, kernel):
    spec, job = getattr(hosts, kernel.upper()), getattr(hosts, f"{kernel}_job")()
    assert_right(tmp_path, [in_arena(job, write_module(tmp_path, spec, kernel=kernel))])
