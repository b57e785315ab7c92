"""The C++ header: built with nvcc, held to its manifest, and on a GPU compared with the oracle."""

import functools
import os
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import attngen as ag
from attngen.conformance import specs
from attngen.program import faults, formula
from tests.integration import cpp_programs
from tests.support import gallery, hosts
from tests.support.backends import assert_close, qkv

EXAMPLE = Path(__file__).parents[2] / "examples" / "cpp" / "attend.cu"
PLAIN = ag.Spec(head_dim=64, dtype="float16", causal=True)

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on PATH")


@pytest.fixture(autouse=True)
def _no_warnings(tmp_path):
    yield
    assert (tmp_path / "warnings").read_text() == ""


@functools.cache
def capability():
    """That of the first GPU, or 0. Asks the driver's own tool, since nothing here needs CuPy."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        return round(10 * float(subprocess.check_output(query, text=True).split()[0]))
    except (OSError, subprocess.CalledProcessError):
        if os.environ.get("ATTNGEN_TEST_CUDA"):
            raise
        return 0


def gpu_runs(arch):
    return capability() == 90 if arch == "sm_90" else capability() >= int(arch.removeprefix("sm_"))


def stated_flags(header):
    return shlex.split(header.read_text().splitlines()[2].partition("nvcc")[2])


def assert_right(folder, calls, arch, flags, refused=()):
    """`calls` are a header's name, a job and the manifest that should serve it."""
    jobs, listed = [job for _, job, _ in calls], [(name, job) for name, job, _ in calls]
    listed += [("attention", refused[wanted]) for wanted in refused]
    cpp_programs.build(folder, listed, flags)
    recorded, earlier = cpp_programs.run(folder, "recording", [job for _, job in listed]), []
    for (_, job, manifest), events in zip(calls, recorded, strict=False):
        assert cpp_programs.refusal_of(events) is None
        cpp_programs.assert_follows(manifest, job, events, earlier)
        earlier += events
    for wanted, events in zip(refused, recorded[len(calls) :], strict=True):
        assert wanted in cpp_programs.refusal_of(events)
        assert not any("grid" in event for event in events)
    if gpu_runs(arch):
        ran = cpp_programs.run(folder, "real", [job for _, job in listed])
        assert [cpp_programs.refusal_of(events) for events in ran[: len(jobs)]] == [None] * len(
            jobs
        )
        hosts.check_results(folder, jobs)


def attention_calls(spec, arch, jobs):
    decode, prefill = (
        ag.emit(spec, arch=arch, schedule=ag.Schedule(decode=x)).manifest for x in (True, False)
    )
    return [
        ("attention", job, decode if formula.evaluate(decode["suits"], job.sizes) else prefill)
        for job in jobs
    ]


@pytest.mark.parametrize("path", sorted(gallery.FOLDER.glob("cuda/*.cu")), ids=lambda p: p.stem)
def test_bare_source_builds_too(tmp_path, path):
    chip = path.stem[:5].replace("90", "90a")
    target = f"-gencode=arch={chip.replace('sm', 'compute')},code={chip}"
    cpp_programs.nvcc(tmp_path, target, "-diag-suppress=177", "-c", path, "-o", "kernel.o")


@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_the_example(tmp_path, arch):
    hosts.emit(tmp_path, PLAIN, f"--host cpp --arch {arch}")
    flags = stated_flags(tmp_path / "attention.cuh")
    cpp_programs.nvcc(tmp_path, *flags, "-I.", EXAMPLE, "-o", "attend")
    attend, paths = tmp_path / "attend", [tmp_path / name for name in ("q", "k", "v", "out")]
    assert "Give BATCH" in subprocess.run([attend], capture_output=True, text=True).stderr
    for q_len in (300, 2) if gpu_runs(arch) else ():
        q, k, v = qkv(2, 3, 300, 64, dtype="float16")
        for path, array in zip(paths, (q := q[:, :, :q_len], k, v), strict=False):
            path.write_bytes(array.tobytes())
        subprocess.run([attend, "2", "3", str(q_len), "300", *paths], check=True)
        assert_close(np.fromfile(paths[3], np.float16).reshape(q.shape), q, k, v, causal=True)


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        ("rope with two lists", "sm_90"),
        ("everything", "sm_90"),
        ("packed queries on pages", "sm_80"),
        ("listed tiles", "sm_80"),
    ],
)
def test_programs_of_several_passes(tmp_path, name, arch):
    spec = ag.Spec(**{"head_dim": 32, "dtype": "bfloat16"} | specs.ALL[name])
    hosts.emit(tmp_path, spec, f"--host cpp --arch {arch}")
    calls = attention_calls(spec, arch, hosts.attention_jobs(spec))
    assert_right(tmp_path, calls, arch, stated_flags(tmp_path / "attention.cuh"))


def test_backward(tmp_path):
    hosts.emit(tmp_path, hosts.BACKWARD, "--host cpp --arch sm_80 --kernel backward --wrt bias")
    manifest = ag.Program.load(tmp_path / "backward.cu").manifest
    calls = [("backward", hosts.backward_job(q_len), manifest) for q_len in (40, 0)]
    assert_right(tmp_path, calls, "sm_80", stated_flags(tmp_path / "backward.cuh"))


