"""Every family against the oracle, over custom functions, tables and the arrays beside them."""

import numpy as np
import pytest

from attngen import variants
from tests.backends import assert_close, assert_sample, assert_verified, normal, qkv
from tests.random_functions import INPUTS, TABLES, random_function
from tests.specs import CUSTOM, DOCUMENT_IDS


@pytest.mark.parametrize("name", CUSTOM)
def test_variant(backend, name):
    assert_verified(backend.compile(**CUSTOM[name]))


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.wide) for seed in range(3, 40))]
)
def test_random_functions(backend, seed):
    tables = seed % 2 == 0
    mask_mod, score_mod = (random_function(seed, kind, tables=tables) for kind in "BF")
    print(mask_mod.__doc__, score_mod.__doc__, sep="\n")
    kernel = backend.compile(mask_mod=mask_mod, score_mod=score_mod, inputs=INPUTS)
    for fill in ("normal", "probe"):
        assert_sample(kernel, q_len=270, kv_len=400, fill=fill, inputs=TABLES)


@pytest.mark.parametrize(
    "options",
    [dict(causal=True), dict(mask_mod=variants.documents(), q_offset=0)],
    ids=["causal", "documents"],
)
def test_packed_sequences_of_many_lengths(backend, options):
    q_lens, kv_lens = [0, 1, 129, 300, 0, 5, 64], [3, 0, 129, 140, 0, 270, 64]
    offsets = dict(cu_seqlens_q=np.cumsum([0, *q_lens]), cu_seqlens_kv=np.cumsum([0, *kv_lens]))
    q = normal(sum(q_lens) + 7, 4, 16, dtype=backend.dtype)
    _, k, v = qkv(sum(kv_lens) + 9, 2, 16, dtype=backend.dtype)
    q[-7:] = k[-9:] = v[-9:] = np.nan
    options = dict(options, layout="bshd")
    if "mask_mod" in options:
        options["inputs"] = {"document_ids": np.arange(300) // 50}
    out = backend.attention(q, k, v, **offsets, **options)
    assert not out[-7:].any()
    # Against each sequence by itself, which does not rely on the oracle's own unpacking.
    for b in range(len(q_lens)):
        rows, keys = (slice(*ends[b : b + 2]) for ends in offsets.values())
        assert_close(out[rows], q[rows], k[keys], v[keys], **options)


@pytest.mark.parametrize(
    "shape", [(), (150,), (140, 1), (3, 1, 150), (2, 1, 1, 150), (2, 3, 140, 150), (2, 1, 1, 1)]
)
def test_mask_and_bias_broadcast(backend, shape):
    q, (_, k, v) = (
        normal(2, 3, 140, 16, dtype=backend.dtype),
        qkv(2, 3, 150, 16, dtype=backend.dtype),
    )
    options = dict(mask=normal(*shape, seed=1) > -0.5, bias=normal(*shape, dtype="float16"))
    assert_close(backend.attention(q, k, v, **options), q, k, v, **options)


def test_tables_change_without_recompiling(backend):
    kernel = backend.compile(mask_mod=variants.documents(), inputs=DOCUMENT_IDS)
    for size in (1, 50, 1000):
        inputs = {"document_ids": np.arange(300) // size}
        assert_sample(kernel, q_len=300, kv_len=300, inputs=inputs, fill="probe")


def test_table_indices_wrap_once_and_then_clamp(backend):
    def pick(b, h, q_idx, kv_idx, *, keys):
        return kv_idx == keys[q_idx - 5]

    v = np.repeat(np.arange(10).reshape(1, 10, 1), 8, axis=2).astype(backend.dtype)
    out = backend.attention(0 * v, v, v, mask_mod=pick, inputs={"keys": [7, 8, 9]})
    np.testing.assert_array_equal(out[0, :, 0], [7, 7, 7, 8, 9, 7, 8, 9, 9, 9])


def test_many_tables_of_every_rank(backend):
    def score_mod(score, b, h, q, kv, *, r0, r1, r2, r3, r4, on, shift, target, filter):
        total = r0 + r1[kv] + r2[h, q] + r3[b, h, kv] + r4[b, h, q, kv] + target[shift[kv]]
        return score + np.where(on[kv], total, filter)

    inputs = {f"r{rank}": normal(*(2, 2, 150, 150)[4 - rank :]) for rank in range(5)}
    inputs |= dict(on=np.arange(149) % 3 > 0, shift=np.arange(150) % 7, target=normal(5), filter=2)
    options = dict(score_mod=score_mod, inputs=inputs, causal=True, sinks=[0.5, -1.0])
    options |= dict(kv_lens=[150, 99], mask=normal(150) > -1, bias=normal(150, 150))
    q, k, v = qkv(2, 2, 150, 16, dtype=backend.dtype)
    assert_close(backend.attention(q, k, v, **options), q, k, v, **options)


@pytest.mark.parametrize(
    "options",
    [
        dict(mask_mod=lambda b, h, q_idx, kv_idx: (kv_idx < 256) | (kv_idx >= 768)),
        dict(mask_mod=lambda b, h, q_idx, kv_idx: kv_idx // 256 % 3 == 0),
        dict(mask=np.arange(1024) // 256 % 3 == 0),
        dict(
            mask_mod=lambda b, h, q, kv, *, on: on[kv // 256],
            inputs={"on": [True, False, False, True]},
        ),
    ],
    ids=["limits", "intervals", "mask array", "table"],
)
def test_hidden_tiles_are_never_loaded(backend, options):
    q, (_, k, v) = normal(1, 200, 16, dtype=backend.dtype), qkv(1, 1024, 16, dtype=backend.dtype)
    wanted = backend.attention(q, k, v, **options)
    # A weight of zero would not cancel these.
    v[:, 256:768] = np.nan
    np.testing.assert_array_equal(backend.attention(q, k, v, **options), wanted)
    assert np.isfinite(wanted).all()


def test_extreme_literals_and_negative_division(backend):
    largest = float(np.finfo(np.float32).max)

    def score_mod(score, b, h, q_idx, kv_idx):
        floors = ((kv_idx - 1) // 4 == -1) & ((kv_idx - 1) % 4 == 3) & (kv_idx // (h * 2) == 0)
        capped = np.clip(score, -np.inf, np.inf)
        return np.where(
            floors, np.minimum(capped, largest), np.where(kv_idx == 1, -largest, -np.inf)
        )

    v = np.repeat(np.arange(3, 9).reshape(1, 6, 1), 8, axis=2).astype(backend.dtype)
    np.testing.assert_array_equal(backend.attention(0 * v, v, v, score_mod=score_mod), 3)


MEANINGS = {
    "comparisons in a list": dict(
        mask_mod=lambda b, h, q, k: (
            (q < 4) | (k < 4) | (q > 35) | np.where(h % 2 == 0, k > q, k < q)
        )
    ),
    "exact powers": dict(mask_mod=lambda b, h, q, k: (q - k) % (10.0**h).astype(int) == 0),
    "a table against a constant": dict(
        mask_mod=lambda b, h, q, k, *, w: w[k] <= 0.1, inputs={"w": np.float32([0.2, 0.1] * 20)}
    ),
    "a constant beyond float32": dict(
        score_mod=lambda s, b, h, q, k: s + (k > q) * np.finfo(float).min
    ),
}


@pytest.mark.parametrize("name", MEANINGS)
def test_functions_mean_what_they_do_in_numpy(backend, name):
    q, k, v = qkv(4, 40, 16, dtype=backend.dtype)
    assert_close(backend.attention(q, k, v, **MEANINGS[name]), q, k, v, **MEANINGS[name])


def test_a_nan_key_shows_through_a_clip_but_not_through_a_bias_of_minus_infinity(backend):
    q, k, v = qkv(1, 5, 16, dtype=backend.dtype)
    k[0, 3] = np.nan
    assert np.isnan(backend.attention(q, k, v, score_mod=lambda s, *_: np.clip(s, -5, 5))).all()
    out = backend.attention(q, k, v, bias=[0, 0, 0, -np.inf, 0])
    assert_close(out, q, np.delete(k, 3, 1), np.delete(v, 3, 1))
