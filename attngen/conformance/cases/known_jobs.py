"""Jobs that engines write kernels for by hand, each as a single call."""

from attngen.conformance.asserts import assert_close, qkv
from attngen.conformance.case import case
from attngen.conformance.subject import Subject


@case()
def non_causal_with_a_prescaled_query(subject: Subject) -> None:
    q, k, v = qkv(2, 2, 300, 64, dtype=subject.dtype)
    q = q / 8
    assert_close(subject.attention(q, k, v, scale=1), q, k, v, scale=1)


@case()
def end_aligned_causal_on_merged_batch_and_heads(subject: Subject) -> None:
    q, k, v = qkv(3, 45, 256, dtype=subject.dtype, keys=(3, 170))
    assert_close(subject.attention(q, k, v, causal=True), q, k, v, causal=True)


@case()
def vision_transformer_with_many_tokens(subject: Subject) -> None:
    q, k, v = qkv(1370, 2, 64, dtype=subject.dtype)
    assert_close(subject.attention(q, k, v, layout="bshd"), q, k, v, layout="bshd")
