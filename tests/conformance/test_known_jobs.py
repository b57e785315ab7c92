"""Jobs that engines write kernels for by hand, each as a single call."""

from tests.backends import assert_close, normal, qkv


def test_non_causal_with_a_prescaled_query(backend):
    q, k, v = qkv(2, 2, 300, 64, dtype=backend.dtype)
    q = q / 8
    assert_close(backend.attention(q, k, v, scale=1), q, k, v, scale=1)


def test_end_aligned_causal_on_merged_batch_and_heads(backend):
    q = normal(3, 45, 256, dtype=backend.dtype)
    _, k, v = qkv(3, 170, 256, dtype=backend.dtype)
    assert_close(backend.attention(q, k, v, causal=True), q, k, v, causal=True)


def test_vision_transformer_with_many_tokens(backend):
    q, k, v = qkv(1370, 2, 64, dtype=backend.dtype)
    assert_close(backend.attention(q, k, v, layout="bshd"), q, k, v, layout="bshd")
