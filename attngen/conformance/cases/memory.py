"""Strides, the ends of arrays, and indices that are out of range."""

from typing import Any

import numpy as np

from attngen.base.arrays import Array
from attngen.conformance.asserts import assert_close, assert_refused, assert_reported, normal, qkv
from attngen.conformance.case import case
from attngen.conformance.frames import Framed
from attngen.conformance.specs import HALF
from attngen.conformance.subject import Subject
from attngen.spec import Input


@case()
def strided_host_arrays(subject: Subject) -> None:
    q, k, v = qkv(2, 3, 37, subject.head_dim, dtype=subject.dtype)
    shifted = normal(q.size + 1, dtype=subject.dtype)[1:].reshape(q.shape)
    for views in (
        (np.asfortranarray(q), k[:, :, ::-1], np.broadcast_to(v[:1, :1], v.shape)),
        (shifted, k[::-1], v[..., ::-1].astype(v.dtype.newbyteorder())),
    ):
        packed = [np.ascontiguousarray(x, q.dtype) for x in views]
        np.testing.assert_array_equal(subject.attention(*views), subject.attention(*packed))


@case(dtype=["float16", "bfloat16"])
def odd_count_of_16_bit_elements(subject: Subject, dtype: str) -> None:
    q, k, v = qkv(3, 5, 3, dtype=dtype)
    out = Framed(subject, np.full_like(q, np.nan), (1, 0, 0))
    subject.attention(q, k, v, out=out.array)
    assert_close(out.read(), q, k, v)


@case()
def ragged_tiles_read_past_no_array(subject: Subject) -> None:
    def score_mod(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, *, gains: Any) -> Any:
        return score + gains[kv_idx] * gains[q_idx]

    def guarded(array: Array) -> Any:
        return Framed(subject, array, (300, *[0] * (array.ndim - 1))).array

    kernel = subject.compile(
        score_mod=score_mod,
        inputs={"gains": Input("float32", 1)},
        rope=HALF,
        sinks=True,
        layout="bshd",
        takes=("bias", "rope_tables"),
    )
    tile = kernel.schedule.tile_kv or 1
    for length in (1, max(tile - 1, 1), tile + 1):
        q, k, v = qkv(length, 1, subject.head_dim, dtype=subject.dtype)
        gains, bias, sinks = normal(length), normal(length, length), normal(1)
        tables = HALF.tables(length, subject.head_dim)
        out = Framed(subject, np.full_like(q, np.nan), (300, 0, 0))
        kernel(
            *map(guarded, (q, k, v)),
            inputs={"gains": guarded(gains)},
            bias=guarded(bias),
            sinks=guarded(sinks),
            rope_tables=(guarded(tables[0]), guarded(tables[1])),
            out=out.array,
        )
        options = dict(score_mod=score_mod, inputs={"gains": gains}, bias=bias, sinks=sinks)
        assert_close(out.read(), q, k, v, layout="bshd", rope=HALF, rope_tables=tables, **options)


@case()
def bad_indices_on_the_host_are_refused(subject: Subject) -> None:
    q, k, v = qkv(2, 1, 4, subject.head_dim, dtype=subject.dtype)
    rotary = dict(rope=HALF, rope_tables=HALF.tables(4, subject.head_dim))
    refusals: dict[str, dict[str, Any]] = {
        r"kv_lens\[1\] must be from 0 to 4": dict(kv_lens=[4, 5]),
        r"q_lens\[0\] must be from 0 to 4": dict(q_lens=[-1, 4]),
        r"page_table\[1, 0\] must be a page from 0 to 1": dict(page_table=[[0], [2]]),
        "rope_tables cover 0 to 3": dict(rotary, kv_positions=[0, 1, 2, 4]),
    }
    for message, options in refusals.items():
        with assert_refused(message):
            subject.attention(q, k, v, **options)


def _assert_each_is_caught(subject: Subject, rows: list[Array], wild: Any, **tame: Any) -> None:
    for name, wrong in wild:
        with assert_refused(name):
            subject.attention(*rows, **tame | {name: subject.to_device(wrong)})
        with assert_reported(subject, "cu_seqlens did not rise"):
            subject.attention(*rows, **tame | {name: subject.unseen(wrong)})


@case()
def bad_lengths_on_the_device(subject: Subject) -> None:
    rows = qkv(3, 1, 140, subject.head_dim, dtype=subject.dtype)
    wild = dict(q_lens=[2**31 - 1, 9, -5], kv_lens=[141, -(2**31), 7], q_offset=[2**31 - 1, 0, -9])
    tame = dict(q_lens=[140, 9, 0], kv_lens=[140, 0, 7], q_offset=[140, 0, -9])
    _assert_each_is_caught(subject, rows, wild.items(), causal=True, **tame)
    with assert_reported(subject, "kv_lens"):
        unseen = {name: subject.unseen(x) for name, x in wild.items()}
        assert_close(subject.attention(*rows, causal=True, **unseen), *rows, causal=True, **tame)


@case()
def bad_sequence_offsets_on_the_device(subject: Subject) -> None:
    rows = qkv(150, 1, subject.head_dim, dtype=subject.dtype)
    wild = dict(cu_seqlens_q=[0, 20, 2**31 - 1, 151], cu_seqlens_kv=[0, -(2**31), 99, 2**31 - 1])
    tame = dict(cu_seqlens_q=[0, 20, 150, 150], cu_seqlens_kv=[0, 0, 99, 150], layout="bshd")
    more = [("cu_seqlens_q", [0, 70, 30, 150]), ("cu_seqlens_kv", [1, 2, 3, 4])]
    _assert_each_is_caught(subject, rows, [*wild.items(), *more], **tame)
    with assert_reported(subject, "cu_seqlens"):
        unseen = {name: subject.unseen(x) for name, x in wild.items()}
        assert_close(subject.attention(*rows, layout="bshd", **unseen), *rows, **tame)
