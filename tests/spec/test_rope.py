"""Rope and its schedules, on the host. tests/integration compares them with transformers."""

import math
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import attngen as ag
from attngen.scaling import Frequencies, Linear, Llama3, LongRoPE, YaRN
from tests.support.backends import assert_close, qkv

PLAIN = np.array([1, 0.1, 0.01, 0.001])
# With this length, the pairs of PLAIN make about 100, 10, 1 and 0.1 turns.
LENGTH = 628
TURNS = LENGTH * PLAIN / math.tau
GROWTH = 1 + 0.1 * math.log(4)


def rope(scaling=None, **fields):
    return ag.Rope(**{"style": "half", "scaling": scaling} | fields)


@pytest.mark.parametrize(
    ("scaling", "shares_divided_by_4", "magnitude"),
    [
        (None, [0, 0, 0, 0], 1),
        (Linear(4), [1, 1, 1, 1], 1),
        (Llama3(4, LENGTH, 2, 20), [0, (20 - TURNS[1]) / 18, 1, 1], 1),
        (Llama3(4, LENGTH, 2, 2), [0, 0, 1, 1], 1),
        (YaRN(4, LENGTH), [0, 0.5, 1, 1], GROWTH),
        (YaRN(4, LENGTH, magnitude=3), [0, 0.5, 1, 1], 3),
        (YaRN(4, LENGTH, truncate=False), [0, math.log(32 / TURNS[1], 32), 1, 1], GROWTH),
        (YaRN(4, LENGTH, convention="baracuda"), [0, (32 - TURNS[1]) / 31, 1, 1], GROWTH**-0.5),
        (LongRoPE([1, 4, 1, 4], original_length=8, factor=64), [0, 1, 0, 1], 3**0.5),
        (LongRoPE([1, 0.25, 1, 0.25], convention="baracuda"), [0, 1, 0, 1], 1),
        (Frequencies(PLAIN / 4, magnitude=2), [1, 1, 1, 1], 2),
    ],
)
def test_schedules(scaling, shares_divided_by_4, magnitude):
    frequencies = PLAIN * (1 - 0.75 * np.array(shares_divided_by_4))
    np.testing.assert_allclose(rope(scaling).inv_freq(8), frequencies)
    cos, sin = rope(scaling).tables(3, 8)
    assert (cos.dtype, cos.shape) == (np.float32, (3, 4))
    np.testing.assert_allclose(cos[2] + 1j * sin[2], magnitude * np.exp(2j * frequencies), 1e-6)
    spec = ag.Spec(head_dim=8, rope=rope(scaling))
    assert ag.Spec.from_json(spec.to_json()) == spec


