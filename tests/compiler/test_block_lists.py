"""What a mask that follows lists of blocks costs, and which such masks a spec takes."""

import json

import numpy as np
import pytest

import attngen as ag
from attngen.compiler.passes.minima import measured_bounds
from attngen.compiler.programs.backward import build_backward_program
from attngen.conformance.specs import following
from attngen.expr.evaluate import evaluate
from attngen.expr.lists import listed
from attngen.program.arch import PRESETS

FIELDS = following(128, 128)
SPEC = ag.Spec(**FIELDS, head_dim=128, dtype="float16", takes=("lse",))


def test_bounds_leave_only_the_partial_blocks_open():
    """Hidden (0), partial (1), full (2), and in both lists (3)."""
    kinds = np.random.default_rng(0).integers(0, 4, (5, 48))
    kinds[:, 16:32] = 0
    bits = (kinds // 2 + (kinds % 2 << 16)).reshape(5, 3, 16) << np.arange(16)
    marks = {"list_marks": bits.sum(-1).astype(np.uint32).view(np.int32).ravel()}
    sizes = dict(list_batch=1, list_heads=1, list_rows=5, list_mark_words=3, valid_keys=48 * 128)

    def judged(width):
        rows, keys = np.arange(5)[:, None] * 128, np.arange(0, 48 * 128, width)
        box = dict(q_first=rows, q_last=rows + 127, kv_first=keys, kv_last=keys + width - 1)
        bounds, values = measured_bounds(SPEC), sizes | box | dict(b=0, h=0)
        return [evaluate(x, values, marks) for x in (bounds.everywhere, bounds.somewhere)]

    np.testing.assert_array_equal(judged(128), [kinds >= 2, kinds > 0])
    assert judged(16 * 128)[1].tolist() == [[True, False, True]] * 5


def test_on_eight_buffers_each_list_is_bound_where_it_lies_and_to_one_pass():
    backward = build_backward_program(SPEC, PRESETS["portable"])
    for program in (ag.emit(SPEC, arch="portable"), backward):
        bound = [
            (launch["entry"], *binding["arrays"])
            for launch in program.manifest["passes"]
            for binding in launch["bindings"][1:]
            if any(name.startswith("in_") for name in binding["arrays"])
        ]
        assert sorted(bound) == [("mark_lists", f"in_{name}") for name in SPEC.inputs]
    assert "value_gradients" not in backward.source


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (lambda t, kv: listed(t[0], t[1], (0, 0, 0), kv + 1, 8), "kv_idx unchanged"),
        (
            lambda t, kv: listed(*t[:2], (0, 0, 0), kv, 8) | listed(*t[2:], (0, 0, 0), kv, 16),
            "one block size",
        ),
    ],
)
def test_lists_that_marks_cannot_hold_are_refused(mask, message):
    def mask_mod(b, h, q_idx, kv_idx, *, full, fulls, partial, partials):
        return mask((full, fulls, partial, partials), kv_idx)

    with pytest.raises(ag.InputError, match=message):
        ag.Spec(mask_mod=mask_mod, inputs=FIELDS["inputs"])


def test_a_damaged_step_is_refused():
    record = json.loads(SPEC.to_json())
    step = next(step for step in record["mask_mod"] if step[0] == "listed")
    _, keys, first, count, key = step
    damaged = [0, first, count, key], [keys, count, first, key], [keys, first, count]
    for operands in (*damaged, [keys, first, count, key, key]):
        step[1:] = operands
        with pytest.raises(ag.InputError, match="mask_mod"):
            ag.Spec.from_json(json.dumps(record))
