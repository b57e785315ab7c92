"""Which pairs dropout keeps. Conformance holds every family to the oracle's choice."""

import numpy as np
import pytest

import attngen as ag

Q = np.zeros((3, 4, 64, 64))
ONE_HOT = np.broadcast_to(np.eye(64), Q.shape)


def kept(q=Q, v=ONE_HOT, **options):
    """With equal scores and one-hot values, the output is the weights."""
    return ag.reference(q, v, v, **{"dropout": 0.25, "seed": 1} | options)


def test_weights_are_dropped_independently_and_the_rest_rescaled():
    weights = np.stack([kept(seed=seed) for seed in range(-2, 3)])
    assert np.unique(weights) == pytest.approx([0, 1 / 64 / 0.75])
    is_kept = weights > 0
    assert is_kept.mean() == pytest.approx(0.75, abs=0.005)
    # Neighbours along the seed, the batch, the heads, the rows and the keys.
    for axis in range(5):
        both = is_kept & np.roll(is_kept, 1, axis)
        assert both.mean() == pytest.approx(0.75**2, abs=0.005)


def test_a_pairs_fate_depends_on_nothing_else():
    is_kept = kept() > 0
    assert (is_kept[:2, :, :9] == (kept(Q[:2, :, :9], ONE_HOT[:2], q_offset=77) > 0)).all()
    assert (np.tril(is_kept) == (kept(causal=True, seed=np.int32([1])) > 0)).all()
    assert (kept(dropout=0) == 1 / 64).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(seed=None), "dropout needs a seed"),
        (dict(seed=2**40), "over 32 bits"),
        (dict(seed=[1, 2]), "seed must broadcast to"),
        (dict(seed=0.5), "must hold integers"),
        (dict(dropout=1), "below 1"),
        (dict(dropout=-0.1), "at least 0"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ag.InputError, match=message):
        kept(**options)


def test_only_a_spec_with_dropout_stores_it():
    assert "dropout" not in ag.Spec().to_json()
    assert ag.Spec.from_json(ag.Spec(dropout=0.1).to_json()).dropout == 0.1


@pytest.mark.parametrize(
    ("decode", "kv_dtype", "family"),
    [
        (False, None, "wgmma"),
        (True, None, "decode_general"),
        (False, "int8", "wgmma_scheduled"),
        (False, "q8_0", "general"),
    ],
)
def test_which_family_takes_dropout(decode, kv_dtype, family):
    spec = ag.Spec(dtype="float16", dropout=0.1, kv_dtype=kv_dtype)
    program = ag.emit(spec, arch="sm_90", schedule=ag.Schedule(decode=decode))
    assert program.manifest["schedule"]["family"] == family
