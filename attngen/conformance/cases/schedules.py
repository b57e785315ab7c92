"""Schedules other than the default, and races: each schedule is right, and repeats bit for bit."""

from dataclasses import replace
from typing import Any

import numpy as np

from attngen.base.arrays import Array
from attngen.conformance.asserts import (
    assert_close,
    assert_sample,
    assert_that,
    assert_verified,
    normal,
    qkv,
)
from attngen.conformance.case import case
from attngen.conformance.specs import HALF, LENGTHS
from attngen.conformance.subject import Refused, Subject
from attngen.oracle.samples import make_sample, map_arrays

REPEATS = 250
# Launches with no wait between them, so that each finds the last one's scratch still warm.
_BURST = 25

_MMA_TILES = [(16, 16), (48, 80), (64, 128), (256, 32)]
_TILES = {
    "wgmma": [(64, 16), (64, 256), (128, 48), (192, 64)],
    "wgmma_scheduled": [(64, 16), (128, 48), (64, 128)],
    "wide_wgmma": [(1, 16), (64, 48), (20, 64)],
    "decode_wgmma": [(1, 16), (7, 48), (16, 64)],
    "mma_scheduled": [(16, 16), (48, 80), (128, 32)],
    "mma": _MMA_TILES,
    "short_mma": [(16, 16), (48, 80), (128, 32)],
    "short_wgmma": [(64, 16), (64, 80), (64, 208)],
    "turing_mma": _MMA_TILES,
    "decode_mma": [(1, 16), (7, 48), (64, 256)],
}
_KNOBS = {
    "wgmma": [dict(stages=2), dict(stages=4), dict(threads=256)],
    "wgmma_scheduled": [dict(stages=4), dict(threads=256)],
    "wide_wgmma": [dict(stages=4)],
    "decode_wgmma": [dict(stages=3)],
    "mma_scheduled": [dict(threads=64), dict(threads=256)],
    "mma": [dict(tile_q=64, threads=128), dict(threads=256)],
    "short_mma": [dict(threads=32), dict(threads=256)],
    "turing_mma": [dict(tile_q=64, threads=128), dict(threads=128)],
    "decode_mma": [dict(threads=32, stages=2), dict(threads=224, stages=5)],
}
_TEAM_KNOBS = [dict(lanes=1), dict(lanes=2), dict(lanes=4, tile_q=16, threads=64)]


def _has_teams(subject: Subject) -> bool:
    return subject.family is not None and "lanes" in subject.family.knobs


def _listed(subject: Subject, table: dict[str, Any]) -> Any:
    """A family that no table names is still reached by `each_value_that_the_tuner_tries`."""
    if subject.family is None or subject.family.name not in table:
        raise Refused
    return table[subject.family.name]


@case()
def tile_sizes(subject: Subject) -> None:
    if subject.name == "cuda-general":
        tiles = [(32, 1), (64, 7), (128, 64)]
    elif _has_teams(subject):
        tiles = [(1, 1), (7, 5), (32, 64), (20 if subject.decodes else 256, 12)]
    else:
        tiles = _listed(subject, _TILES)
    for tile_q, tile_kv in tiles:
        knobs = dict(tile_q=tile_q, tile_kv=tile_kv)
        kernel = subject.compile(knobs, window=(2 * tile_kv, 1), takes=LENGTHS)
        chosen = kernel.schedule
        assert_that((chosen.tile_q, chosen.tile_kv) == (tile_q, tile_kv), f"{knobs} gave {chosen}")
        assert_verified(kernel)


@case()
def other_knobs(subject: Subject) -> None:
    for knobs in _TEAM_KNOBS if _has_teams(subject) else _listed(subject, _KNOBS):
        assert_verified(subject.compile(knobs, causal=True))


@case(knob=["tile_q", "tile_kv", "threads", "lanes", "stages"])
def each_value_that_the_tuner_tries(subject: Subject, knob: str) -> None:
    spec, values = subject.spec(causal=True), subject.family.knobs if subject.family else {}
    served = [value for value in values.get(knob, ()) if subject.takes(spec, **{knob: value})]
    if not served:
        raise Refused
    for value in served:
        kernel = subject.compile({knob: value}, causal=True)
        keys = 4 * (kernel.schedule.tile_kv or 0) + 1
        for fill in ("normal", "probe"):
            assert_sample(kernel, q_len=5 if subject.decodes else keys, kv_len=keys, fill=fill)


