"""The emitted ES module under Dawn, against the oracle."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import attngen as ag
from attngen.conformance import specs
from attngen.hosts import javascript
from attngen.hosts.bundles import bundles_for
from attngen.hosts.destinations import read_destination
from attngen.program.arch import SUBGROUP_MATRIX
from attngen.runtime.webgpu import cpu_driver, vendors
from tests.support import hosts

HERE = Path(__file__).parent
# Narrow enough for the subgroups of any driver.
NARROW = dict(
    target="wgsl",
    features=["shader-f16", "subgroups"],
    shared_bytes=32768,
    max_threads=256,
    subgroup_size=4,
    storage_buffers=8,
)
SMALL = ag.Spec(head_dim=8, causal=True)


def device_file(folder, name="narrow.json", **changes):
    (folder / name).write_text(json.dumps({"version": 1, "devices": [{"arch": NARROW | changes}]}))
    return folder / name


def write_module(folder, spec, *archs, kernel="attention", **schedule):
    """Without the page, whose cases take a second to make."""
    destinations = [read_destination(str(arch), "wgsl", spec) for arch in archs or ["portable"]]
    bundles = bundles_for(kernel, spec, destinations, ag.Schedule(**schedule), offsets=True)
    (folder / "attention.js").write_text(javascript.module_source(bundles))
    return bundles


def run(folder, jobs=(), module="attention.js", **order):
    (folder / "package.json").write_text('{"type": "module"}')
    hosts.write_arrays(folder, jobs)

    def array(number, job, name):
        is_table = name.startswith(("in_", "rope_", "mask", "bias", "key_")) or name.endswith(
            ("positions", "scale")
        )
        shape = {"shape": job.arrays[name].shape} if is_table else {}
        return {"file": str(folder / f"{number}.{name}")} | shape | job.views.get(name, {})

    calls = [
        dict(arrays={n: array(i, job, n) for n in job.arrays}, sizes=job.sizes, written=job.written)
        for i, job in enumerate(jobs)
    ]
    cpu_driver.activate()
    libraries = [os.environ.get("LD_LIBRARY_PATH"), str(cpu_driver.prefix() / "lib")]
    result = subprocess.run(
        ["node", HERE / "run_module.js"],
        input=json.dumps({"module": str(folder / module), "calls": calls} | order),
        env=os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries))},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(result.stdout)


def assert_right(folder, jobs, **order):
    report = run(folder, jobs, **order)
    assert "error" not in report, report["error"]
    assert report["refusals"] == [None] * len(jobs)
    assert report["strayBytes"] == 0
    hosts.check_results(folder, jobs)
    return report


@pytest.mark.parametrize(
    ("name", "is_plain"),
    [
        ("everything", True),
        ("packed rope with everything", True),
        ("rope in an odd head", True),
        ("rope from tables", False),
        ("grouped bshd", False),
        ("packed queries on pages", False),
        ("listed tiles", True),
        ("counted lists", True),
    ],
)
def test_many_calls_before_one_submit(tmp_path, name, is_plain):
    spec = ag.Spec(**{"head_dim": 16} | specs.ALL[name])
    write_module(tmp_path, spec, device_file(tmp_path))
    report = assert_right(tmp_path, hosts.attention_jobs(spec), plain=is_plain)
    assert report["slicedShaders"] == 0
    assert report["arch"] == ("portable" if is_plain else "narrow.json")


def test_subgroup_matrices_are_picked_at_the_devices_own_size(tmp_path):
    """The CPU driver has 8 lanes and matrices of 8, and NVIDIA's GPUs have 32 and 16."""
    spec = ag.Spec(head_dim=16, dtype="float16", causal=True, rope=specs.HALF, takes=("lse",))
    features = [*NARROW["features"], SUBGROUP_MATRIX]
    eight = device_file(tmp_path, "eight.json", features=features, subgroup_size=8, matrix_size=8)
    bundles = write_module(tmp_path, spec, "dawn-matrix", eight, decode=False)
    needs = [bundle.programs[0].manifest["requires"] for bundle in bundles]
    assert [requires.get("matrix_size") for requires in needs] == [16, 8, None, None]
    jobs = [*hosts.attention_jobs(spec), hosts.strided_job(spec), hosts.keyless_job(spec)]
    assert assert_right(tmp_path, jobs)["arch"] in ("dawn-matrix", "eight.json")
    large = hosts.attention_job(spec, q_len=150, kv_len=1000)
    assert_right(tmp_path, [large], largestBinding=24 * 1024)
    # With the widths swapped, only its matrices speak against the other bundle.
    needs[0]["subgroup_size"], needs[1]["subgroup_size"] = 8, 32
    (tmp_path / "attention.js").write_text(javascript.module_source(bundles))
    assert run(tmp_path)["arch"] == "mobile"


