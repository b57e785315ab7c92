"""Every family against the oracle, with q and k rotated by the kernel."""

from dataclasses import replace
from typing import Any

import numpy as np

from attngen.conformance.asserts import (
    assert_close,
    assert_refused,
    assert_reported,
    assert_that,
    assert_verified,
    qkv,
)
from attngen.conformance.case import case
from attngen.conformance.specs import HALF, INTERLEAVED, ROTARY, TWO_LISTS
from attngen.conformance.subject import Refused, Subject


@case(fields=ROTARY)
def variant(subject: Subject, fields: dict[str, Any]) -> None:
    assert_verified(subject.compile(**fields))


@case(fields=ROTARY)
def keys_rotated_inline(subject: Subject, fields: dict[str, Any]) -> None:
    if subject.family and "inline" not in subject.family.k_rotations:
        raise Refused
    kernel = subject.compile(dict(k_rotation="inline"), **fields)
    entries = [launch["entry"] for launch in kernel.program.manifest["passes"]]
    assert_that("rotate_keys" not in entries, "keys are rotated in a pass of their own")
    assert_verified(kernel)


@case(shift=[131_071, 1_048_575, 2**27, -5_000_000])
def far_positions_are_as_exact_as_near_ones(subject: Subject, shift: int) -> None:
    q, k, v = qkv(2, 200, subject.head_dim, dtype=subject.dtype)
    far = np.arange(200) + shift
    out = subject.attention(q, k, v, rope=HALF, q_positions=far, kv_positions=far)
    assert_close(out, q, k, v, rope=HALF)


@case()
def the_callers_arrays_are_not_changed(subject: Subject) -> None:
    host = qkv(2, 150, subject.head_dim, dtype=subject.dtype)
    arrays = [subject.to_device(x) for x in host]
    assert_close(subject.attention(*arrays, rope=HALF), *host, rope=HALF)
    np.testing.assert_array_equal([x.numpy() for x in arrays], host)


@case(ends=[(299, 299, 40, False), (300, 0, 40, True), (0, 300, 40, True), (0, 300, 39, False)])
def one_position_switches_the_list_of_the_whole_call(
    subject: Subject, ends: tuple[int, ...]
) -> None:
    q_last, kv_last, kv_len, is_long = ends
    q, k, v = qkv(2, 1, 40, 16, dtype=subject.dtype)
    positions = np.tile(np.arange(40), (2, 2, 1))
    positions[:, 1, -1] = q_last, kv_last
    options = dict(q_positions=positions[0], kv_positions=positions[1], kv_lens=[40, kv_len])
    on_device = {name: subject.to_device(x) for name, x in options.items()}
    out = subject.attention(q, k, v, rope=replace(HALF, scaling=TWO_LISTS), **on_device)
    factors = (is_long and TWO_LISTS.long_factors) or TWO_LISTS.factors
    pinned = replace(TWO_LISTS, factors=factors, long_factors=None)
    assert_close(out, q, k, v, rope=replace(HALF, scaling=pinned), **options)


@case()
def packed_positions_restart_in_each_sequence(subject: Subject) -> None:
    q_ends, kv_ends = np.cumsum([0, 3, 0, 140, 9]), np.cumsum([0, 50, 7, 140, 200])
    q, k, v = qkv(152, 2, subject.head_dim, dtype=subject.dtype, keys=(400, 2))
    # Shifted frequencies would hide in a rotation of both, so the queries have their own positions.
    options, positions = dict(rope=INTERLEAVED, layout="bshd"), np.arange(152) * 3
    out = subject.attention(
        q, k, v, cu_seqlens_q=q_ends, cu_seqlens_kv=kv_ends, q_positions=positions, **options
    )
    for b in range(4):
        rows, keys = slice(*q_ends[b : b + 2]), slice(*kv_ends[b : b + 2])
        assert_close(out[rows], q[rows], k[keys], v[keys], q_positions=positions[rows], **options)


@case()
def device_positions_beyond_the_tables(subject: Subject) -> None:
    q, k, v = qkv(1, 3, subject.head_dim, dtype=subject.dtype)
    options: dict[str, Any] = dict(rope=HALF, rope_tables=HALF.tables(5, subject.head_dim))
    wild, tame = [2**31 - 1, -(2**31), 2], dict(q_positions=[4, 0, 2], kv_positions=[4, 0, 2])
    for name in tame:
        with assert_refused("rope_tables cover 0 to 4"):
            subject.attention(q, k, v, **tame | {name: subject.to_device(wild)}, **options)
        with assert_reported(subject, "outside rope_tables"):
            out = subject.attention(q, k, v, **tame | {name: subject.unseen(wild)}, **options)
            assert_close(out, q, k, v, rope=HALF, **tame)
