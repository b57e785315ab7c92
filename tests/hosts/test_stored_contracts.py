"""Stored manifests and specs that use the later keys. tests/api/test_promises.py launches them."""

from pathlib import Path

import numpy as np
import pytest

import attngen as ag
from attngen.program import faults
from tests.support import vectors

PROMISED = Path(__file__).parents[1] / "promised"
SIZES = dict(batch=1, heads=2, q_len=3, kv_len=32)


def stored(name):
    return ag.Program.load(PROMISED / f"manifest_v1_{name}").manifest


def test_stored_checks_still_refuse():
    def gives(shape):
        call = {"sizes": SIZES, "arrays": {"in_relative_bias": {"shape": shape}}}
        return vectors.outcome([{"manifest": stored("checks.wgsl")}], call)

    assert gives([4, 2])["launches"]
    assert "must have 4 entries" in gives([2, 4])["refusal"]


def test_a_stored_programs_faults_keep_their_numbers():
    messages = stored("faults.cu")["faults"]
    for name, word in dict(BAD_LENGTH="negative", BAD_PAGE="outside the pool").items():
        assert word in messages[faults.number_of(name) - 1]


def test_a_stored_spec_keeps_its_claim():
    spec = ag.Spec.from_json((PROMISED / "among_spec_v1.json").read_bytes())
    assert spec == ag.Spec(head_dim=8, score_mod=ag.variants.alibi(2))
    with pytest.raises(ag.InputError, match="made for 2 query heads"):
        ag.reference(*[np.zeros((3, 5, 8))] * 3, score_mod=spec.score_mod)
