"""Python against the test vectors. tests/integration holds the other hosts to them."""

import contextlib
import json
import re
from types import SimpleNamespace

import numpy as np
import pytest

import attngen as ag
from attngen.base.arrays import packed_strides
from attngen.hosts.arrays import callers_arrays
from attngen.runtime.device import bytes_of, scratch_arrays
from attngen.runtime.launch import Launcher
from tests.support import vectors

KERNELS = {f"{x['name']}, {x['target']}": x for x in vectors.stored()}
ATTENDING = [x for x in vectors.stored("wgsl") if "schedule" in x["programs"][0]["manifest"]]


def test_the_vectors_are_of_todays_manifests():
    is_fresh = vectors.PATH.read_text() == vectors.text()
    assert is_fresh, "run `make generated`"


def prepared(manifest, call):
    """What Python's launcher hands to a device: the values, the grids and the scratch's sizes."""
    grids = tuple(tuple(launch["grid"]) for launch in manifest["passes"])
    sizes = tuple(map(bytes_of, scratch_arrays(manifest)))
    executable = SimpleNamespace(
        wants=lambda names: ({x: x for x in names}, grids, sizes), prepare=tuple
    )
    device = SimpleNamespace(load=lambda _: executable, values=vectors.DEVICE)
    values, layouts = vectors.given_values(manifest, call), []
    for entry in callers_arrays(manifest):
        view = call["arrays"].get(entry["name"], {})
        shape = tuple(view.get("shape") or vectors.each(entry["known_shape"], values))
        layouts.append((entry["name"], shape, tuple(view.get("strides") or packed_strides(shape))))
    given = {name: values[name] for name in (*manifest["sizes"], *manifest["scalars"])}
    return Launcher(ag.Program("", manifest), device).prepare(given, layouts)


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_pythons_launcher_gives_what_they_say(kernel):
    manifests = [program["manifest"] for program in kernel["programs"]]
    for call in kernel["calls"]:
        gives = call["gives"]
        if gives.get("refusal") in [x["message"] for x in manifests[-1]["preconditions"]]:
            with pytest.raises(ag.UnsupportedError, match=re.escape(gives["refusal"])):
                prepared(manifests[-1], call)
        elif gives.get("launches") and not gives["sliced"]:
            values, grids, scratch = prepared(manifest := manifests[gives["program"]], call)
            assert [list(x) for x in grids if 0 not in x] == [x["grid"] for x in gives["launches"]]
            assert vectors.packed_params(manifest, values) == gives["launches"][0]["params"]
            assert list(scratch) == list(gives["scratch"].values())


def arguments(manifest, call):
    """The same call, for Python's own functions."""
    values, found = vectors.given_values(manifest, call), {"inputs": {}}
    is_packed = "cu_seqlens_q" in [entry["name"] for entry in manifest["arrays"]]
    for entry in callers_arrays(manifest):
        name, shape = entry["name"], vectors.each(entry["shape"], values)
        if name.startswith("cu_seqlens"):
            found[name] = np.linspace(0, values[f"{name[11:]}_len"], shape[0]).astype(int)
        elif name.startswith("in_"):
            found["inputs"][name[3:]] = np.zeros(shape, entry["dtype"])
        elif entry["role"] == "input":
            array = np.full(shape, -(name == "key_blocks"), entry["dtype"])
            found[name] = array[0] if is_packed and name in ("q", "k", "v") else array
    if "rope_cos" in found:
        found["rope_tables"] = found.pop("rope_cos"), found.pop("rope_sin")
    spec = ag.Spec.from_json(json.dumps(manifest))
    fields = ("layout", "causal", "mask_mod", "score_mod", "rope", "block_size")
    found |= {name: getattr(spec, name) for name in fields}
    return found | {name: call["sizes"].get(name) for name in manifest["options"]}


@pytest.mark.parametrize("kernel", ATTENDING, ids=lambda kernel: kernel["name"])
def test_pythons_own_checks_refuse_the_same_calls(kernel):
    for call in kernel["calls"]:
        sizes, refusal = call["sizes"], call["gives"].get("refusal", "")
        # Python reads the group and kv_len off the arrays, and the oracle is slow.
        is_large = sizes["batch"] > 100 or sizes["q_len"] * sizes["kv_len"] > 10**6
        if is_large or "multiple" in refusal or "width" in refusal:
            continue
        with pytest.raises(ag.Error) if refusal else contextlib.nullcontext():
            ag.reference(**arguments(kernel["programs"][0]["manifest"], call))