@case(form=["shared bias", "own bias", "mask", "rope"])
def more_sequences_than_blocks(subject: Subject, form: str) -> None:
    """Where a block goes on to another sequence, some have no keys, one tile of them, or two."""
    if subject.target != "cuda" or subject.decodes:
        raise Refused
    rng, batch, heads, keys = np.random.default_rng(0), 170, 11, 75
    q, k, v = qkv(
        batch, heads, 19, subject.head_dim, dtype=subject.dtype, keys=(batch, heads, keys)
    )
    lengths = rng.choice([0, 1, 19, 19, 19, keys], batch)
    options: dict[str, Any] = dict(kv_lens=lengths, q_lens=rng.choice([0, 3, 19, 19], batch))
    if form == "mask":
        options["mask"] = np.arange(keys) >= rng.choice([0, 5, 70], (batch, 1, 1, 1))
        v[~np.broadcast_to(options["mask"][:, :, 0], v.shape[:3])] = np.nan
    elif form == "rope":
        options |= dict(rope=HALF, window=(30, 2), q_offset="end")
    else:
        copies = batch if form == "own bias" else 1
        options["bias"] = normal(copies, heads, 19, keys, dtype=subject.dtype)
    out, lse = subject.attention_state(q, k, v, **options)
    assert_close(out, q, k, v, lse=lse, **options)


@case(form=["plain", "by head", "by sequence", "array"], wide=[False, True])
def several_tiles_of_rows_in_many_sequences(subject: Subject, form: str, wide: bool) -> None:
    """A block that goes on to other rows may keep its keys and their mask, or need new ones."""
    if subject.family is None or not subject.family.name.startswith("short"):
        raise Refused
    rng, batch, heads, keys = np.random.default_rng(0), 45, 23, 43
    dim = 40 if wide else 24
    q, k, v = qkv(batch, heads, 133, dim, dtype=subject.dtype, keys=(batch, heads, keys))
    forms: dict[str, dict[str, Any]] = {
        "plain": {},
        "by head": dict(mask_mod=lambda b, h, q_idx, kv_idx: kv_idx % 5 != h % 5),
        "by sequence": dict(mask_mod=lambda b, h, q_idx, kv_idx: kv_idx % 7 != b % 7),
        "array": dict(mask=rng.random((batch, 1, 1, keys)) < 0.7),
    }
    assert_close(subject.attention(q, k, v, **forms[form]), q, k, v, **forms[form])


