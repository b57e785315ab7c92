"""The matrix family's float32 form, as `apple-matrix` writes it. Tint checks it in test_tint.py."""

from pathlib import Path

import pytest

import attngen as ag
from attngen.conformance import specs
from attngen.conformance.cases import CASES
from attngen.conformance.subject import SUBJECTS, Subject
from tests.support.backends import assert_sample
from tests.support.emulated_matrices import EmulatingDevice

SAMPLE = [
    "built_in/head_size/3_5",
    "faults/row_with_no_key",
    "faults/garbage_past_the_lengths/nan",
    "faults/scores_that_keep_growing",
]


class OnApple(Subject):
    arch = "apple-matrix"


@pytest.fixture(autouse=True)
def _emulate(monkeypatch):
    monkeypatch.setenv("NODE_PATH", str(Path(__file__).with_name("node_modules")))
    device = EmulatingDevice()
    monkeypatch.setattr("attngen.dispatch.devices.open_matrix_device", lambda: device)


@pytest.mark.parametrize("case", SAMPLE)
def test_conformance(case):
    CASES[case].run(OnApple("wgsl", SUBJECTS["wgsl-matrix"].family))


@pytest.mark.parametrize(
    ("dtype", "name", "schedule"),
    [
        ("float16", "packed rope", {}),
        ("bfloat16", "paged", dict(tile_q=32, threads=64, tile_kv=32)),
    ],
)
def test_narrow_types_are_widened(dtype, name, schedule):
    spec = ag.Spec(**specs.ALL[name] | dict(head_dim=24, dtype=dtype))
    kernel = ag.compile(
        spec, arch="apple-matrix", schedule=ag.Schedule(family="matrix", **schedule)
    )
    assert_sample(kernel, q_len=70, kv_len=90)
