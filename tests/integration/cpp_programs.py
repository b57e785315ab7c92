"""Build C++ programs that make jobs' calls, and check what they ask of a recording runtime."""

import json
import os
import re
import struct
import subprocess
from pathlib import Path

from tests.support import hosts, vectors

RECORDER = Path(__file__).with_name("recording_runtime.cpp")

PRELUDE = r"""
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::logic_error(cudaGetErrorString(status));
}

void* load(const char* path) {
  std::ifstream file(path, std::ios::binary);
  const std::string content{std::istreambuf_iterator<char>(file), {}};
  void* pointer = nullptr;
  if (content.size()) {
    check(cudaMalloc(&pointer, content.size()));
    check(cudaMemcpy(pointer, content.data(), content.size(), cudaMemcpyHostToDevice));
  }
  std::printf("{\"file\": \"%s\", \"address\": %zu}\n", path, size_t(pointer));
  return pointer;
}

void save(const char* path, const void* pointer, size_t bytes) {
  std::string content(bytes, 0);
  check(cudaDeviceSynchronize());
  if (bytes) check(cudaMemcpy(content.data(), pointer, bytes, cudaMemcpyDeviceToHost));
  std::ofstream(path, std::ios::binary) << content;
}
"""


def launch_source(name, views, sizes):
    """Each view has a `pointer`, and may have a `shape` and `strides`."""
    lines = ["Arrays arrays; Sizes sizes;"]
    for key, view in views.items():
        axes = (", ".join(map(str, view.get(part) or ())) for part in ("shape", "strides"))
        lines.append("arrays.{} = {{{}, {{{}}}, {{{}}}}};".format(key, view["pointer"], *axes))
    lines += [f"sizes.{key} = {'AT_END' if x == 'end' else x};" for key, x in sizes.items()]
    return " ".join([*lines, f"attngen_{name}::launch(arrays, sizes, workspace, stream);"])


def reported(name, statements):
    """As one of the calls that `run` lists."""
    return f"""
      std::puts("{{\\"call\\": 1}}");
      try {{ using namespace attngen_{name}; {statements}
      }} catch (const std::runtime_error& error) {{
        std::printf("{{\\"refusal\\": \\"%s\\"}}\\n", error.what());
      }}"""


def job_source(number, name, job):
    views = {
        key: {"shape": array.shape, "pointer": f'load("{number}.{key}")'} | job.views.get(key, {})
        for key, array in job.arrays.items()
    }
    saves = [f'save("{number}.{x}", arrays.{x}.data, {job.arrays[x].nbytes});' for x in job.written]
    return launch_source(name, views, job.sizes) + "".join(saves)


def build(folder, calls, flags):
    """`calls` pairs a header's name with a job."""
    body = "".join(reported(name, job_source(i, name, job)) for i, (name, job) in enumerate(calls))
    build_main(folder, list(dict.fromkeys(name for name, _ in calls)), body, flags)


def build_main(folder, names, body, flags):
    """Makes `real`, and `recording` for no GPU."""
    (folder / "main.cu").write_text(
        "".join(f'#include "{name}.cuh"\n' for name in names)
        + PRELUDE
        + f"int main() {{ attngen_{names[0]}::Workspace workspace; cudaStream_t stream;"
        + f"check(cudaStreamCreate(&stream)); {body} }}"
    )
    wrapped = [f"--wrap={name}" for name in re.findall(r"__wrap_(\w+)", RECORDER.read_text())]
    nvcc(folder, *flags, "-c", "main.cu")
    nvcc(folder, *flags, "main.o", "-o", "real")
    nvcc(folder, *flags, "main.o", RECORDER, "-Xlinker", ",".join(wrapped), "-o", "recording")


def nvcc(folder, *words):
    """Warnings gather in a file, with ptxas's notes on serialised wgmma."""
    command = ["nvcc", "-Xcompiler", "-Wall,-Wextra", *map(str, words)]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    with (folder / "warnings").open("a") as warnings:
        warnings.write(result.stdout + result.stderr)


def run(folder, program, jobs=(), environment=()):
    """What each call printed."""
    hosts.write_arrays(folder, jobs)
    env = os.environ | dict(environment)
    printed = subprocess.run(
        [folder / program], cwd=folder, env=env, capture_output=True, text=True
    )
    assert printed.returncode == 0, printed.stdout + printed.stderr
    calls = []
    for event in map(json.loads, printed.stdout.splitlines()):
        calls.append([]) if "call" in event else calls[-1].append(event)
    return calls


def refusal_of(events):
    return next((event["refusal"] for event in events if "refusal" in event), None)


def assert_launches(manifest, launches, events):
    """`launches` are as the test vectors list them. Returns the address of each array."""
    passes = {launch["entry"]: launch for launch in manifest["passes"]}
    made, maps = ([event for event in events if key in event] for key in ("grid", "map"))
    addresses = {e["file"].partition(".")[2]: e["address"] for e in events if e.get("address")}
    for wanted, found in zip(launches, made, strict=True):
        launch, params = passes[wanted["entry"]], bytearray(found["params"])
        assert [found[key] for key in ("grid", "block", "shared")] == [
            wanted["grid"], launch["block"], launch["dynamic_shared"],
        ]  # fmt: skip
        for field in manifest["params"]["fields"]:
            if field["type"] == "pointer" or field["name"] == "fault_address":
                (value,) = struct.unpack_from("<Q", params, field["offset"])
                assert value == addresses.setdefault(field["name"], value) != 0
                struct.pack_into("<Q", params, field["offset"], 0)
        assert params[: manifest["params"]["bytes"]].hex() == wanted["params"]
        for binding, sizes, address in zip(
            launch["bindings"][1:], wanted.get("tensor_maps", []), found["maps"], strict=True
        ):
            fixed = {key: binding[key] for key in ("element_bytes", "swizzle_bytes", "box")}
            place = {"map": addresses.setdefault(binding["array"], address)}
            assert maps.pop(0) == fixed | sizes | place
    return addresses


def assert_follows(manifest, job, events, earlier):
    """`earlier` is what the calls before this one printed."""
    views = {key: {"shape": x.shape} | job.views.get(key, {}) for key, x in job.arrays.items()}
    gives = vectors.outcome([{"manifest": manifest}], {"sizes": job.sizes, "arrays": views})
    addresses = assert_launches(manifest, gives["launches"], events)
    (word,) = (event["pinned"] for event in earlier + events if "pinned" in event)
    assert addresses.get("fault_address", word) == word

    def covered(start, end, key, among):
        return any(e[key] <= start and end <= e[key] + e["bytes"] for e in among if key in e)

    spans = []
    for entry in manifest["arrays"]:
        if size := gives["scratch"].get(entry["name"]):
            spans.append(span := (addresses[entry["name"]], addresses[entry["name"]] + size))
            assert span[0] % 256 == 0
            assert covered(*span, "allocated", earlier + events)
            cleared_in = {"zeroed_scratch": events, "counters": earlier + events}.get(entry["role"])
            assert cleared_in is None or covered(*span, "cleared", cleared_in)
    edges = [edge for span in sorted(spans) for edge in span]
    assert edges == sorted(edges)