@case(
    fields={
        "causal": dict(causal=True, takes=("lse",)),
        "every pass": dict(rope=HALF, q_heads_per_kv=2, takes=("mask", "kv_lens", "lse")),
    }
)
def repeats_are_bit_equal(subject: Subject, fields: dict[str, Any]) -> None:
    head_dim = subject.head_dim if subject.is_software else max(subject.head_dim, 64)
    kernel = subject.compile(head_dim=head_dim, **fields)
    tile_q, tile_kv = kernel.schedule.tile_q or 0, kernel.schedule.tile_kv or 0
    # Decoding needs enough keys for several blocks to share a row.
    lengths = (2, 4200) if subject.decodes else (tile_q + 1, 4 * tile_kv + 1)
    count = 1 if subject.is_software else 3
    shape: dict[str, Any] = dict(q_len=lengths[0], kv_len=lengths[1], batch=count, kv_heads=count)
    assert_sample(kernel, **shape)

    sample = make_sample(kernel.spec, **shape)
    q, k, v = map(subject.to_device, (sample.q, sample.k, sample.v))
    options = map_arrays(subject.to_device, sample.options)
    blank: Array = np.full_like(sample.q, np.nan)
    results = set()
    for _ in range(REPEATS // _BURST):
        outs = [subject.to_device(blank) for _ in range(_BURST)]
        states = [kernel.state(q, k, v, out=out, **options) for out in outs]
        results |= {tuple(array.numpy().tobytes() for array in state) for state in states}
    assert_that(len(results) == 1, f"{REPEATS} equal calls gave {len(results)} different results")


@case(
    options={
        "sinks and RoPE": dict(causal=True, sinks=np.arange(4.0), rope=HALF),
        "window": dict(window=(700, 0)),
    }
)
def padded_chunks_among_decodes(subject: Subject, options: dict[str, Any]) -> None:
    """Most tiles are padding. Few heads leave a device so idle that long sequences are split."""
    q_lens, kv_lens = np.array([[1, 133, 0, 5, 40, 17, 1], [1300, 200, 9, 5, 1100, 0, 30]])
    q, k, v = qkv(7, 4, 140, subject.head_dim, dtype=subject.dtype, keys=(7, 2, 1300))
    for array, lengths in ((q, q_lens), (k, kv_lens), (v, kv_lens)):
        for b, length in enumerate(lengths):
            array[b, :, length:] = np.nan
    options = options | dict(q_lens=q_lens, kv_lens=kv_lens)
    blank = subject.to_device(np.full_like(q, np.nan))
    out, lse = subject.attention_state(*map(subject.to_device, (q, k, v)), out=blank, **options)
    assert_close(out.numpy(), q, k, v, lse=lse.numpy(), **options)
    again = subject.attention_state(q, k, v, **options).out
    assert_that(out.numpy().tobytes() == again.tobytes(), "a second call gave other bits")


@case(
    options={
        "causal": dict(causal=True),
        "window and RoPE": dict(window=(4200, 0), rope=replace(HALF, rotate="q"), softcap=5.0),
    }
)
def a_sequence_has_the_same_bits_in_any_batch(subject: Subject, options: dict[str, Any]) -> None:
    """Alone, and then among others that would change the choice of kernel and of splits."""
    if subject.decodes:
        raise Refused
    q_lens = np.array([1, 5, 40, 150, *[1] * (2 if subject.is_software else 200)])
    kv_lens = np.array([4500, 2100, 4400, 200, *range(1, len(q_lens) - 3)])
    starts, table = np.cumsum([0, *q_lens]), np.random.default_rng(0).integers(0, 30, (204, 300))
    q = normal(starts[-1], 2, subject.head_dim, dtype=subject.dtype)
    _, k, v = qkv(30, 16, 1, subject.head_dim, dtype=subject.dtype)

    def call(first: int, end: int) -> tuple[Array, dict[str, Any]]:
        pages = table[first:end, : -(-kv_lens[first:end].max() // 16)]
        keywords = dict(cu_seqlens_q=starts[first : end + 1] - starts[first], layout="bshd")
        keywords |= dict(kv_lens=kv_lens[first:end], page_table=pages, **options)
        return q[starts[first] : starts[end]], keywords

    rows, keywords = call(0, len(q_lens))
    out, lse = subject.attention_state(rows, k, v, batch_invariant=True, **keywords)
    assert_close(out, rows, k, v, lse=lse, **keywords)
    for b in range(5):
        rows, keywords = call(b, b + 1)
        alone = subject.attention_state(rows, k, v, batch_invariant=True, **keywords)
        own = slice(starts[b], starts[b + 1])
        is_equal = np.array_equal(alone.out, out[own]) and np.array_equal(alone.lse, lse[:, own])
        assert_that(is_equal, f"sequence {b} has other bits when it is alone")


@case(table=["bias", "mask"])
def padding_rows_move_no_bits(subject: Subject, table: str) -> None:
    """A kernel may redo a strip that holds NaN, by other arithmetic."""
    if subject.decodes:
        raise Refused
    q, k, v = qkv(3, 2, 70, subject.head_dim, dtype=subject.dtype, keys=(3, 2, 150))
    q_lens, pairs = np.array([21, 45, 64]), normal(3, 2, 70, 150, dtype=subject.dtype)
    options = dict(q_lens=q_lens, batch_invariant=True)
    clean = subject.attention(
        q, k, v, **options, **{table: pairs if table == "bias" else pairs > 0}
    )
    for b, rows in enumerate(q_lens):
        q[b, :, rows : rows + 3] = pairs[b, :, rows : rows + 3] = np.nan
    found = subject.attention(
        q, k, v, **options, **{table: pairs if table == "bias" else pairs > 0}
    )
    assert_that(np.array_equal(found, clean), "NaN in the padding moved the other rows")


@case()
def many_short_sequences(subject: Subject) -> None:
    """More than a device holds at once, so that blocks go from one to the next."""
    batch, rng = 5 if subject.is_software else 700, np.random.default_rng(0)
    q, k, v = qkv(batch, 2, 70, subject.head_dim, dtype=subject.dtype, keys=(batch, 1, 60))
    lengths = {f"{side}_lens": rng.integers(0, n + 1, batch) for side, n in (("q", 70), ("kv", 60))}
    for b, keys in enumerate(lengths["kv_lens"]):
        k[b, :, keys:] = v[b, :, keys:] = np.nan
    for table in (
        dict(mask=rng.random((batch, 1, 1, 60)) < 0.8),
        dict(mask=rng.random((batch, 1, 70, 60)) < 0.8),
        dict(bias=normal(1, 2, 70, 60, dtype=subject.dtype)),
    ):
        assert_close(subject.attention(q, k, v, **lengths, **table), q, k, v, **lengths, **table)


@case()
def a_shared_bias_reaches_rows_that_were_padding(subject: Subject) -> None:
    """A block may keep it from a sequence that had fewer queries, and others before that."""
    batch = 3 if subject.is_software else 2400
    q, k, v = qkv(batch, 1, 64, subject.head_dim, dtype=subject.dtype, keys=(batch, 1, 160))
    q_lens, kv_lens = np.repeat([[64, 5, 64], [160, 16, 16]], batch // 3, axis=1)
    options = dict(q_lens=q_lens, kv_lens=kv_lens, bias=normal(1, 1, 64, 160, dtype=subject.dtype))
    assert_close(subject.attention(q, k, v, **options), q, k, v, **options)