def test_views_options_and_empty_calls_inside_an_open_pass(tmp_path):
    hosts.emit(tmp_path, SMALL, "--host js --q-len 64")
    shifted, rowless = hosts.strided_job(SMALL), hosts.attention_job(SMALL, q_len=0, kv_len=5)
    shifted.views |= {"q": {"offset": 256}, "out": {"offset": 512}}
    assert_right(tmp_path, [shifted, hosts.keyless_job(SMALL), rowless], inPass=True)


def test_backward(tmp_path):
    hosts.emit(tmp_path, hosts.BACKWARD, "--host js --kernel backward --wrt bias")
    assert_right(tmp_path, [hosts.backward_job(), hosts.backward_job(0)], module="backward.js")


def test_append_and_merge(tmp_path):
    hosts.emit(tmp_path, hosts.APPEND, "--host js --kernel append")
    assert_right(tmp_path, [hosts.append_job()], module="append.js")
    hosts.emit(tmp_path, hosts.MERGE, "--host js --kernel merge")
    assert_right(tmp_path, [hosts.merge_job()], module="merge.js")
    assert_right(tmp_path, [hosts.merge_job()], module="merge.js", largestBinding=1024)
    refused = run(tmp_path, [hosts.append_job()], module="append.js", largestBinding=1024)
    assert "k_cache would need a binding of 3072 bytes" in refused["refusals"][0]


@pytest.mark.parametrize("name", ["sinks", "rope with two lists", "bias"])
def test_arrays_larger_than_a_binding_run_in_slices(tmp_path, name):
    spec, largest = ag.Spec(**{"head_dim": 16} | specs.ALL[name]), 24 * 1024
    write_module(tmp_path, spec)
    jobs = [hosts.attention_job(spec, q_len=n, kv_len=1000, seed=n) for n in (300, 2)]
    jobs += [hosts.strided_job(spec, q_len=400, kv_len=500)] if name == "sinks" else []
    report = assert_right(tmp_path, jobs, largestBinding=largest, submits=name == "bias")
    assert report["slicedShaders"] == 2
    assert largest / 2 < report["largestBound"] <= largest
    assert (report["submissions"] > 12) == (name == "bias")


def test_slices_are_as_long_as_in_python(tmp_path):
    write_module(tmp_path, ag.Spec(head_dim=16))
    kinds = [("nvidia", ""), ("nvidia", "lovelace"), ("nvidia", "kepler"), ("intel", "gen-9")]
    infos = [dict(vendor=vendor, architecture=name) for vendor, name in kinds]
    works = f"{json.dumps(infos)}.map((adapterInfo) => mostWork({{ adapterInfo }}))"
    script = f"{(tmp_path / 'attention.js').read_text()}\nconsole.log(JSON.stringify({works}));"
    printed = subprocess.check_output(["node", "--input-type=module"], input=script, text=True)
    assert json.loads(printed) == list(map(vendors.most_work, infos))


def test_bad_calls_are_refused_and_record_nothing(tmp_path):
    spec = ag.Spec(head_dim=8, q_heads_per_kv=2, takes=("mask", "page_table"))
    write_module(tmp_path, spec, decode=False)
    good = hosts.attention_job(spec, q_len=20, kv_len=32)

    def sizes(**changes):
        return replace(good, sizes=good.sizes | changes)

    def view(name, **parts):
        return replace(good, views={name: parts})

    faults = {
        "q_len must be an integer from 0": sizes(q_len=1.5),
        "pages must be an integer from 0 to 2147483647; found null": sizes(pages=None),
        'takes no size or option "qlen"': sizes(qlen=1),
        "q is float32[2, 4, 21, 8] and needs 5376 bytes": sizes(q_len=21),
        "For this kernel, heads must be a multiple of 2": sizes(heads=3),
        "scale must be finite": sizes(scale=1e39),
        'q_offset must be "end" or an integer': sizes(q_offset="start"),
        "k needs the usage GPUBufferUsage.STORAGE": view("k", usage=4),
        "offset of v must be a multiple of 16 bytes; found 4": view("v", offset=4),
        "must have contiguous rows": view("q", strides=[640, 160, 7, 1]),
        "strides of k must be 4 integers": view("k", strides=[128, 8, 1]),
        "out is written, so it cannot broadcast": view("out", strides=[640, 0, 8, 1]),
        "out is written, so it cannot overlap itself": view("out", strides=[640, 8, 8, 1]),
        "q must have the shape [2, 4, 20, 8]": view("q", shape=[2, 20, 4, 8]),
        "out and q overlap": view("out", home="q", offset=5104),
        "Only you know the shape of mask": view("mask", shape=None),
        'takes no array "bias"': replace(good, arrays=good.arrays | {"bias": np.zeros(1)}),
        "takes page_table, which the call lacks": replace(
            good, arrays={k: v for k, v in good.arrays.items() if k != "page_table"}
        ),
    }
    report = run(tmp_path, [good, *faults.values()])
    assert "error" not in report
    for wanted, refusal in zip(faults, report["refusals"][1:], strict=True):
        assert refusal.startswith("InputError: ")
        assert wanted in refusal
    hosts.check_results(tmp_path, [good])