def test_float32_with_tables_of_several_ranks(tmp_path):
    def score_mod(score, b, h, q_idx, kv_idx, *, gain, grid):
        column = (q_idx - kv_idx) * 2**20 // 3 % 7
        return np.maximum(gain * score, -9) + grid[h, column] + 2 ** (h % 2)

    inputs = {"gain": ag.Input("float32", 0), "grid": ag.Input("float32", 2)}
    spec = ag.Spec(head_dim=10, score_mod=score_mod, inputs=inputs, **specs.ALL["rope from tables"])
    hosts.emit(tmp_path, spec, "--host cpp --arch sm_75")
    calls = attention_calls(spec, "sm_75", hosts.attention_jobs(spec))
    assert_right(tmp_path, calls, "sm_75", stated_flags(tmp_path / "attention.cuh"))


@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_a_fault_that_a_kernel_reports_is_thrown_once(tmp_path, arch):
    """By the next launch of any header, and also when the call was replayed from a graph."""
    spec = replace(PLAIN, takes=("kv_lens",))
    hosts.emit(tmp_path, spec, f"--host cpp --arch {arch}")
    hosts.emit(tmp_path, hosts.MERGE, f"--host cpp --arch {arch} --kernel merge")
    good = hosts.attention_job(spec, q_len=20, kv_len=40)
    bad = replace(good, arrays=good.arrays | {"kv_lens": good.arrays["kv_lens"] + 41})
    jobs = [good, bad, hosts.merge_job(), good]
    names = ["attention", "attention", "merge", "attention"]
    steps = [(x, cpp_programs.job_source(i, x, jobs[i])) for i, x in enumerate(names)]
    replayed = """
        if (!std::getenv("ATTNGEN_TEST_GRAPH")) return 0;
        cudaGraph_t graph; cudaGraphExec_t replay;
        check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        attngen_attention::launch(arrays, sizes, workspace, stream);
        check(cudaStreamEndCapture(stream, &graph));
        check(cudaGraphInstantiateWithFlags(&replay, graph, 0));
        check(cudaMemcpy((void*)arrays.kv_lens.data, load("1.kv_lens"), 8, cudaMemcpyDefault));
        check(cudaGraphLaunch(replay, stream));
        check(cudaStreamSynchronize(stream));
        workspace.throw_if_faulted();"""
    steps.append(("attention", steps[-1][1] + replayed))
    body = "".join(cpp_programs.reported(*step) for step in steps)
    cpp_programs.build_main(tmp_path, names[1:3], body, stated_flags(tmp_path / "attention.cuh"))

    def thrown(program, **environment):
        found = map(cpp_programs.refusal_of, cpp_programs.run(tmp_path, program, jobs, environment))
        return [text and faults.FAULTS["BAD_LENGTH"] in text for text in found]

    assert thrown("recording", FAULTY_SYNCHRONISATION="2") == [None, None, True, None, None]
    if gpu_runs(arch):
        assert thrown("real", ATTNGEN_TEST_GRAPH="1") == [None, None, True, None, True]


def test_three_headers_in_one_file_and_bad_calls(tmp_path):
    hosts.emit(tmp_path, PLAIN, "--host cpp --arch sm_90")
    jobs = [hosts.strided_job(PLAIN), hosts.keyless_job(PLAIN)]
    calls = attention_calls(PLAIN, "sm_90", jobs)
    for name, spec, job in (
        ("append", hosts.APPEND, hosts.append_job()),
        ("merge", hosts.MERGE, hosts.merge_job()),
    ):
        hosts.emit(tmp_path, spec, f"--host cpp --kernel {name}")
        calls.append((name, job, ag.Program.load(tmp_path / f"{name}.cu").manifest))
    good = hosts.attention_job(PLAIN, q_len=20, kv_len=32)

    def view(name, **parts):
        return replace(good, views={name: parts})

    refused = {
        "heads must be set, from 0": replace(good, sizes={"batch": 2}),
        "q_offset must be set, from": replace(good, sizes=good.sizes | {"q_offset": 2**40}),
        "scale must be finite": replace(good, sizes=good.sizes | {"scale": "INFINITY"}),
        "k is null": view("k", pointer="nullptr"),
        "v must start at a multiple of 16": view("v", pointer="(char*)arrays.k.data + 2"),
        "q must have the shape [2, 2, 20, 64]": view("q", shape=[2, 20, 2, 64]),
        "q must have contiguous, aligned rows": view("q", strides=[2560, 1280, 63, 1]),
        "k needs a stride for each axis": view("k", strides=[2048, 64, 1]),
        "out is written, so it cannot overlap": view("out", strides=[2560, 64, 64, 1]),
        "out is written, and overlaps q": view("out", pointer="(char*)arrays.q.data + 16"),
    }
    assert_right(tmp_path, calls, "sm_90", ["-arch=sm_90a"], refused)


def test_a_bundle_falls_back_to_what_was_built(tmp_path):
    """Without the `a`, nvcc has no wgmma. Two files of one program may each include the header."""
    hosts.emit(tmp_path, PLAIN, "--host cpp --arch sm_80 --arch sm_90 --no-decode")
    job = hosts.attention_job(PLAIN, q_len=150, kv_len=200)
    (tmp_path / "other.cu").write_text("""
        #include "attention.cuh"
        void other(attngen_attention::Workspace& w) { attngen_attention::launch({}, {}, w); }
    """)
    cpp_programs.build(tmp_path, [("attention", job)], ["-arch=sm_90"])
    cpp_programs.nvcc(tmp_path, "-arch=sm_90", "main.o", "other.cu", "-o", "real")
    if gpu_runs("sm_90"):
        assert cpp_programs.refusal_of(*cpp_programs.run(tmp_path, "real", [job])) is None
        hosts.check_results(tmp_path, [job])
