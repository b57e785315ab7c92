"""WGSL decoding that loads 8-bit and 4-bit rows a step early, and keeps them as words."""

import numpy as np
import pytest

import attngen as ag
from attngen.conformance.specs import E4M3, PACKED, PAGES, SCALED
from attngen.oracle.caches import dequantized
from attngen.spec.caches import CACHE_TYPES
from tests.support.backends import assert_sample, normal, require_subject

DECODING = ["decode_subgroup", pytest.param("decode_tiled", marks=pytest.mark.wide)]
SPECS = {
    "q8_0 with gaps": dict(
        head_dim=128, v_head_dim=64, kv_dtype="q8_0", takes=("mask", "kv_lens", "lse", *SCALED)
    ),
    "paged q4_0": dict(head_dim=128, kv_dtype="q4_0", causal=True, q_heads_per_kv=3, takes=PAGES),
    "q8_0 with RoPE": dict(
        head_dim=64, kv_dtype="q8_0", window=(150, 0), rope=ag.Rope(style="half", rotate="q")
    ),
    "listed q4_0": dict(
        head_dim=64, kv_dtype="q4_0", block_size=(1, 3), causal=True, takes=("kv_lens",)
    ),
    "q4_0 for float16": dict(head_dim=128, dtype="float16", kv_dtype="q4_0", q_heads_per_kv=4),
    "e4m3 with gaps": dict(head_dim=64, kv_dtype=E4M3, takes=("mask", "kv_lens", *SCALED)),
}


def assert_right_with_runs(kernel, q_lens):
    assert "fn load_ahead" in kernel.program.source
    for seed, q_len in enumerate(q_lens):
        assert_sample(kernel, q_len=q_len, kv_len=1100 + 71 * seed, seed=seed)


@pytest.mark.parametrize("family", DECODING)
@pytest.mark.parametrize("name", SPECS)
def test_variants(name, family):
    """More queries leave fewer teams to share a tile, which then takes several steps."""
    assert_right_with_runs(require_subject(f"wgsl-{family}").compile(**SPECS[name]), (1, 5, 11))


def test_packed_sequences():
    fields = dict(PACKED, head_dim=64, kv_dtype="q8_0", causal=True, q_heads_per_kv=2)
    assert_right_with_runs(require_subject("wgsl-subgroup").compile(**fields), (3,))


@pytest.mark.parametrize("family", DECODING)
@pytest.mark.parametrize("kv_dtype", ["q8_0", "q4_0"])
@pytest.mark.parametrize("blocks", [1, 2, 4])
def test_every_byte_of_a_block_is_read_exactly(kv_dtype, family, blocks):
    """Each sequence has one key, so its output is that key's value."""
    v = np.add.outer(np.arange(256), 7 * np.arange(blocks * CACHE_TYPES[kv_dtype].block_bytes))
    v = v.astype(np.uint8).reshape(256, blocks, -1)
    v[..., :2] = normal(256, blocks, 1, dtype="float16").view(np.uint8)
    q, v = normal(256, 1, 1, 32 * blocks), v.reshape(256, 1, 1, -1)
    placement = require_subject(f"wgsl-{family}").placement()
    out = ag.attention(q, np.zeros_like(v), v, kv_dtype=kv_dtype, **placement)
    np.testing.assert_array_equal(out, dequantized(v, kv_dtype))
