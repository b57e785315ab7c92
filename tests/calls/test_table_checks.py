"""Tables that are too short for a call, laid out by token, or too precise for 32 bits."""

import numpy as np
import pytest

import attngen as ag
from attngen import variants
from tests.support.backends import assert_close, qkv

Q, K, V = qkv(2, 4, 100, 8)
TOKENS = [x[0].swapaxes(0, 1) for x in (Q, K, V)]
PACKED = dict(layout="bshd", cu_seqlens_q=[0, 40, 100], cu_seqlens_kv=[0, 40, 100])
T5 = variants.t5_bias(bidirectional=True)
TIMES = 1.7e9 + 10.0 * np.arange(100)


def documents(ids, **fields):
    mask = variants.documents(batched=np.ndim(ids) == 2)
    return dict(mask_mod=mask, inputs={"document_ids": ids}, **fields)


def reading(function, table, **fields):
    role = "score_mod" if function.__code__.co_argcount == 5 else "mask_mod"
    return {role: function, "inputs": {"t": table}, **fields}


def last_minute(b, h, i, j, *, t):
    return (t[j] <= t[i]) & (t[j] >= t[i] - 60.0)


TOO_SHORT = {
    "documents": (documents(np.arange(50) // 9), r"shape \(50,\), and its axis 0 is too short"),
    "one id": (documents(np.arange(99) // 9, causal=True), "too short"),
    "one sequence": (documents(np.zeros((1, 100), int)), "each of the sequences"),
    "lengths": (documents(np.arange(50), causal=True, kv_lens=[50, 51]), "too short"),
    "late queries": (documents(np.arange(100), causal=True, q_offset=1), "query positions"),
    "t5": (dict(score_mod=T5, inputs={"relative_bias": np.ones((4, 32))}), "needs 32 entries"),
    "t5 heads": (dict(score_mod=T5, inputs={"relative_bias": np.ones((32, 3))}), "query heads"),
    "alibi": (dict(score_mod=variants.alibi(2)), "made for 2 query heads, and the call has 4"),
    "slopes": (reading(lambda s, b, h, i, j, *, t: s * t[h], np.ones(2)), "query heads"),
    "loose guard": (reading(lambda b, h, i, j, *, t: (j <= 16) & t[j], np.ones(16, bool)), "keys"),
}
LONG_ENOUGH = {
    "broadcast": documents(np.broadcast_to(np.arange(100) // 9, (2, 100))),
    "longer": documents(np.arange(500) // 9),
    "lengths": documents(np.arange(50) // 9, causal=True, q_lens=[50, 7], kv_lens=[50, 20]),
    "guard": reading(lambda b, h, i, j, *, t: (j >= 16) | t[j], np.arange(16) % 3 == 0),
    "choice": reading(lambda s, b, h, i, j, *, t: np.where(j < 5, s + t[j], s), np.arange(5.0)),
    "mask": reading(lambda s, b, h, i, j, *, t: s + t[j], np.ones(70), mask=np.arange(100) < 70),
    "band": reading(lambda s, b, h, i, j, *, t: s + t[j], np.ones(70), causal=True, q_offset=-30),
    "computed": reading(lambda s, b, h, i, j, *, t: s + t[abs(i - j)], np.arange(5.0)),
}


@pytest.mark.parametrize(("options", "message"), TOO_SHORT.values(), ids=TOO_SHORT)
@pytest.mark.parametrize("function", [ag.attention, ag.reference])
def test_a_short_table_is_refused(function, options, message):
    with pytest.raises(ag.InputError, match=message):
        function(Q, K, V, **options)


@pytest.mark.parametrize("options", LONG_ENOUGH.values(), ids=LONG_ENOUGH)
def test_a_table_need_cover_only_the_pairs_that_read_it(options):
    assert ag.reference(Q, K, V, **options).any()


def test_a_stored_spec_knows_its_heads(target):
    spec = ag.Spec.from_json(ag.Spec(head_dim=8, score_mod=variants.alibi(1)).to_json())
    kernel = ag.compile(spec, target=target)
    with pytest.raises(ag.InputError, match="made for 1 query heads"):
        kernel(Q, K, V)
    assert ag.verify(kernel).ok


def test_a_repeated_call_sees_new_lengths(target):
    q, k, v, ids, lens = (
        ag.to_device(x, target=target) for x in (Q[:, :, :1], K, V, np.arange(50), [1, 1])
    )
    for length in (49, 50):
        lens.assign(length)
        ag.attention(q, k, v, **documents(ids, causal=True, kv_lens=lens))
    for length, message in ((51, "too short"), (101, "must be from 0 to 100")):
        lens.assign(length)
        with pytest.raises(ag.InputError, match=message):
            ag.attention(q, k, v, **documents(ids, causal=True, kv_lens=lens))


@pytest.mark.parametrize(
    "options",
    [
        dict(mask=np.ones((100, 100), bool)),
        dict(mask=np.ones(100, bool)),
        dict(bias=np.ones((1, 4, 100, 1))),
        documents(np.arange(100)),
    ],
)
def test_an_array_of_all_packed_tokens_is_refused(options):
    with pytest.raises(ag.InputError, match="an entry for each packed token"):
        ag.attention(*TOKENS, **PACKED, **options)


def test_a_table_of_all_packed_tokens_is_refused_beside_pages_too():
    pools, ids = [x.reshape(5, 20, 4, 8) for x in TOKENS[1:]], np.arange(100) // 20
    paged = dict(layout="bshd", cu_seqlens_q=[0, 40, 100], kv_lens=[40, 60], q_offset="end")
    table = np.array([[0, 1, 0, 0, 0], [2, 3, 4, 0, 0]])
    with pytest.raises(ag.InputError, match="an entry for each packed token"):
        ag.attention(TOKENS[0], *pools, page_table=table[:, :3], **paged, **documents(ids))
    # One that is as long as a sequence can be is meant for each.
    np.testing.assert_allclose(
        ag.reference(TOKENS[0], *pools, page_table=table, **paged, **documents(ids)),
        ag.reference(*TOKENS, **PACKED, **documents(ids[:60])),
    )


def test_a_table_that_has_served_other_steps_may_be_as_long_as_this_one():
    pools = [x.reshape(5, 20, 4, 8) for x in TOKENS[1:]]

    def step(ids, *starts):
        lens, pages = np.diff(starts), np.array([[0, 1, 0], [2, 3, 4]])[-len(starts) + 1 :]
        paged = dict(cu_seqlens_q=starts, kv_lens=lens, page_table=pages, q_offset="end")
        return ag.reference(
            TOKENS[0][: starts[-1]], *pools, layout="bshd", **paged, **documents(ids)
        )

    shared, by_token = np.arange(100) // 20, np.arange(100) // 20
    step(shared, 0, 30, 50)
    np.testing.assert_array_equal(step(shared, 0, 40, 100), step(shared[:60], 0, 40, 100))
    # One sequence shows nothing, since its tokens are the packed ones.
    step(by_token, 0, 40)
    for _ in range(2):
        with pytest.raises(ag.InputError, match="an entry for each packed token"):
            step(by_token, 0, 40, 100)


def test_the_ways_out_for_packed_tokens(target):
    def by_token(b, h, i, j, *, ids, starts):
        return ids[starts[b] + i] == ids[starts[b] + j]

    ids = np.arange(100) // 20
    want = ag.reference(*TOKENS, layout="bshd", **documents(ids))
    tables = dict(ids=ids, starts=PACKED["cu_seqlens_q"])
    out = ag.attention(*TOKENS, **PACKED, mask_mod=by_token, inputs=tables, target=target)
    np.testing.assert_allclose(out, want, atol=1e-5)
    for options in (documents(ids[:60]), documents(np.stack([ids, ids]))):
        np.testing.assert_allclose(ag.reference(*TOKENS, **PACKED, **options), want)


@pytest.mark.parametrize(
    "options",
    [
        reading(last_minute, TIMES),
        reading(last_minute, TIMES.astype(int)),
        reading(last_minute, np.where(np.arange(100) < 90, TIMES, 0)),
        reading(lambda s, b, h, i, j, *, t: s - abs(t[i] - t[j]) / 60, TIMES),
        reading(lambda s, b, h, i, j, *, t: s + t[j] / 60 - t[i] / 60, TIMES),
        reading(lambda b, h, i, j, *, t: t[i] == t[j], np.arange(100) // 2 + 1e-9 * np.arange(100)),
        reading(lambda s, b, h, i, j, *, t: s + t[j] / 60, TIMES),
        reading(lambda s, b, h, i, j, *, t: s + (t[j] + 1) * 0.1, TIMES.astype(int)),
        reading(lambda b, h, i, j, *, t: abs(t[i] - t[j]) <= 0.3, 0.1 * np.arange(100)),
    ],
)
def test_a_table_that_float32_would_spoil_is_refused(options, target):
    for table in (options["inputs"]["t"], ag.to_device(options["inputs"]["t"], target=target)):
        with pytest.raises(ag.InputError, match="Subtract a common origin"):
            ag.attention(Q, K, V, **options | {"inputs": {"t": table}})


def test_the_reference_reads_a_table_as_it_was_given(target):
    want = ag.reference(Q, K, V, window=(6, 0))
    for table in (TIMES, ag.to_device(TIMES, target=target)):
        np.testing.assert_allclose(ag.reference(Q, K, V, **reading(last_minute, table)), want)
    out = ag.attention(Q, K, V, **reading(last_minute, TIMES - TIMES[0]), target=target)
    assert_close(out, Q, K, V, window=(6, 0))


def test_ordinary_float64_tables_are_taken(target):
    def score_mod(s, b, h, i, j, *, slopes, place, extra):
        return s - slopes[h] * abs(place[i] - place[j]) + extra[j]

    random = np.random.default_rng(0).random
    tables = dict(slopes=random(4), place=9 * random(100), extra=-1e9 / 3 * (random(100) < 0.2))
    options = dict(score_mod=score_mod, inputs=tables)
    assert_close(ag.attention(Q, K, V, target=target, **options), Q, K, V, **options)


def test_a_bias_that_float32_would_spoil_is_refused(target):
    with pytest.raises(ag.InputError, match="bias holds float64"):
        ag.attention(Q, K, V, bias=TIMES / 60, target=target)


RANDOM, IS_PADDING = np.random.default_rng(1).random(100), np.arange(100) >= 90
HARMLESS = {
    "coordinates": reading(lambda b, h, i, j, *, t: abs(t[i] - t[j]) < 900, 4000 * RANDOM),
    "order": reading(lambda b, h, i, j, *, t: t[j] <= t[i], RANDOM),
    "padded times": reading(last_minute, np.where(IS_PADDING, -1e12, TIMES - TIMES[0])),
    "padded integers": reading(last_minute, np.where(IS_PADDING, 2**31 - 1, 7 * np.arange(100))),
    "integer times": reading(
        lambda s, b, h, i, j, *, t: s + (t[j] - t[i]) / 600, TIMES.astype(int)
    ),
    "padded bias": dict(bias=RANDOM - 1e9 * IS_PADDING),
}


@pytest.mark.parametrize("options", HARMLESS.values(), ids=HARMLESS)
def test_rounding_that_does_no_harm_is_taken(options):
    out = ag.attention(Q, K, V, target="wgsl", **options)[:, :, :90]
    np.testing.assert_allclose(out, ag.reference(Q, K, V, **options)[:, :, :90], atol=1e-4)


def test_an_integer_far_past_64_bits_is_refused():
    with pytest.raises(ag.UnsupportedError, match="overflows 32 bits"):
        ag.reference(Q, K, V, score_mod=lambda s, b, h, i, j: s + (j**60).astype(float))


def test_a_page_is_checked_again_when_the_bias_that_hid_it_changes():
    hiding = np.where(np.arange(200) < 100, 0, -np.inf).astype(np.float32)
    q, k, v, bias, table = (
        ag.to_device(x, target="wgsl") for x in (Q[:1, :, :1], K, V, hiding, [[0, 9]])
    )
    for _ in range(2):
        ag.attention(q, k, v, bias=bias, page_table=table)
    bias.assign(0.0)
    with pytest.raises(ag.InputError, match=r"page_table\[0, 1\]"):
        ag.attention(q, k, v, bias=bias, page_table=table)
