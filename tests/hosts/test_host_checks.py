"""A manifest's `checks`, beside Python's own."""

from itertools import product

import numpy as np
import pytest

import attngen as ag
from attngen import variants
from attngen.compiler.programs.backward import build_backward_program
from attngen.program import formula
from attngen.program.arch import PORTABLE


def refusals(manifest, q_offset=None, **sizes):
    values = {"batch": 1, "heads": 1, "offset_is_given": 1} | manifest["scalars"] | sizes
    values |= {} if q_offset is None else dict(align_end=0, q_shift=q_offset)
    failed = [x for x in manifest["checks"] if not formula.evaluate(x["holds"], values)]
    return " ".join(condition["message"] for condition in failed)


def contract(**fields):
    return ag.emit(ag.Spec(head_dim=4, **fields)).manifest


def python_refuses(q, k, cause="", **options):
    try:
        ag.reference(q, k, k, **options)
    except ag.InputError as error:
        return cause in str(error)
    return False


def square(b, h, q_idx, kv_idx):
    return (q_idx - kv_idx) ** 2 < 900


def by_head(b, h, q_idx, kv_idx):
    return h * kv_idx % 3 == 0


def cast(b, h, q_idx, kv_idx):
    return (kv_idx**5).astype(float) < 9.5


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
        (cast, dict(q_len=1, kv_len=74), dict(kv_len=75)),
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
        tables = rope.tables(rows, 4)
        is_refused = python_refuses(q, k, rope=rope, rope_tables=tables, q_offset=offset)
        shapes = {f"rope_{x}_size{i}": n for x in ("cos", "sin") for i, n in enumerate((rows, 2))}
        assert bool(refusals(checked, offset, q_len=q_len, kv_len=kv_len, **shapes)) == is_refused
        outcomes.add(is_refused)
    assert outcomes == {True, False}


def same_id(b, h, i, j, *, t):
    return t[i] == t[j]


def by_key(b, h, i, j, *, t):
    return t[j] == 0


def slope(s, b, h, i, j, *, t):
    return s + t[h]


# Each reads the table `t`. Formulas find every short one for the first kind, and some for the rest.
PLAIN_READERS = {
    "keys": dict(mask_mod=by_key),
    "causal keys": dict(mask_mod=by_key, causal=True),
    "causal ids": dict(mask_mod=same_id, causal=True),
    "heads": dict(score_mod=slope),
    "causal heads": dict(score_mod=slope, causal=True),
    "sequences": dict(mask_mod=lambda b, h, i, j, *, t: j >= t[b]),
    "guard": dict(mask_mod=lambda b, h, i, j, *, t: (j >= 5) | (t[j] == 0)),
    "guarded heads": dict(score_mod=lambda s, b, h, i, j, *, t: np.where(h < 4, s + t[h], s)),
}
SUBTLE_READERS = {
    "prefixes": dict(mask_mod=lambda b, h, i, j, *, t: (j <= i) | (j < t[b])),
    "strictly causal": dict(mask_mod=lambda b, h, i, j, *, t: (j < i) & (t[i] == t[j])),
    "ids": dict(mask_mod=same_id),
    "window": dict(mask_mod=same_id, window=(1, 2)),
    "causal guard": dict(mask_mod=lambda b, h, i, j, *, t: (j < 5) & (t[j] == 0), causal=True),
    "gap": dict(mask_mod=lambda b, h, i, j, *, t: ((j < 4) | (j > 6)) & (t[j] == 0)),
    "even keys": dict(mask_mod=lambda b, h, i, j, *, t: (j % 2 == 0) & (t[j] == 0)),
    "late heads": dict(mask_mod=lambda b, h, i, j, *, t: ((h < 3) | (j > 5)) & (t[h] == 0)),
}


@pytest.mark.parametrize("name", PLAIN_READERS | SUBTLE_READERS)
def test_short_tables_are_refused_only_where_python_refuses_them(name):
    fields, outcomes = (PLAIN_READERS | SUBTLE_READERS)[name], set()
    checked = contract(**fields, inputs={"t": ag.Input("int32", 1)})
    lengths = [(1, 6), (4, 4), (5, 5), (4, 8), (6, 4), (0, 6)]
    for (q_len, kv_len), size, offset in product(lengths, (3, 4, 5, 6), (None, -2, 0, 1)):
        q, k = (np.zeros((4, 5, length, 4)) for length in (q_len, kv_len))
        given = dict(
            inputs={"t": np.zeros(size, int)}, q_offset="end" if offset is None else offset
        )
        wanted = python_refuses(q, k, **fields, **given)
        sizes = dict(batch=4, heads=5, q_len=q_len, kv_len=kv_len, in_t_size0=size)
        found = bool(refusals(checked, offset, **sizes))
        assert found == wanted if name in PLAIN_READERS else found <= wanted, (sizes, offset)
        outcomes.add(found)
    assert outcomes == {True, False} or name in ("even keys", "late heads")


