"""Bounds that see into tables never contradict the pairs, and settle the boxes that they should."""

import operator
import random

import numpy as np
import pytest

import attngen as ag
from attngen.compiler.lowering import lower
from attngen.expr.distances import key_distances
from attngen.expr.evaluate import evaluate
from attngen.expr.table_bounds import table_bounds

LENGTH, TILE = 512, 32
RNG = np.random.default_rng(0)
RUNS = np.sort(RNG.integers(0, 4, LENGTH))
# Each with the least share of tiles that bounds must settle.
MASKS = {
    "documents": (lambda b, h, q, kv, *, t: t[q] == t[kv], 0.6),
    "distances": (lambda b, h, q, kv, *, t: abs(t[q] - 2 * t[kv]) < 2, 0.6),
    "negation": (lambda b, h, q, kv, *, t: ~(t[q] > t[kv]) ^ (t[kv] % 2 == 0), 0.5),
    "blocks": (lambda b, h, q, kv, *, t: t[q // 64 * 50 + kv // 32] == 1, 1),
    "bits": (lambda b, h, q, kv, *, t: (t[q] >> t[kv]) & 1 == 1, 0.5),
}


@pytest.mark.parametrize("name", MASKS)
def test_verdicts_on_tiles(name):
    function, least = MASKS[name]
    mask = lower(ag.Spec(mask_mod=function, inputs={"t": ag.Input("int32", 1)})).mask
    bounds, index = table_bounds(mask, lambda term: True), np.arange(LENGTH)
    fixed = dict(b=0, h=0, valid_keys=LENGTH, in_t_size0=LENGTH, in_t_stride0=1)
    pairs, firsts = fixed | dict(q_idx=index[:, None], kv_idx=index), index[::TILE]
    box = fixed | dict(q_first=firsts[:, None], q_last=firsts[:, None] + TILE - 1)
    box |= dict(kv_first=firsts, kv_last=firsts + TILE - 1)

    def by_tile(node, arrays):
        values = np.broadcast_to(evaluate(node, pairs, arrays), (LENGTH, LENGTH))
        return values.reshape(-1, TILE, LENGTH // TILE, TILE)

    for table, share in ((RUNS, least), (RNG.integers(0, 4, LENGTH), 0)):
        arrays = {"in_t": table}
        for minimum, term in (bounds.row_minima | bounds.key_minima).items():
            box[minimum.value] = by_tile(term, arrays).min((1, 3))
        full, some = (evaluate(x, box, arrays) for x in (bounds.everywhere, bounds.somewhere))
        assert np.all(by_tile(mask, arrays).all((1, 3)) >= full)
        assert np.all(by_tile(mask, arrays).any((1, 3)) <= some)
        assert np.mean(full | ~some) >= share


def drawn_term(rng, q, kv, depth):
    if depth == 0:
        return rng.choice((q, kv, q // 8, kv // 8))
    left = drawn_term(rng, q, kv, depth - 1)
    if rng.random() < 0.5:
        return rng.choice((left ^ 1, left & 12, left | 7, left + 1, 3 * left, abs(left), -left))
    join = rng.choice((operator.xor, operator.and_, operator.add, operator.sub, operator.mul))
    return join(left, drawn_term(rng, q, kv, depth - 1))


@pytest.mark.parametrize("is_measurable", [True, False])
def test_arithmetic_on_what_is_unknown_does_not_wrap(is_measurable):
    """A small call leaves terms unmeasured, and a box of many cells leaves their value open."""
    index, firsts = np.arange(64, dtype=np.int32), np.arange(0, 64, 16, dtype=np.int32)
    fixed = dict(b=0, h=0, valid_keys=np.int32(64))
    box = fixed | dict(q_first=firsts[:, None], q_last=firsts[:, None] + 15)
    box |= dict(kv_first=firsts, kv_last=firsts + 15)
    for seed in range(150):
        spec = ag.Spec(
            mask_mod=lambda b, h, q, kv, seed=seed: drawn_term(random.Random(seed), q, kv, 3) > 2
        )
        mask = lower(spec).mask
        bounds = table_bounds(mask, lambda term: is_measurable)
        unknown = {x.value: np.int32(-(2**31)) for x in bounds.row_minima | bounds.key_minima}
        pairs = evaluate(mask, fixed | dict(q_idx=index[:, None], kv_idx=index), {})
        tiles = np.broadcast_to(pairs, (64, 64)).reshape(4, 16, 4, 16)
        full, some = (evaluate(x, box | unknown, {}) for x in (bounds.everywhere, bounds.somewhere))
        assert np.all(tiles.all((1, 3)) >= full), seed
        assert np.all(tiles.any((1, 3)) <= some), seed


@pytest.mark.parametrize(
    ("fields", "distances"),
    [
        (dict(window=(16, 3)), (-16, 3)),
        (dict(causal=True), None),
        (dict(mask_mod=lambda b, h, q, kv: q // 64 == kv // 64), (-63, 63)),
        (dict(mask_mod=lambda b, h, q, kv: (abs(q - kv) < 5) | (kv == q + 90)), (-4, 90)),
        (dict(mask_mod=lambda b, h, q, kv: (abs(q - kv) < 5) | (kv < 4)), None),
    ],
)
def test_how_far_a_mask_reaches(fields, distances):
    assert key_distances(lower(ag.Spec(**fields)).mask) == distances
