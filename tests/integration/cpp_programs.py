"""Build C++ programs that make jobs' calls, and check what they ask of a recording runtime."""

import json
import math
import re
import struct
import subprocess
from pathlib import Path

from attngen.base import dtypes
from attngen.program import formula
from tests.support import hosts

RECORDER = Path(__file__).with_name("recording_runtime.cpp")
FORMATS = {"i32": "<i", "i64": "<q", "f32": "<f", "pointer": "<Q"}

PRELUDE = r"""
#include <cstdio>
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


def call_source(number, name, job):
    lines = [f"attngen_{name}::Arrays arrays;", f"attngen_{name}::Sizes sizes;"]
    for key, array in job.arrays.items():
        view = job.views.get(key, {})
        axes = [view.get("shape", array.shape), view.get("strides", ())]
        listed = ", ".join(f"{{{', '.join(map(str, x or ()))}}}" for x in axes)
        pointer = view.get("pointer", f'load("{number}.{key}")')
        lines.append(f"arrays.{key} = {{{pointer}, {listed}}};")
    for key, value in job.sizes.items():
        lines.append(f"sizes.{key} = {f'attngen_{name}::AT_END' if value == 'end' else value};")
    lines.append(f"attngen_{name}::launch(arrays, sizes, workspace, stream);")
    lines += [
        f'save("{number}.{key}", arrays.{key}.data, {job.arrays[key].nbytes});'
        for key in job.written
    ]
    return f"""
      std::puts("{{\\"call\\": {number}}}");
      try {{ {" ".join(lines)} }} catch (const attngen_{name}::Error& error) {{
        std::printf("{{\\"refusal\\": \\"%s\\"}}\\n", error.what());
      }}"""


def build(folder, calls, flags):
    """`calls` pairs a header's name with a job. Makes `real`, and `recording` for no GPU."""
    names = list(dict.fromkeys(name for name, _ in calls))
    (folder / "main.cu").write_text(
        "".join(f'#include "{name}.cuh"\n' for name in names)
        + PRELUDE
        + f"int main() {{ attngen_{names[0]}::Workspace workspace; cudaStream_t stream;"
        + "check(cudaStreamCreate(&stream));"
        + "".join(call_source(number, *call) for number, call in enumerate(calls))
        + "}"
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


def run(folder, program, jobs):
    """What each call printed."""
    hosts.write_arrays(folder, jobs)
    printed = subprocess.run([folder / program], cwd=folder, capture_output=True, text=True)
    assert printed.returncode == 0, printed.stdout + printed.stderr
    calls = []
    for event in map(json.loads, printed.stdout.splitlines()):
        calls.append([]) if "call" in event else calls[-1].append(event)
    return calls


def refusal_of(events):
    return next((event["refusal"] for event in events if "refusal" in event), None)


def values_of(manifest, job):
    """Every name of the manifest, worked out as docs/manifest.md says."""
    values = {"multiprocessors": 132} | manifest["scalars"] | job.sizes
    if isinstance(offset := values.get("q_offset"), int) or "q_offset" in job.arrays:
        values |= dict(align_end=0, q_shift=offset or 0)
    for entry in manifest["arrays"]:
        if "strides" in entry and (array := job.arrays.get(entry["name"])) is not None:
            shape = job.views.get(entry["name"], {}).get("shape") or array.shape
            moving = [size > 1 and array.size > 0 for size in shape]
            strides = [s // array.itemsize * x for s, x in zip(array.strides, moving, strict=True)]
            missing = len(entry["shape"]) - len(shape)
            numbers = [*[1] * missing, *shape, *[0] * missing, *strides]
            names = zip(entry["shape"] + entry["strides"], numbers, strict=True)
            values = {name: x for name, x in names if isinstance(name, str)} | values
    for name, derived in manifest["derived"].items():
        values[name] = formula.evaluate(derived, values)
    return values


def assert_follows(manifest, job, events, earlier):
    """`earlier` is what the calls before this one printed."""
    values = values_of(manifest, job)
    (values["fault_address"],) = (e["pinned"] for e in earlier + events if "pinned" in e)

    def each(formulas):
        return [formula.evaluate(item, values) for item in formulas]

    passes = [launch for launch in manifest["passes"] if 0 not in each(launch["grid"])]
    launches, maps = ([event for event in events if key in event] for key in ("grid", "map"))
    addresses = {e["file"].partition(".")[2]: e["address"] for e in events if e.get("address")}
    for launch, found in zip(passes, launches, strict=True):
        assert [found[key] for key in ("grid", "block", "shared")] == [
            each(launch["grid"]), launch["block"], launch["dynamic_shared"],
        ]  # fmt: skip
        for field in manifest["params"]["fields"]:
            name, code = field["name"], FORMATS[field["type"]]
            (value,) = struct.unpack_from(code, bytes(found["params"]), field["offset"])
            if field["type"] == "pointer":
                assert value == addresses.setdefault(name, value) != 0
            else:
                assert struct.pack(code, value) == struct.pack(code, values[name]), name
        for binding, address in zip(launch["bindings"][1:], found["maps"], strict=True):
            wanted = {key: binding[key] for key in ("element_bytes", "swizzle_bytes", "box")}
            wanted |= {key: each(binding[key]) for key in ("sizes", "byte_strides")}
            assert maps.pop(0) == wanted | {"map": addresses.setdefault(binding["array"], address)}

    def covered(start, end, key, among):
        return any(e[key] <= start and end <= e[key] + e["bytes"] for e in among if key in e)

    spans = []
    for entry in manifest["arrays"]:
        size = math.prod(each(entry["shape"])) * dtypes.itemsize(entry["dtype"])
        if size and entry["name"] not in job.arrays:
            spans.append(span := (addresses[entry["name"]], addresses[entry["name"]] + size))
            assert span[0] % 256 == 0
            assert covered(*span, "allocated", earlier + events)
            cleared_in = {"zeroed_scratch": events, "counters": earlier + events}.get(entry["role"])
            assert cleared_in is None or covered(*span, "cleared", cleared_in)
    edges = [edge for span in sorted(spans) for edge in span]
    assert edges == sorted(edges)
