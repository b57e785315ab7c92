"""Python against the test vectors. tests/integration holds the other hosts to them."""

import contextlib
import json

import numpy as np
import pytest

import attngen as ag
from attngen.hosts.arrays import callers_arrays
from tests.support import vectors

KERNELS = {f"{x['name']}, {x['target']}": x for x in vectors.stored()}
ATTENDING = [x for x in vectors.stored("wgsl") if "schedule" in x["programs"][0]["manifest"]]


def test_the_vectors_are_of_todays_manifests():
    is_fresh = vectors.PATH.read_text() == vectors.text()
    assert is_fresh, "run `make generated`"


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_python_gives_what_they_say(kernel):
    for call in kernel["calls"]:
        assert vectors.outcome(kernel["programs"], call) == call["gives"]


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
            array = np.zeros(shape, entry["dtype"])
            found[name] = array[0] if is_packed and name in ("q", "k", "v") else array
    if "rope_cos" in found:
        found["rope_tables"] = found.pop("rope_cos"), found.pop("rope_sin")
    spec = ag.Spec.from_json(json.dumps(manifest))
    fields = ("layout", "causal", "mask_mod", "score_mod", "rope")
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
