"""The emitted Rust file: its plans against the oracle, its refusals, and its choice of a bundle."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import attngen as ag
from attngen.conformance import specs
from attngen.runtime import open_device
from tests.integration import rust_programs
from tests.support import hosts

pytestmark = rust_programs.needs_rustc
SMALL = ag.Spec(head_dim=8, causal=True)
FILLER = b"\xff"


def laid_out(job):
    """The job's views and its buffers' bytes. Arrays may name a `buffer` to share."""
    views, contents = {}, {}
    for name, array in job.arrays.items():
        is_table = name.startswith(("in_", "rope_", "mask", "bias", "key_")) or name.endswith(
            ("positions", "scale")
        )
        view = dict(buffer=name, offset=0) | ({"shape": array.shape} if is_table else {})
        views[name] = view = view | job.views.get(name, {})
        content = contents.setdefault(view["buffer"], bytearray())
        end = view["offset"] + array.nbytes
        content += FILLER * max(end + -end % 4 + 4 - len(content), 0)
        content[view["offset"] : end] = array.tobytes()
    views = {name: x | {"size": len(contents[x["buffer"]])} for name, x in views.items()}
    return {n: {k: v for k, v in x.items() if v is not None} for n, x in views.items()}, contents


def planned(folder, jobs, host="attention", **device):
    calls = [rust_programs.call_source(host, laid_out(x)[0], x.sizes, **device) for x in jobs]
    return rust_programs.plans(folder, [host], calls)


def assert_right(folder, jobs, host="attention", **device):
    launcher = rust_programs.Launcher(open_device("wgsl").handle)
    plans = planned(folder, jobs, host, **device)
    for job, plan in zip(jobs, plans, strict=True):
        assert "refusal" not in plan, plan["refusal"]
        (views, before), found = laid_out(job), []
        after = {name: bytearray(x) for name, x in launcher.launch(plan, before).items()}
        for name in job.written:
            like, buffer, start = job.arrays[name], views[name]["buffer"], views[name]["offset"]
            own = slice(start, start + like.nbytes + -like.nbytes % 4)
            found.append(
                np.frombuffer(after[buffer][own], like.dtype, like.size).reshape(like.shape)
            )
            after[buffer][own] = before[buffer][own]
        job.check(*found)
        assert after == before, "bytes outside the outputs changed"
    return plans


def fused(job, buffer, names, start, step):
    """These arrays one after another in one buffer, each at a multiple of `step` bytes."""
    for name in names:
        job.views[name] = job.views.get(name, {}) | dict(buffer=buffer, offset=start)
        start += job.arrays[name].nbytes + -job.arrays[name].nbytes % step
    return job


@pytest.mark.parametrize(
    ("name", "arch"),
    [("packed rope with everything", "portable"), ("packed queries on pages", "mobile")],
)
def test_plans_give_the_oracles_results(tmp_path, name, arch):
    spec = ag.Spec(**{"head_dim": 16} | specs.ALL[name])
    hosts.emit(tmp_path, spec, f"--host rust --arch {arch}")
    offered = open_device("wgsl").arch
    device = dict(subgroup_size=offered.subgroup_size, max_compute_workgroup_storage_size=32768)
    plans = assert_right(tmp_path, hosts.attention_jobs(spec)[:3], shader_f16=True, **device)
    assert len({plan["source"] for plan in plans}) == 2
    assert plans[0]["copies"]
    assert plans[0]["arch"] == (arch if offered.subgroup_size >= 8 else "portable")


def test_key_blocks(tmp_path):
    spec = ag.Spec(head_dim=16, **specs.LISTED["listed tiles"])
    hosts.emit(tmp_path, spec, "--host rust --arch portable")
    plans = assert_right(tmp_path, hosts.attention_jobs(spec)[:3])
    assert len({plan["source"] for plan in plans}) == 2


def test_views_options_empty_calls_and_any_aligned_offset(tmp_path):
    spec = replace(SMALL, dtype="float16", takes=("lse",))
    hosts.emit(tmp_path, spec, "--host rust")
    jobs = [hosts.strided_job(spec), hosts.keyless_job(spec)]
    jobs.append(hosts.attention_job(spec, q_len=0, kv_len=5))
    for job in (hosts.strided_job(spec), hosts.attention_job(spec, q_len=1, kv_len=70)):
        jobs.append(fused(fused(job, "qkv", "qkv", 1160, 8), "results", ("out", "lse"), 264, 256))
        job.views["lse"]["offset"] += 260
    plans = assert_right(tmp_path, jobs)
    assert [len(plan["submissions"]) for plan in plans] == [1, 1, 0, 1, 1]
    assert ["q_base" in plan["source"] for plan in plans] == [False] * 3 + [True] * 2


def test_arrays_larger_than_a_binding_run_in_slices(tmp_path):
    spec, largest = ag.Spec(head_dim=16, **specs.ALL["bias"]), 24 * 1024
    hosts.emit(tmp_path, spec, "--host rust")
    jobs = [hosts.attention_job(spec, q_len=n, kv_len=700, seed=n) for n in (40, 2)]
    fused(fused(jobs[0], "inputs", ("q", "k", "v", "bias"), 240, 16), "out", ["out"], 48, 16)
    for plan in assert_right(tmp_path, jobs, max_storage_buffer_binding_size=largest):
        sizes = [b[3] for launches in plan["submissions"] for x in launches for b in x["bindings"]]
        assert len(plan["submissions"]) > 1
        assert largest / 2 < max(sizes) <= largest


def test_scratch_that_must_start_as_zeros_is_cleared(tmp_path):
    spec = ag.Spec(**{"head_dim": 16} | specs.ALL["rope with two lists"])
    hosts.emit(tmp_path, spec, "--host rust")
    (plan,) = assert_right(tmp_path, [hosts.attention_job(spec, q_len=17, kv_len=17)])
    assert [name for name, _, clear in plan["scratch"] if clear] == ["rope_is_long"]


def test_backward(tmp_path):
    hosts.emit(tmp_path, hosts.BACKWARD, "--host rust --kernel backward --wrt bias")
    shifted = fused(hosts.backward_job(), "inputs", "qkv", 256, 256)
    assert_right(tmp_path, [hosts.backward_job(), hosts.backward_job(0), shifted], "backward")


def test_append_and_merge(tmp_path):
    hosts.emit(tmp_path, hosts.APPEND, "--host rust --kernel append")
    shifted = fused(hosts.append_job(), "new", ("k_new", "v_new"), 24, 8)
    assert_right(tmp_path, [hosts.append_job(), shifted], "append")
    (refused,) = planned(tmp_path, [shifted], "append", max_buffer_size=1024)
    assert "k_cache would need a binding of 3072 bytes" in refused["refusal"]
    hosts.emit(tmp_path, hosts.MERGE, "--host rust --kernel merge")
    jobs = [hosts.merge_job(), fused(hosts.merge_job(), "parts", "ab", 4, 4)]
    assert_right(tmp_path, jobs, "merge", max_buffer_size=1024)


def test_bad_calls_are_refused(tmp_path):
    spec = ag.Spec(head_dim=8, q_heads_per_kv=2, takes=("mask", "page_table", "kv_lens", "lse"))
    hosts.emit(tmp_path, spec, "--host rust")
    good, most = hosts.attention_job(spec, q_len=20, kv_len=32), 2**31 - 1

    def sizes(**changes):
        return replace(good, sizes=good.sizes | changes)

    def views(**parts):
        return replace(good, views=parts)

    faults = {
        "q_len must be at most 2147483647": sizes(q_len=2**31),
        "q is float32[2, 4, 21, 8] and needs 5376 bytes": sizes(q_len=21),
        "q is float32[2147483647, 2147483647,": sizes(batch=most, heads=most, q_len=64),
        "For this kernel, heads must be a multiple of 2": sizes(heads=3),
        "scale must be finite": sizes(scale="f32::NAN"),
        "offset of v must be a multiple of 16 bytes": views(v=dict(offset=8)),
        "offset of k must be a multiple of 256 bytes": views(k=dict(offset=16)),
        "must have contiguous rows": views(q=dict(strides=[640, 160, 7, 1])),
        "strides of k must be 4 numbers": views(k=dict(strides=[128, 8, 1])),
        "lse must be packed": views(lse=dict(strides=[20, 40, 1])),
        "out is written, so it cannot broadcast": views(out=dict(strides=[640, 0, 8, 1])),
        "out is written, so it cannot overlap itself": views(out=dict(strides=[640, 8, 8, 1])),
        "q must have the shape [2, 4, 20, 8]": views(q=dict(shape=[2, 20, 4, 8])),
        "out and q share a buffer": views(out=dict(buffer="q", offset=5120)),
        "out and lse overlap": views(lse=dict(buffer="out", offset=5116)),
        "The bindings of lse and out would overlap": views(out=dict(buffer="lse", offset=640)),
        "Only you know the shape of mask": views(mask=dict(shape=None)),
        "Each axis of mask must be at most": views(mask=dict(shape=[2**32, 32], strides=[0, 1])),
        "mask is bool[1, 1, 20, 32] and needs": views(
            mask=dict(shape=[20, 32], strides=[2**63, 1])
        ),
    }
    plans = planned(tmp_path, [good, *faults.values()])
    assert "refusal" not in plans[0]
    for wanted, plan in zip(faults, plans[1:], strict=True):
        assert wanted in plan["refusal"]


def test_the_best_bundle_that_the_device_offers_is_picked(tmp_path):
    hosts.emit(tmp_path, ag.Spec(head_dim=128, dtype="float16"), "--host rust --arch desktop")
    body = """
        use attention::*;
        let plain = Device::default();
        let full = Device {
            shader_f16: true, subgroup_size: 32, max_compute_workgroup_storage_size: 32768, ..plain
        };
        let say = |found: Result<Kernel, Error>| match found {
            Ok(kernel) => println!("{}", kernel.arch()),
            Err(error) => println!("{error}"),
        };
        say(Kernel::new(&full));
        say(Kernel::new(&Device { subgroup_size: 8, ..full }));
        say(Kernel::new(&Device { subgroup_size: 4, ..full }));
        say(Kernel::new(&plain));
        say(Kernel::with_arch("desktop", &Device { shader_f16: false, ..full }));
        say(Kernel::with_arch("sm_90", &full));
        say(Kernel::new(&Device { max_compute_workgroup_size_x: 64, ..plain }));
    """
    *picked, lacking, unknown, none = rust_programs.run(tmp_path, ["attention"], body, "2024")
    assert picked == ["desktop", "mobile", "portable", "portable"]
    assert lacking == "desktop needs the feature shader-f16."
    assert unknown.startswith('arch must be one of ["desktop", ')
    assert none.endswith("portable needs 128 invocations in a workgroup.")


def test_names_stay_text(tmp_path):
    arch = tmp_path / '"); \\ \r\u202e é {x}.json'
    arch.write_text((Path(__file__).parents[1] / "promised" / "page_result_v1.json").read_text())
    spec = ag.Spec(
        head_dim=4,
        mask_mod=lambda b, h, q_idx, kv_idx, *, type: type[kv_idx] > 0,
        inputs={"type": ag.Input("int32", 1)},
    )
    hosts.emit(tmp_path, spec, "--host rust --decode", "--arch", arch)
    body = """
        let device = attention::Device { subgroup_size: 4, ..Default::default() };
        let kernel = attention::Kernel::new(&device).unwrap();
        println!("{:?}\\n{:?}", kernel.arch().as_bytes(), kernel.programs()[0].source.as_bytes());
    """
    name, source = (bytes(json.loads(x)) for x in rust_programs.run(tmp_path, ["attention"], body))
    assert (name.decode(), source) == (arch.name, (tmp_path / "attention.wgsl").read_bytes())


def test_the_manuals_call(tmp_path):
    """Its first block of Rust, with strings for buffers."""
    manual = (Path(__file__).parents[2] / "docs" / "rust.md").read_text()
    command, code = (re.search(rf"```{x}\n(.*?)```", manual, re.DOTALL)[1] for x in ("sh", "rust"))
    hosts.attngen(command.removeprefix("attngen ").replace("-o src", f"-o {tmp_path}"))
    body = f"""
        #[derive(PartialEq)]
        struct Buffer(&'static str);
        impl Buffer {{ fn size(&self) -> u64 {{ 1 << 20 }} }}
        let [q, k, v, out] = ["q", "k", "v", "out"].map(Buffer);
        let call = || -> Result<usize, attention::Error> {{
            {code}
            Ok(plan.submissions[0].dispatches[0].bindings.len())
        }};
        println!("{{}}", call().unwrap());
    """
    assert rust_programs.run(tmp_path, ["attention"], body) == ["5"]
