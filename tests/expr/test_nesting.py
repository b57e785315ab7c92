"""However a mask nests its operations, its kernel grows in proportion to it."""

import numpy as np
import pytest

import attngen as ag
from attngen.compiler.lowering import lower
from attngen.expr.evaluate import evaluate

# Each is one more level around `x`.
NUMBERS = {
    "abs": lambda x, i, q, kv: abs(x) - i - 1,
    "abs of a quotient": lambda x, i, q, kv: abs(x // 2 - i) + q % 3,
    "min and max": lambda x, i, q, kv: np.minimum(np.maximum(x, i - x), x + 7),
    "where": lambda x, i, q, kv: np.where(x > i, x - 1, -x),
}
CONDITIONS = {
    "where": lambda x, i, q, kv: np.where(x, kv > q - i, ~x | (kv < i)),
    "not": lambda x, i, q, kv: ~(x & (kv > q - i)),
    "or of ands": lambda x, i, q, kv: (x & (kv > q - i)) | (~x & (kv < i)),
    "and of ors": lambda x, i, q, kv: (x | (kv > q + i)) & (x | (kv < i)),
}


def nest(step, x, depth, q, kv):
    for level in range(depth):
        x = step(x, level, q, kv)
    return x


def shared_chain(depth, q, kv, start):
    """Each stage of one long chain is also the start of another."""
    shown = kv == 0
    for level in range(2, depth + 2):
        start = start & (kv <= q + 99 - level) & ((kv > level) | (kv % level != 0))
        shown = shown | (start & (q % level == 0))
    return shown


def masks(name, depth):
    kind, _, step = name.partition(": ")
    if kind == "number":
        return lambda q, kv, x: nest(NUMBERS[step], x, depth, q, kv) == 3
    if kind == "condition":
        return lambda q, kv, x: nest(CONDITIONS[step], x >= 0, depth, q, kv)
    return lambda q, kv, x: shared_chain(depth, q, kv, x >= 0)


NAMES = [*(f"number: {x}" for x in NUMBERS), *(f"condition: {x}" for x in CONDITIONS), "chain"]


@pytest.mark.parametrize("from_table", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_twice_the_depth_adds_twice_the_source(name, from_table):
    def size(depth):
        mask = masks(name, depth)
        spec = ag.Spec(mask_mod=lambda b, h, q, kv: mask(q, kv, q - kv))
        if from_table:
            spec = ag.Spec(
                mask_mod=lambda b, h, q, kv, *, ids: mask(q, kv, ids[q] - ids[kv]),
                inputs={"ids": ag.Input("int32", 1)},
            )
        return len(ag.emit(spec).source.split())

    shallow, middle, deep = map(size, (10, 20, 40))
    assert 0 < deep - middle <= 2.2 * (middle - shallow)


@pytest.mark.parametrize("depth", [2, 3, 4, 20])
@pytest.mark.parametrize("name", NAMES)
def test_a_nest_keeps_its_meaning(name, depth):
    mask, q, kv = masks(name, depth), np.arange(250)[:, None], np.arange(250)
    lowered = lower(ag.Spec(mask_mod=lambda b, h, q, kv: mask(q, kv, q - kv)))
    wanted = mask(q, kv, q - kv)
    values = dict(q_idx=q, q_first=q, q_last=q, kv_idx=kv, kv_first=kv, valid_keys=250)
    np.testing.assert_array_equal(evaluate(lowered.mask, values, {}), wanted)
    assert not (wanted & (evaluate(lowered.bounds.earliest_key, values, {}) > kv)).any()
