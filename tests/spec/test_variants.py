"""The ready-made functions against their definitions, written out another way."""

import math
from functools import partial

import numpy as np
import pytest

import attngen as ag
from attngen import variants

N = 24
PAIRS = [(i, j) for i in range(N) for j in range(N)]


def weights(heads=1, length=N, **options):
    """The softmax weights for equal scores: [heads, length, length]."""
    v = np.broadcast_to(np.eye(length), (heads, length, length))
    return ag.reference(0 * v, v, v, **options)


def square(i, j):
    def start(x, size):
        return min(max(x - 1, 0), size - 3)

    return 0 <= j // 6 - start(i // 6, 4) < 3 and 0 <= j % 6 - start(i % 6, 6) < 3


@pytest.mark.parametrize(
    ("mask_mod", "inputs", "definition"),
    [
        (variants.prefix_lm(5), {}, lambda i, j: j < max(5, i + 1)),
        (variants.prefix_lm(), {"prefix_lens": [7]}, lambda i, j: j < max(7, i + 1)),
        (
            variants.documents(),
            {"document_ids": [0] * 9 + [4] * 15},
            lambda i, j: (i < 9) == (j < 9),
        ),
        (variants.chunks(5), {}, lambda i, j: j in range(i - i % 5, i - i % 5 + 5)),
        (
            variants.sink_window(sink_tokens=2, left=3),
            {},
            lambda i, j: j in {0, min(1, i), *range(i - 3, i + 1)},
        ),
        (variants.dilated(stride=3, reach=7), {}, lambda i, j: j - i in (-6, -3, 0, 3, 6)),
        (variants.neighbourhood_2d(height=4, width=6, radius=1), {}, square),
        (
            variants.or_masks(
                variants.and_masks(variants.prefix_lm(), variants.not_mask(variants.chunks(4))),
                variants.chunks(1),
            ),
            {"prefix_lens": [0]},
            lambda i, j: i == j or j // 4 < i // 4,
        ),
    ],
)
def test_masks(mask_mod, inputs, definition):
    shown = weights(mask_mod=mask_mod, inputs=inputs)[0] > 0
    assert [pair for pair in PAIRS if shown[pair]] == [pair for pair in PAIRS if definition(*pair)]


@pytest.mark.parametrize(
    ("heads", "exponents"),
    [
        (1, [8]),
        (4, [2, 4, 6, 8]),
        (6, [2, 4, 6, 8, 1, 3]),
        (12, [*range(1, 9), 0.5, 1.5, 2.5, 3.5]),
    ],
)
def test_alibi_slopes(heads, exponents):
    row = weights(heads, score_mod=variants.alibi(heads))[:, 5]
    for neighbour in (4, 6):
        np.testing.assert_allclose(-np.log2(np.log(row[:, 5] / row[:, neighbour])), exponents)


@pytest.mark.parametrize("bidirectional", [False, True])
def test_t5_buckets(bidirectional):
    def bucket(relative):
        count = 16 if bidirectional else 32
        distance, exact = abs(relative) if bidirectional else max(-relative, 0), count // 2
        if distance >= exact:
            steps = math.log(distance / exact, 128 / exact) * (count - exact)
            distance = min(exact + int(steps + 1e-9), count - 1)
        return distance + count * (bidirectional and relative > 0)

    score_mod = variants.t5_bias(bidirectional=bidirectional)
    table = {"relative_bias": np.arange(32.0)[:, None]}
    row = weights(1, 401, score_mod=score_mod, inputs=table)[0, 200]
    np.testing.assert_allclose(
        np.log(row / row[200]), [bucket(j - 200) for j in range(401)], 0, 1e-9
    )


def test_bad_parameters_are_named():
    with pytest.raises(ag.InputError, match="size must be at least 1"):
        variants.chunks(0)
    with pytest.raises(ag.InputError, match="Each mask must be a function"):
        variants.and_masks(variants.chunks(2), np.ones(3))


def test_a_keyword_that_partial_has_bound_is_no_table():
    def near(b, h, q_idx, kv_idx, *, n):
        return abs(q_idx - kv_idx) < n

    both = variants.or_masks(partial(near, n=2), near)
    np.testing.assert_array_equal(weights(mask_mod=both, inputs={"n": 1}), weights(window=(1, 1)))


def test_functions_read_from_json_combine():
    stored = ag.Spec(mask_mod=lambda b, h, q, kv: variants.erf((q - kv) / 2) > 0).to_json()
    both = variants.or_masks(ag.Spec.from_json(stored).mask_mod, variants.chunks(1))
    np.testing.assert_array_equal(weights(mask_mod=both), weights(causal=True))
