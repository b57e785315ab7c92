"""Every family against the oracle, over custom functions, tables and the arrays beside them."""

from typing import Any

import numpy as np

from attngen.conformance.asserts import (
    assert_close,
    assert_refused,
    assert_reported,
    assert_sample,
    assert_that,
    assert_verified,
    normal,
    qkv,
)
from attngen.conformance.case import case
from attngen.conformance.random_functions import INPUTS, TABLES, random_function
from attngen.conformance.specs import CUSTOM, DOCUMENT_IDS
from attngen.conformance.subject import Subject
from attngen.spec import variants


@case(fields=CUSTOM)
def variant(subject: Subject, fields: dict[str, Any]) -> None:
    assert_verified(subject.compile(**fields))


@case(seed=range(12))
def random_functions(subject: Subject, seed: int) -> None:
    tables = seed % 2 == 0
    mask_mod, score_mod = (random_function(seed, kind, tables=tables) for kind in "BF")
    kernel = subject.compile(mask_mod=mask_mod, score_mod=score_mod, inputs=INPUTS)
    for fill in ("normal", "probe"):
        assert_sample(kernel, q_len=270, kv_len=400, fill=fill, inputs=TABLES)


@case(
    options={
        "causal": dict(causal=True),
        "documents": dict(mask_mod=variants.documents(), q_offset=0),
    }
)
def packed_sequences_of_many_lengths(subject: Subject, options: dict[str, Any]) -> None:
    q_lens, kv_lens = [0, 1, 129, 300, 0, 5, 64], [3, 0, 129, 140, 0, 270, 64]
    offsets = dict(cu_seqlens_q=np.cumsum([0, *q_lens]), cu_seqlens_kv=np.cumsum([0, *kv_lens]))
    kv_sizes = (sum(kv_lens) + 9, 2)
    q, k, v = qkv(sum(q_lens) + 7, 4, subject.head_dim, dtype=subject.dtype, keys=kv_sizes)
    q[-7:] = k[-9:] = v[-9:] = np.nan
    options = dict(options, layout="bshd")
    if "mask_mod" in options:
        options["inputs"] = {"document_ids": np.arange(300) // 50}
    out = subject.attention(q, k, v, **offsets, **options)
    np.testing.assert_array_equal(out[-7:], 0)
    # Against each sequence by itself, which does not rely on the oracle's own unpacking.
    for b in range(len(q_lens)):
        rows, keys = (slice(*ends[b : b + 2]) for ends in offsets.values())
        assert_close(out[rows], q[rows], k[keys], v[keys], **options)


@case(shape=[(), (150,), (140, 1), (3, 1, 150), (2, 1, 1, 150), (2, 3, 140, 150), (2, 1, 1, 1)])
def mask_and_bias_broadcast(subject: Subject, shape: tuple[int, ...]) -> None:
    q, k, v = qkv(2, 3, 140, subject.head_dim, dtype=subject.dtype, keys=(2, 3, 150))
    options = dict(mask=normal(*shape, seed=1) > -0.5, bias=normal(*shape, dtype="float16"))
    assert_close(subject.attention(q, k, v, **options), q, k, v, **options)


@case(dtype=["float16", "bfloat16"])
def bias_of_16_bits(subject: Subject, dtype: str) -> None:
    """Rows of 264 keys start on 16 bytes, and those of 261 do not."""
    kernel = subject.compile(bias_dtype=dtype, takes=("bias",))
    for keys in (264, 261):
        q, k, v = qkv(2, 2, 140, subject.head_dim, dtype=subject.dtype, keys=(2, 2, keys))
        for shape in ((2, 2, 140, keys), (2, 1, 1, keys), (140, 1)):
            bias = normal(*shape, dtype=dtype, seed=1)
            bias[..., 5::7] = -np.inf
            assert_close(kernel(q, k, v, bias=bias), q, k, v, bias=bias)
    # Only some of a strip's rows are hidden from this key, and the values are all finite.
    bias, dirty = normal(140, keys, dtype=dtype, seed=1), k.copy()
    bias[9::16, 200], dirty[:, :, 200] = -np.inf, np.nan
    out = kernel(q, dirty, v, bias=bias)
    assert_close(out[:, :, 9::16], q[:, :, 9::16], k, v, bias=bias[9::16])
    # A chunk that ends one row also holds the start of the next.
    bias = normal(140, keys, dtype=dtype, seed=1)
    bias[1::2, 0] = np.nan
    out = kernel(q, k, v, bias=bias)
    assert_close(out[:, :, ::2], q[:, :, ::2], k, v, bias=bias[::2])
    assert_that(kernel(q[:, :, :0], k, v, bias=bias[:0, :1]).size == 0, "an empty call gave rows")
    with assert_refused(f"takes a bias of the dtype {dtype}; found float32"):
        kernel(q, k, v, bias=normal(keys))


@case(causal=[False, True])
def key_padding_of_a_few_tiles(subject: Subject, causal: bool) -> None:
    """On either side, all of a sequence, or none of it."""
    for keys in (subject.tile_kv - 3, 5 * subject.tile_kv + 1):
        q, k, v = qkv(4, 1, 70, subject.head_dim, dtype=subject.dtype, keys=(4, 1, keys))
        index = np.arange(keys)
        shown = np.stack([index < keys // 3, index > keys // 2, index < 0, index >= 0])
        k[~shown[:, None]] = v[~shown[:, None]] = np.nan
        options = dict(mask=shown[:, None, None], causal=causal)
        assert_close(subject.attention(q, k, v, **options), q, k, v, **options)


@case()
def tables_change_without_recompiling(subject: Subject) -> None:
    kernel = subject.compile(mask_mod=variants.documents(), inputs=DOCUMENT_IDS)
    for size in (1, 50, 1000):
        inputs = {"document_ids": np.arange(300) // size}
        assert_sample(kernel, q_len=300, kv_len=300, inputs=inputs, fill="probe")


@case()
def table_indices_wrap_once_and_then_clamp(subject: Subject) -> None:
    def pick(b: Any, h: Any, q_idx: Any, kv_idx: Any, *, keys: Any) -> Any:
        return kv_idx == keys[q_idx - 5]

    v = np.repeat(np.arange(10).reshape(1, 10, 1), subject.head_dim, axis=2).astype(subject.dtype)
    out = subject.attention(0 * v, v, v, mask_mod=pick, inputs={"keys": [7, 8, 9]})
    np.testing.assert_array_equal(out[0, :, 0], [7, 7, 7, 8, 9, 7, 8, 9, 9, 9])


@case()
def tables_too_short_for_lengths_on_the_device(subject: Subject) -> None:
    q, k, v = qkv(2, 1, 100, subject.head_dim, dtype=subject.dtype)
    options = dict(mask_mod=variants.documents(), inputs={"document_ids": np.arange(50) // 20})
    fitting: dict[str, Any] = dict(kv_lens=[50, 30], causal=True, **options)
    out = subject.attention(q[:, :, :9], k, v, **fitting | dict(kv_lens=subject.unseen([50, 30])))
    assert_close(out, q[:, :, :9], k, v, **fitting)
    with assert_reported(subject, "too short"):
        subject.attention(q[:, :, :9], k, v, **fitting | dict(kv_lens=subject.unseen([50, 51])))
    fitting |= dict(inputs={"document_ids": np.broadcast_to(1, 100)})
    out = subject.attention(q[:, :, :9], k, v, **fitting | dict(kv_lens=subject.unseen([50, 30])))
    assert_close(out, q[:, :, :9], k, v, **fitting)


@case()
def masks_too_short_for_packed_sequences_on_the_device(subject: Subject) -> None:
    subject.spec(layout="bshd", takes=("cu_seqlens_q", "cu_seqlens_kv"))
    q, k, v = qkv(2, 1, 100, subject.head_dim, dtype=subject.dtype)
    ends, rows = subject.unseen([0, 40, 100]), [x[0].swapaxes(0, 1) for x in (q, k, v)]
    packed = dict(layout="bshd", cu_seqlens_q=ends, cu_seqlens_kv=ends)
    subject.attention(*rows, mask=np.ones((60, 60), bool), **packed)
    with assert_reported(subject, "too short"):
        subject.attention(*rows, mask=np.ones((60, 59), bool), **packed)


@case()
def many_tables_of_every_rank(subject: Subject) -> None:
    def score_mod(
        score: Any, b: Any, h: Any, q: Any, kv: Any, *,
        r0: Any, r1: Any, r2: Any, r3: Any, r4: Any, on: Any, shift: Any, target: Any, filter: Any,
    ) -> Any:  # fmt: skip
        total = r0 + r1[kv] + r2[h, q] + r3[b, h, kv] + r4[b, h, q, kv] + target[shift[kv]]
        return score + np.where(on[kv], total, filter)

    inputs: dict[str, Any] = {
        f"r{rank}": normal(*(2, 2, 150, 150)[4 - rank :]) for rank in range(5)
    }
    inputs |= dict(on=np.arange(150) % 3 > 0, shift=np.arange(150) % 7, target=normal(5), filter=2)
    options = dict(score_mod=score_mod, inputs=inputs, causal=True, sinks=[0.5, -1.0])
    options |= dict(kv_lens=[150, 99], mask=normal(150) > -1, bias=normal(150, 150))
    q, k, v = qkv(2, 2, 150, subject.head_dim, dtype=subject.dtype)
    assert_close(subject.attention(q, k, v, **options), q, k, v, **options)


@case(
    options={
        "limits": dict(mask_mod=lambda b, h, q_idx, kv_idx: (kv_idx < 256) | (kv_idx >= 768)),
        "intervals": dict(mask_mod=lambda b, h, q_idx, kv_idx: kv_idx // 256 % 3 == 0),
        "mask array": dict(mask=np.arange(1024) // 256 % 3 == 0),
        "table": dict(
            mask_mod=lambda b, h, q, kv, *, on: on[kv // 256],
            inputs={"on": [True, False, False, True]},
        ),
    }
)
def hidden_tiles_are_never_loaded(subject: Subject, options: dict[str, Any]) -> None:
    q, k, v = qkv(1, 200, subject.head_dim, dtype=subject.dtype, keys=(1, 1024))
    wanted = subject.attention(q, k, v, **options)
    # A weight of zero would not cancel these.
    v[:, 256:768] = np.nan
    np.testing.assert_array_equal(subject.attention(q, k, v, **options), wanted)
    assert_that(np.isfinite(wanted).all(), "the output is not finite")


@case()
def extreme_literals_and_negative_division(subject: Subject) -> None:
    largest = float(np.finfo(np.float32).max)

    def score_mod(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        floors = ((kv_idx - 1) // 4 == -1) & ((kv_idx - 1) % 4 == 3) & (kv_idx // (h * 2) == 0)
        capped = np.clip(score, -np.inf, np.inf)
        return np.where(
            floors, np.minimum(capped, largest), np.where(kv_idx == 1, -largest, -np.inf)
        )

    v = np.repeat(np.arange(3, 9).reshape(1, 6, 1), subject.head_dim, axis=2).astype(subject.dtype)
    np.testing.assert_array_equal(subject.attention(0 * v, v, v, score_mod=score_mod), 3)


MEANINGS = {
    "comparisons in a list": dict(
        mask_mod=lambda b, h, q, k: (
            (q < 4) | (k < 4) | (q > 35) | np.where(h % 2 == 0, k > q, k < q)
        )
    ),
    "exact powers": dict(mask_mod=lambda b, h, q, k: (q - k) % (10.0**h).astype(int) == 0),
    "a table against a constant": dict(
        mask_mod=lambda b, h, q, k, *, w: w[k] <= 0.1,
        inputs={"w": np.array([0.2, 0.1] * 20, np.float32)},
    ),
    "a constant beyond float32": dict(
        score_mod=lambda s, b, h, q, k: s + (k > q) * np.finfo(float).min
    ),
}


@case(options=MEANINGS)
def functions_mean_what_they_do_in_numpy(subject: Subject, options: dict[str, Any]) -> None:
    q, k, v = qkv(4, 40, subject.head_dim, dtype=subject.dtype)
    assert_close(subject.attention(q, k, v, **options), q, k, v, **options)


@case()
def sines_of_any_size(subject: Subject) -> None:
    def wave(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, *, angles: Any) -> Any:
        return np.where(h == 0, np.sin(angles[q_idx]), np.cos(angles[q_idx]))

    sizes = np.ldexp(np.random.default_rng(0).uniform(-2, 2, (4, 167)), np.arange(-40, 127))
    special = [0, np.finfo(np.float32).max, np.inf, np.nan]
    angles = np.array([*sizes.flat, *np.arange(-40, 40) * np.pi / 4, *special], np.float32)
    q, k, v = qkv(2, angles.size, subject.head_dim, dtype=subject.dtype, keys=(2, 1))
    # With one key, a row's lse is its score.
    _, lse = subject.attention_state(q, k, v, score_mod=wave, inputs={"angles": angles}, q_offset=0)
    with np.errstate(invalid="ignore"):
        wanted = [f(angles.astype(float)) for f in (np.sin, np.cos)]
    np.testing.assert_allclose(lse, wanted, rtol=0, atol=2.0**-21)


@case()
def a_nan_key_shows_through_a_clip_but_not_a_hiding_bias(subject: Subject) -> None:
    q, k, v = qkv(1, 5, subject.head_dim, dtype=subject.dtype)
    k[0, 3] = np.nan
    clipped = subject.attention(q, k, v, score_mod=lambda s, *_: np.clip(s, -5, 5))
    np.testing.assert_array_equal(clipped, np.nan)
    out = subject.attention(q, k, v, bias=[0, 0, 0, -np.inf, 0])
    assert_close(out, q, np.delete(k, 3, 1), np.delete(v, 3, 1))
