"""The JS, Rust and C++ hosts against the test vectors, around empty kernels and with no GPU."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from attngen.hosts import cpp, javascript, rust
from attngen.hosts.arrays import callers_arrays
from attngen.hosts.bundles import Bundle, Carried, Destination
from attngen.program import Program
from attngen.program.arch import PRESETS
from tests.integration import cpp_programs, rust_programs
from tests.support import vectors


def bundles(arch, programs):
    return [Bundle(Destination(arch, PRESETS[arch]), programs)]


def assert_refuses(message, gives):
    assert message.startswith(f"For this kernel, {gives['refusal']}; found")


@pytest.mark.parametrize("kernel", vectors.stored("wgsl"), ids=lambda kernel: kernel["name"])
def test_javascript(tmp_path, kernel):
    programs = [
        Carried(f"{i} False", x["manifest"], Program(f"{i} True", x.get("sliced", x["manifest"])))
        for i, x in enumerate(kernel["programs"])
    ]
    (module := tmp_path / "host.mjs").write_text(
        javascript.module_source(bundles("portable", programs))
    )
    order = {
        "module": str(module),
        "names": [array["name"] for array in callers_arrays(programs[0].manifest)],
        "calls": kernel["calls"],
        "largestBinding": vectors.DEVICE["max_binding_bytes"],
    }
    command = ["node", Path(__file__).with_name("run_vectors.js")]
    results = json.loads(subprocess.check_output(command, input=json.dumps(order), text=True))
    for call, found in zip(kernel["calls"], results, strict=True):
        gives = call["gives"]
        assert found["launches"] == gives.get("launches", [])
        if "refusal" in gives:
            assert_refuses(found["refusal"], gives)
            continue
        assert "refusal" not in found
        assert set(found["shaders"]) <= {f"{gives['program']} {gives['sliced']}"}
        assert found["scratch"] == {name: n + -n % 4 for name, n in gives["scratch"].items() if n}


def empty_cuda_program(manifest):
    source = f"struct Params {{ char bytes[{manifest['params']['bytes']}]; }};\n"
    for launch in manifest["passes"]:
        source += f'extern "C" __global__ void {launch["entry"]}() {{\n}}\n'
    return Carried(source, manifest, None)


def call_source(kernel, call):
    """With a workspace of its own, whose allocations are then this call's scratch."""
    names = [array["name"] for array in callers_arrays(kernel["programs"][0]["manifest"])]
    views = {
        name: call["arrays"].get(name, {}) | {"pointer": f"(void*)({place + 1}ull << 44)"}
        for place, name in enumerate(names)
    }
    launch = cpp_programs.launch_source(kernel["name"], views, call["sizes"])
    return cpp_programs.reported(kernel["name"], f"Workspace workspace; {launch}")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on PATH")
def test_cpp(tmp_path):
    kernels = vectors.stored("cuda")
    for kernel in kernels:
        programs = [empty_cuda_program(x["manifest"]) for x in kernel["programs"]]
        header = cpp.header_source(kernel["name"], bundles("sm_90", programs))
        (tmp_path / f"{kernel['name']}.cuh").write_text(header)
    calls = [(kernel, call) for kernel in kernels for call in kernel["calls"]]
    body = "".join(call_source(*pair) for pair in calls)
    cpp_programs.build_main(tmp_path, [x["name"] for x in kernels], body, ["-arch=sm_90a"])
    for (kernel, call), events in zip(calls, cpp_programs.run(tmp_path, "recording"), strict=True):
        gives, refusal = call["gives"], cpp_programs.refusal_of(events)
        if "refusal" in gives:
            assert_refuses(refusal, gives)
            assert len(events) == 1
            continue
        assert refusal is None
        manifest = kernel["programs"][gives["program"]]["manifest"]
        cpp_programs.assert_launches(manifest, gives["launches"], events)
        # One block for each role. That of the counters starts with room for empty arrays.
        blocks = dict(scratch=0, zeroed_scratch=0, counters=256 * bool(gives["launches"]))
        for array in manifest["arrays"]:
            if size := gives["scratch"].get(array["name"]):
                blocks[array["role"]] += size + -size % 256
        assert [x["bytes"] for x in events if "allocated" in x] == list(
            filter(None, blocks.values())
        )


@rust_programs.needs_rustc
def test_rust(tmp_path):
    kernels, calls = vectors.stored("wgsl"), []
    for kernel in kernels:
        programs = [
            Carried(
                f"{i} False", x["manifest"], Program(f"{i} True", x.get("sliced", x["manifest"]))
            )
            for i, x in enumerate(kernel["programs"])
        ]
        source = rust.file_source(bundles("portable", programs))
        (tmp_path / f"{kernel['name']}.rs").write_text(source)
        names = [array["name"] for array in callers_arrays(programs[0].manifest)]
        for call in kernel["calls"]:
            views = {name: call["arrays"].get(name, {}) | {"size": 2**50} for name in names}
            calls.append(rust_programs.call_source(kernel["name"], views, call["sizes"]))
    plans = rust_programs.plans(tmp_path, [kernel["name"] for kernel in kernels], calls)
    for gives, plan in zip((x["gives"] for k in kernels for x in k["calls"]), plans, strict=True):
        if "refusal" in gives:
            assert_refuses(plan["refusal"], gives)
            continue
        assert plan["source"] == f"{gives['program']} {gives['sliced']}"
        launches = [launch for submission in plan["submissions"] for launch in submission]
        bound = {x[1]: x[3] for launch in launches for x in launch.pop("bindings")}
        assert launches == gives["launches"]
        reserved = {name: size for name, size, _ in plan["scratch"]}
        for name, size in gives["scratch"].items():
            assert reserved[name] == max(size + -size % 4, 64) >= bound.get(f"scratch {name}", 0)
