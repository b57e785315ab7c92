"""Whatever a JSON file holds, it gives a kernel or an attngen.Error."""

import contextlib
import copy
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import attngen as ag
from attngen.dispatch import tuned
from attngen.expr.node import SIGNATURES
from attngen.program.arch import PRESETS
from attngen.spec.configs import layer_kinds
from attngen.spec.configs.models import MODELS
from attngen.spec.scaling import KINDS as SCALINGS
from tests.base.test_input_files import CONFIG, KINDS

EDGES = (0, 1, -1, 2, 3, 64, 513, 2**31 - 1, 2**31, 2**63, 10**400, 0.5, -0.0, 1e-320, 1e-38, 1e38)
WORDS = ("", "inf", "cuda", "half", "float16", "lse", "page_table", "\ud800", "\0", "{{ 1 }}", "²")
LEAVES = st.sampled_from((None, True, False, *EDGES, *WORDS, *SCALINGS)) | st.floats() | st.text()
VALUES = LEAVES | st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
SCALED = {
    "linear": dict(factor=2),
    "llama3": dict(factor=8, original_length=64, low=1, high=4),
    "yarn": dict(factor=4, original_length=64, alpha=1, beta=32, magnitude=1, truncate=True),
    "longrope": dict(factors=[1, 2], long_factors=[3, 4], original_length=64, factor=2),
    "frequencies": dict(inv_freq=[1, 0.1], magnitude=1),
}
ROPES = [
    {"rope": dict(style="half", base=100, dim=4, dim_offset=0, scaling={"type": kind} | values)}
    for kind, values in SCALED.items()
]
CONFIGS = [
    CONFIG,
    *({**m.defaults, "model_type": name, "num_hidden_layers": 2} for name, m in MODELS.items()),
]
DEVICES = [
    {"version": 1, "devices": [{"arch": arch.to_dict() | {"features": list(arch.features)}}]}
    for arch in PRESETS.values()
]


def slots(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


@st.composite
def edited(draw, samples):
    """A sound file with a few values replaced or removed."""
    holder = [copy.deepcopy(draw(st.sampled_from(samples)))]
    for _ in range(draw(st.integers(1, 3))):
        found = list(slots(holder))
        parent, key = found[-1 - draw(st.integers(0, len(found) - 1))]
        if parent is not holder and draw(st.integers(0, 4)) == 4:
            del parent[key]
        else:
            parent[key] = draw(st.sampled_from(EDGES) | VALUES)
    return json.dumps(holder[0]).encode()


@st.composite
def spliced(draw):
    text = json.dumps(KINDS["spec"][0]).encode(draw(st.sampled_from(["utf-8", "utf-16"])))
    at = draw(st.integers(0, len(text)))
    return text[:at] + draw(st.binary(max_size=4)) + text[at + draw(st.integers(0, 4)) :]


@st.composite
def expressions(draw):
    """Steps that are well formed, of which many are well typed."""
    steps = [["var", "q_idx"], ["var", "kv_idx"], ["int", draw(st.sampled_from(EDGES[:8]))]]
    for _ in range(draw(st.integers(0, 5))):
        op = draw(st.sampled_from([op for op, (_, types) in SIGNATURES.items() if "int" in types]))
        steps.append(
            [op, *(draw(st.integers(0, len(steps) - 1)) for _ in range(SIGNATURES[op][0]))]
        )
    return json.dumps({"mask_mod": [*steps, ["le", 1, len(steps) - 1]]}).encode()


@contextlib.contextmanager
def never_refused():
    try:
        yield
    except ag.Error as error:
        raise AssertionError("attngen refuses what it wrote itself") from error


def emit_spec(path):
    spec = ag.Spec.from_json(path.read_bytes())
    with never_refused():
        assert ag.Spec.from_json(spec.to_json()) == spec
    ag.emit(spec)


def emit_for_device(path):
    for decode in (False, True):
        ag.emit(ag.Spec(dtype="float16"), arch=path, schedule=ag.Schedule(decode=decode))


def store_and_read_again(path):
    found = tuned.read_document(path)
    path.write_bytes(tuned.as_document(found))
    with never_refused():
        assert tuned.read_document(path) == found


READERS = {
    "spec": (edited([KINDS["spec"][0]]), emit_spec),
    "rope": (edited(ROPES), emit_spec),
    "bytes": (spliced(), emit_spec),
    "expression": (expressions(), emit_spec),
    "manifest": (edited([{"schema": 1, "spec": KINDS["spec"][0]}]), emit_spec),
    "config": (edited(CONFIGS), layer_kinds),
    "devices": (edited(DEVICES), emit_for_device),
    "tuning": (edited([KINDS["tuning"][0]]), store_and_read_again),
}


@pytest.mark.parametrize("examples", [25, pytest.param(250, marks=pytest.mark.wide)])
@pytest.mark.parametrize("kind", READERS)
def test_only_our_errors_come_out(kind, examples, tmp_path):
    contents, read = READERS[kind]

    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(contents)
    def check(content):
        (tmp_path / "file.json").write_bytes(content)
        with contextlib.suppress(ag.Error):
            read(tmp_path / "file.json")

    check()