def test_a_guard_far_out_excuses_a_table_from_there_on():
    checked = contract(
        mask_mod=lambda b, h, i, j, *, t: (5000 <= j) & (j < 6000) | t[j],
        inputs={"t": ag.Input("bool", 1)},
    )
    assert refusals(checked, q_len=1, kv_len=5500, in_t_size0=5000) == ""
    assert "each of the keys" in refusals(checked, q_len=1, kv_len=5500, in_t_size0=4999)


@pytest.mark.parametrize(
    "fields",
    [
        dict(mask_mod=by_key, takes=("mask",)),
        dict(mask_mod=by_key, takes=("kv_lens",)),
        dict(mask_mod=lambda b, h, i, j, *, t, ends: (j < ends[b]) & (t[j] == 0)),
    ],
)
def test_values_on_the_device_may_excuse_a_short_table(fields):
    checked = contract(**fields, inputs=dict.fromkeys(("t", "ends"), ag.Input("int32", 1)))
    mask = {f"mask_size{axis}": size for axis, size in enumerate((1, 1, 1, 100))}
    assert refusals(checked, q_len=1, kv_len=100, in_t_size0=70, in_ends_size0=1, **mask) == ""


def test_what_a_variant_was_made_for_holds_whatever_else_the_call_takes():
    sizes = dict(q_len=9, kv_len=9, **{f"mask_size{axis}": 1 for axis in range(4)})
    takes = ("mask", "kv_lens")
    alibi = contract(score_mod=variants.alibi(4), takes=takes)
    assert refusals(alibi, heads=4, **sizes) == refusals(alibi, heads=5, batch=0, **sizes) == ""
    assert "at most the 4 query heads" in refusals(alibi, heads=5, **sizes)
    table = {"relative_bias": ag.Input("float32", 2)}
    t5 = contract(score_mod=variants.t5_bias(bidirectional=True), inputs=table, takes=takes)
    for shape, message in (((4, 32), "32 entries"), ((32, 3), "query heads"), ((32, 4), "")):
        named = {f"in_relative_bias_size{axis}": size for axis, size in enumerate(shape)}
        found = refusals(t5, heads=4, **sizes, **named)
        assert message in found if message else not found


def test_a_tables_gradient_must_have_its_shape():
    spec = ag.Spec(head_dim=4, takes=("bias",))
    checked = build_backward_program(spec, PORTABLE, ["bias"]).manifest
    bias = {f"bias_size{axis}": n for axis, n in enumerate((1, 2, 4, 4))}
    for shape in ((1, 2, 4, 4), (0, 0, 0, 0), (2, 4, 4, 1), (1, 1, 4, 4)):
        sizes = bias | {f"grad_bias_size{axis}": n for axis, n in enumerate(shape)}
        found = refusals(checked, heads=2, q_len=4, kv_len=4, **sizes)
        assert ("must be the size of axis" in found) == (shape != (1, 2, 4, 4))


def test_a_table_of_all_packed_tokens_is_refused_beside_pages_too():
    takes, inputs = ("cu_seqlens_q", "kv_lens", "page_table"), {"t": ag.Input("int32", 1)}
    checked = contract(mask_mod=same_id, layout="bshd", inputs=inputs, takes=takes)
    for size, capacity, is_refused in ((8, 6, True), (9, 6, False), (8, 8, False)):
        pages = dict(pages=4, page_size=2, max_pages=capacity // 2)
        found = refusals(checked, batch=2, q_len=8, kv_len=capacity, in_t_size0=size, **pages)
        assert ("each packed token" in found) == is_refused


@pytest.mark.parametrize("name", ["mask", "t"])
def test_arrays_of_all_packed_tokens_are_refused_as_python_refuses_them(name):
    reading = dict(mask_mod=same_id) if name == "t" else {}
    checked = contract(
        **reading,
        layout="bshd",
        inputs={"t": ag.Input("int32", 1)} if reading else None,
        takes=("cu_seqlens_q", "cu_seqlens_kv", *["mask"] * (not reading)),
    )
    q, k, outcomes = np.zeros((8, 1, 4)), np.zeros((10, 1, 4)), set()
    for size, lines, pairs in product((6, 8, 10, 11), (1, 2), ((1, 0), (0, 1))):
        shape = [size] if reading else [lines, 1, *(size**power for power in pairs)]
        given = (
            dict(inputs={"t": np.zeros(shape, int)}) if reading else dict(mask=np.ones(shape, bool))
        )
        packed = dict(
            layout="bshd", cu_seqlens_q=[0, 4, 8], cu_seqlens_kv=[0, 5, 10], q_offset="end"
        )
        wanted = python_refuses(q, k, "each packed token", **reading, **given, **packed)
        sizes = {f"{'in_t' if reading else name}_size{i}": n for i, n in enumerate(shape)}
        assert bool(refusals(checked, batch=2, q_len=8, kv_len=10, **sizes)) == wanted, shape
        outcomes.add(wanted)
    assert outcomes == {True, False}
