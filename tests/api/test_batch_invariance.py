"""`batch_invariant`. Conformance holds each family to it, on packed and paged calls."""

import numpy as np
import pytest

import attngen as ag
from attngen.conformance.asserts import qkv
from tests.support.small_devices import small_device, use


def test_padding_and_neighbours_change_no_bit():
    q, k, v = qkv(3, 2, 700, 16)
    q, kv_lens = q[:, :, :2], np.array([600, 700, 3])
    options = dict(causal=True, batch_invariant=True)
    together = ag.attention(q, k, v, kv_lens=kv_lens, **options)
    for b, keys in enumerate(kv_lens):
        own = np.s_[b : b + 1, :, :keys]
        alone = ag.attention(q[b : b + 1], k[own], v[own], kv_lens=[keys], **options)
        assert np.array_equal(alone[0], together[b])
    assert np.abs(together - ag.reference(q, k, v, kv_lens=kv_lens, **options)).max() < 1e-5


def test_it_is_recorded_and_false_is_the_default():
    spec = ag.Spec(head_dim=64, dtype="bfloat16")
    program = ag.emit(spec, arch="sm_90", batch_invariant=True)
    assert program.manifest["schedule"]["batch_invariant"] is True
    assert "--batch-invariant" in program.source
    assert (
        ag.emit(spec, arch="sm_90", schedule=ag.Schedule(**program.manifest["schedule"])) == program
    )
    assert ag.emit(spec, batch_invariant=False) == ag.emit(spec)


def test_what_would_tie_sequences_together_is_refused():
    with pytest.raises(ag.UnsupportedError, match="splits keys to suit the batch"):
        ag.emit(ag.Spec(), schedule=ag.Schedule(decode=True), batch_invariant=True)
    scaling = ag.scaling.LongRoPE(
        factors=[1] * 32, long_factors=[2] * 32, original_length=64, factor=2
    )
    rope = ag.Rope(style="half", scaling=scaling)
    with pytest.raises(ag.UnsupportedError, match="one sequence switches LongRoPE"):
        ag.emit(ag.Spec(rope=rope), batch_invariant=True)


def test_slices_never_cut_the_keys(monkeypatch):
    q, k, v = qkv(4, 2, 600, 16)
    whole = ag.attention(q, k, v, target="wgsl", batch_invariant=True)
    use(monkeypatch, small_device(work=2**28))
    assert np.array_equal(ag.attention(q, k, v, target="wgsl", batch_invariant=True), whole)
    for device, cause in ((small_device(work=2**27), "watchdog"), (small_device(2**15), "binding")):
        use(monkeypatch, device)
        with pytest.raises(ag.Error, match=f"batch_invariant.*{cause}"):
            ag.attention(q, k, v, target="wgsl", batch_invariant=True)