def test_the_best_bundle_that_the_device_offers_is_picked(tmp_path):
    spec, narrow = ag.Spec(head_dim=16, dtype="float16"), device_file(tmp_path)
    write_module(
        tmp_path, spec, device_file(tmp_path, "half.json", features=["shader-f16"]), narrow
    )
    assert run(tmp_path)["arch"] == "narrow.json"
    report = run(tmp_path, descriptor={"requiredFeatures": ["shader-f16"]})
    assert report["arch"] == "half.json"
    assert report["passedOver"] == [dict(arch="narrow.json", reason="needs the feature subgroups")]
    assert run(tmp_path, options={"arch": "portable"})["arch"] == "portable"
    assert (
        "needs the feature shader-f16"
        in run(tmp_path, plain=True, options={"arch": "half.json"})["error"]
    )
    assert "arch must be one of" in run(tmp_path, options={"arch": "sm_90"})["error"]


def test_a_subgroup_width_needs_both_the_adapters_word_and_the_probe(tmp_path):
    bundles = write_module(tmp_path, SMALL, device_file(tmp_path), decode=True)

    def reason(requires, **info):
        bundles[0].programs[0].manifest["requires"].update(requires)
        (tmp_path / "attention.js").write_text(javascript.module_source(bundles))
        report = run(tmp_path, adapterInfo=info)
        return report["passedOver"][0]["reason"] if report["passedOver"] else None

    assert reason(dict(subgroup_size=8), subgroupMinSize=4) == "needs subgroups of 8"
    assert reason(dict(subgroup_size=128), subgroupMinSize=128) == "needs subgroups of 128"
    square = dict(componentType="f16", resultComponentType="f32", M=8, N=8, K=8)
    fixed = dict(subgroupMinSize=4, subgroupMaxSize=4, subgroupMatrixConfigs=[square])
    matrices = dict(subgroup_size=4, matrix_size=8)
    assert reason(matrices, **fixed) is None
    assert reason(matrices, **fixed | dict(subgroupMaxSize=8)) == "needs subgroups of exactly 4"
    assert reason(dict(matrix_size=16), **fixed) == "needs subgroup matrices of size 16"
    apples = dict(matrix_size=8, matrix_type="f32")
    assert reason(apples, **fixed) == "needs subgroup matrices of size 8 in f32"
    square["componentType"] = "f32"
    assert reason(apples, **fixed) is None


def check_types(folder, code):
    (folder / "use.ts").write_text(code)
    modules = HERE / "node_modules"
    flags = ["--noEmit", "--strict", "--target", "es2022", "--module", "preserve"]
    types = modules / "@webgpu" / "types" / "dist" / "index.d.ts"
    subprocess.run([modules / ".bin" / "tsc", *flags, types, folder / "use.ts"], check=True)


def test_the_declarations(tmp_path):
    spec = ag.Spec(head_dim=8, takes=("mask", "kv_lens"))
    hosts.emit(tmp_path, spec, "--host js --q-len 64")
    check_types(
        tmp_path,
        """
        import { deviceDescriptor, load } from "./attention.js";
        declare const adapter: GPUAdapter, b: GPUBuffer;
        const device = await adapter.requestDevice(deviceDescriptor(adapter));
        const kernel = await load(device, { arch: "portable" });
        const arrays = { q: b, k: b, v: { buffer: b, offset: 0 }, out: b, kv_lens: b };
        const sizes = { batch: 1, heads: 1, q_len: 1, kv_len: 1 }, mask = { buffer: b, shape: [1] };
        kernel.encode(device.createCommandEncoder(), { ...arrays, mask }, { ...sizes, scale: 1 });
        kernel.prepare({ ...arrays, mask }, sizes).encode(device.createCommandEncoder());
        // @ts-expect-error: a mask needs its shape
        kernel.encode(device.createCommandEncoder(), { ...arrays, mask: b }, sizes);
    """,
    )
