"""The checks that the JS and C++ hosts carry as formulas, beside Python's own."""

from itertools import product

import numpy as np
import pytest

import attngen as ag
from attngen.program import formula


def refusals(contract, q_offset=None, **sizes):
    values = {"batch": 1, "heads": 1, "offset_is_given": 1} | contract["scalars"] | sizes
    values |= {} if q_offset is None else dict(align_end=0, q_shift=q_offset)
    failed = [x for x in contract["checks"] if not formula.evaluate(x["holds"], values)]
    return " ".join(condition["message"] for condition in failed)


def contract(**fields):
    return ag.emit(ag.Spec(head_dim=4, **fields)).manifest


def square(b, h, q_idx, kv_idx):
    return (q_idx - kv_idx) ** 2 < 900


def by_head(b, h, q_idx, kv_idx):
    return h * kv_idx % 3 == 0


def power(b, h, q_idx, kv_idx):
    return kv_idx < 2**q_idx


@pytest.mark.parametrize(
    ("mask_mod", "safe", "change"),
    [
        (square, dict(q_len=46341, kv_len=46341), dict(kv_len=46342)),
        (square, dict(q_len=1, kv_len=20000, q_offset=-20000), dict(q_offset=-27000)),
        (square, dict(q_len=10, kv_len=10, q_offset=46331), dict(q_offset=46332)),
        (square, dict(q_len=20000, kv_len=1), dict(q_len=47000)),
        (by_head, dict(heads=32, q_len=1, kv_len=2**26), dict(heads=34)),
        (by_head, dict(heads=2**16, q_len=1, kv_len=2**15), dict(kv_len=2**15 + 2)),
        (power, dict(q_len=31, kv_len=31), dict(kv_len=32)),
        (power, dict(q_len=5, kv_len=5), dict(kv_len=4)),
    ],
)
def test_integers_that_could_overflow_are_refused(mask_mod, safe, change):
    checked = contract(mask_mod=mask_mod)
    assert refusals(checked, **safe) == ""
    assert "mask_mod could leave 32 bits" in refusals(checked, **safe | change)


@pytest.mark.parametrize("name", ["kv_lens", "q_offset"])
def test_arrays_that_move_the_queries_narrow_the_limit(name):
    checked = contract(mask_mod=square, takes=(name,))
    assert refusals(checked, q_len=10000, kv_len=10000) == ""
    assert "could leave 32 bits" in refusals(checked, q_len=30000, kv_len=30000)


def test_usual_functions_run_at_any_length():
    checked = contract(mask_mod=ag.variants.chunks(512), score_mod=ag.variants.alibi(32))
    assert refusals(checked, batch=4, heads=32, q_len=2**20, kv_len=2**27) == ""


@pytest.mark.parametrize("rotate", ["qk", "q"])
def test_short_rope_tables_are_refused_as_python_refuses_them(rotate):
    rope = ag.Rope(style="half", rotate=rotate)
    checked, outcomes = contract(rope=rope, takes=("rope_tables",)), set()
    for q_len, kv_len, rows, offset in product((1, 6), (5, 8), (5, 7, 8), (None, -1, 0, 2)):
        q, k = np.zeros((1, q_len, 4)), np.zeros((1, kv_len, 4))
        try:
            ag.reference(q, k, k, rope=rope, rope_tables=rope.tables(rows, 4), q_offset=offset)
            is_refused = False
        except ag.InputError:
            is_refused = True
        shapes = {f"rope_{x}_size{i}": n for x in ("cos", "sin") for i, n in enumerate((rows, 2))}
        assert bool(refusals(checked, offset, q_len=q_len, kv_len=kv_len, **shapes)) == is_refused
        outcomes.add(is_refused)
    assert outcomes == {True, False}
