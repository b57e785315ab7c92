"""What docs/manifest.md says that a call comes to, worked out plainly.

Run as a module, it writes the test vectors anew, to which every host is held.
"""

import json
import math
import struct
from pathlib import Path

import attngen as ag
from attngen.base import dtypes
from attngen.base.arrays import packed_strides
from attngen.hosts.arrays import callers_arrays
from attngen.hosts.bundles import bundles_for
from attngen.hosts.destinations import read_destination
from attngen.program import formula
from attngen.runtime.webgpu.slices import array_bytes, needs_slices, slices_of
from tests.support.vector_cases import CASES

PATH = Path(__file__).parents[1] / "hosts" / "vectors.json"
DEVICE = {"multiprocessors": 132, "max_binding_bytes": 2**27, "max_work": 2**37}
_FORMATS = {"i32": "<I", "i64": "<q", "f32": "<f"}


def stored(target=None):
    return [x for x in json.loads(PATH.read_text())["kernels"] if target in (None, x["target"])]


def each(formulas, values):
    return [formula.evaluate(item, values) for item in formulas]


def given_values(manifest, call):
    sizes = call["sizes"]
    values = DEVICE | manifest["scalars"] | sizes | {"offset_is_given": "q_offset" in sizes}
    if sizes.get("q_offset", "end") != "end":
        values |= dict(align_end=0, q_shift=sizes["q_offset"])
    for entry in callers_arrays(manifest):
        values |= entry.get("sets", {})
        view = call["arrays"].get(entry["name"], {})
        shape = view["shape"] if "shape" in view else each(entry["known_shape"], values)
        strides = view.get("strides") or packed_strides(tuple(shape))
        strides = [
            x * (size > 1 and 0 not in shape) for size, x in zip(shape, strides, strict=True)
        ]
        missing = len(entry["shape"]) - len(shape)
        numbers = [*[1] * missing, *shape, *[0] * missing, *strides]
        names = zip(entry["shape"] + entry.get("strides", []), numbers, strict=False)
        values = {name: x for name, x in names if isinstance(name, str)} | values
    return values


def refusal_by(conditions, values):
    return next(
        (x["message"] for x in conditions if not formula.evaluate(x["holds"], values)), None
    )


def derived_values(manifest, values):
    values = dict(values)
    for name, derived in manifest["derived"].items():
        values[name] = formula.evaluate(derived, values)
    return values


def packed_params(manifest, values):
    """Addresses are left 0."""
    content = bytearray(manifest["params"]["bytes"])
    for field in manifest["params"]["fields"]:
        if (kind := field["type"]) != "pointer":
            value = values[field["name"]] % 2**32 if kind == "i32" else values[field["name"]]
            struct.pack_into(_FORMATS[kind], content, field["offset"], value)
    return content.hex()


def launches_of(manifest, values):
    for launch in manifest["passes"] + manifest.get("slices", {}).get("passes", []):
        maps = [x for x in launch["bindings"] if x["kind"] == "tensor_map"]
        if 0 not in (grid := each(launch["grid"], values)):
            found = dict(entry=launch["entry"], grid=grid, params=packed_params(manifest, values))
            maps = [{key: each(x[key], values) for key in ("sizes", "byte_strides")} for x in maps]
            yield found | ({"tensor_maps": maps} if maps else {})


def outcome(programs, call):
    manifests = [program["manifest"] for program in programs]
    suited = (
        i for i, x in enumerate(manifests) if formula.evaluate(x.get("suits", 0), call["sizes"])
    )
    manifest = manifests[index := next(suited, len(manifests) - 1)]
    given = given_values(manifest, call)
    if refusal := refusal_by(manifest["checks"], given):
        return {"refusal": refusal}
    parts = [derived_values(manifest, given)]
    if refusal := refusal_by(manifest["preconditions"], parts[0]):
        return {"refusal": refusal}
    nbytes, callers = array_bytes(manifest["arrays"], parts[0]), callers_arrays(manifest)
    if not any(x["role"] != "input" and nbytes[x["name"]] for x in callers):
        return dict(program=index, sliced=False, scratch={}, launches=[])
    arrays = manifest["arrays"]
    if sliced := "work" in manifest and needs_slices(manifest, parts[0], nbytes):
        manifest = programs[index]["sliced"]
        whole = derived_values(manifest, given_values(manifest, call))
        parts = [part.values for part in slices_of(manifest, whole)]
        arrays = manifest["arrays"] + manifest["slices"]["arrays"]
    scratch = {
        x["name"]: dtypes.itemsize(x["dtype"]) * max(math.prod(each(x["shape"], p)) for p in parts)
        for x in arrays
        if x["name"] not in [array["name"] for array in callers]
    }
    launches = [launch for values in parts for launch in launches_of(manifest, values)]
    return dict(program=index, sliced=sliced, scratch=scratch, launches=launches)


def _kernel(name, arch):
    kind, spec, cases = CASES[name]
    bundle = bundles_for(kind, spec, [read_destination(arch, None, spec)], ag.Schedule())[0]
    programs = [
        {"manifest": x.manifest, "sliced": x.sliced and x.sliced.manifest} for x in bundle.programs
    ]
    calls = []
    for sizes, shapes, strides, refusal in cases:
        arrays = {key: {"shape": list(shape)} for key, shape in shapes.items()}
        arrays |= {key: arrays.get(key, {}) | {"strides": x} for key, x in strides.items()}
        call = {"sizes": sizes, "arrays": arrays}
        calls.append(call | {"gives": (gives := outcome(programs, call))})
        assert refusal in gives.get("refusal", "") if refusal else "refusal" not in gives, calls[-1]
    for index, program in enumerate(programs):
        if not any(x["gives"].get("sliced") and x["gives"]["program"] == index for x in calls):
            del program["sliced"]
    return name, bundle.destination.arch.target, programs, calls


def text():
    """With a line for each program and each call."""

    def lines(items):
        return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in items) + "\n  ]"

    kernels = ",\n".join(
        f'  {{"name": "{name}", "target": "{target}", "programs": {lines(programs)}, '
        f'"calls": {lines(calls)}}}'
        for name, target, programs, calls in (
            _kernel(name, arch) for name in CASES for arch in ("portable", "sm_90")
        )
    )
    return f'{{"version": 1, "device": {json.dumps(DEVICE)}, "kernels": [\n{kernels}\n]}}\n'


if __name__ == "__main__":
    PATH.write_text(text())