@pytest.mark.parametrize(("base", "dim"), [(10000, 96), (500000, 128), (1000000, 256)])
def test_frequencies_are_correctly_rounded_and_so_the_same_on_every_cpu(base, dim):
    for pair, value in enumerate(ag.Rope(style="half", base=base).inv_freq(dim)):
        low, high = ((Fraction(value) + Fraction(math.nextafter(value, to))) / 2 for to in (0, 2))
        assert low ** (dim // 2) <= Fraction(1, base**pair) <= high ** (dim // 2)


def test_tables_take_the_long_list_once_a_position_reaches_the_original_length():
    two = rope(LongRoPE([1], [2], original_length=5))
    assert [two.tables(n, 2)[1][1, 0] for n in (5, 6)] == pytest.approx(
        [math.sin(1), math.sin(0.5)]
    )


@pytest.mark.parametrize(
    ("style", "turned"), [("half", [-4, 3, 2, 5]), ("interleaved", [-3, 2, 4, 5])]
)
def test_pairing(style, turned):
    # The first pair makes a quarter turn. With one-hot keys, the scores spell out the rotated q.
    quarter = rope(Frequencies([math.pi / 2, 0]), style=style, dim=4, dim_offset=1, rotate="q")
    q, eye = np.arange(1.0, 7).reshape(1, 1, 6), np.eye(6)[None]
    scores = np.log(ag.reference(q, eye, eye, rope=quarter, q_positions=[1], scale=1)[0, 0])
    np.testing.assert_allclose(scores - scores[0] + 1, [1, *turned, 6])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rope(style="neox"), "style must be one of"),
        (lambda: rope(dim=7), "width must be even; found 7"),
        (lambda: ag.Spec(head_dim=7, rope=rope()), "width must be even; found 7"),
        (lambda: ag.Spec(head_dim=8, rope=rope(dim=8, dim_offset=2)), "do not fit"),
        (lambda: rope(base=0), "base must be above 0"),
        (lambda: rope(base=math.inf), "base must be finite"),
        (lambda: rope(base=1e-30).inv_freq(8), "Check its base and factors"),
        (lambda: rope("yarn"), "must come from attngen.scaling"),
        (lambda: rope().tables(0, 8), "length must be from 1"),
        (lambda: Linear(-1), "factor must be above 0"),
        (lambda: YaRN(2, 0), "original_length must be from 1"),
        (lambda: YaRN(2, 64, alpha=32, beta=1), "alpha must not exceed its beta"),
        (lambda: YaRN(2, 64, convention="hf"), "convention must be one of"),
        (lambda: Llama3(2, 64, low=4, high=1), "low must not exceed its high"),
        (lambda: LongRoPE([1, math.nan]), r"factors\[1\] must be finite"),
        (lambda: LongRoPE([1], [2]), "needs original_length"),
        (lambda: LongRoPE([1], [2], 8, convention="baracuda"), "has one list"),
        (lambda: rope(LongRoPE([1, 2]), dim=8), "each of the 4 pairs"),
        (lambda: rope(LongRoPE([1], [2], 8), rotate="q"), "Pin one"),
        (lambda: ag.Spec(rope=rope(Linear(2)), takes=["rope_tables"]), "leave the Rope's scaling"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ag.InputError, match=message):
        make()


def test_each_pair_turns_with_its_axis(target):
    made = ag.Rope(style="half", scaling=YaRN(4, 8), axes=[0, 2, 1, 2])
    positions = np.random.default_rng(0).integers(0, 30, (3, 2, 5))
    tables, plain = made.tables_at(positions, 8), replace(made, axes=None).tables(30, 8)
    for table, lines in zip(tables, plain, strict=True):
        np.testing.assert_array_equal(
            table, lines[positions.reshape(3, 10)[[0, 2, 1, 2]].T, range(4)]
        )
    # The tables hold the schedule, so the kernel must not apply it again.
    q, k, v = qkv(1, 10, 8)
    out = ag.attention(q, k, v, rope=made, rope_tables=tables, target=target)
    assert_close(out, q, k, v, rope=ag.Rope(style="half"), rope_tables=tables)
    stored = (Path(__file__).parents[1] / "promised" / "axes_spec_v1.json").read_text()
    assert ag.Spec.from_json(stored) == ag.Spec(head_dim=8, rope=made, takes=["rope_tables"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ag.Spec(head_dim=8, rope=ag.Rope(style="half", axes=[0])), "each of the 4 pairs"),
        (lambda: ag.Rope(style="half", axes=[-1]), "entry of Rope's axes"),
        (lambda: ag.Rope(style="half", axes=[0], scaling=ag.scaling.Dynamic(9)), "the length"),
        (lambda: ag.Rope(style="half", axes=[0, 2]).tables_at([[1], [2]], 4), "axes number 3"),
        (lambda: ag.Rope(style="half").tables_at([[1], [2]], 4), "axes number 1"),
        (lambda: ag.Rope(style="half").tables_at([[0.5]], 4), "must be integers"),
    ],
)
def test_wrong_axes(make, message):
    with pytest.raises(ag.Error, match=message):
        make()
