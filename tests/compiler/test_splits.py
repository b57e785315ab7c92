"""How often a CUDA decode kernel splits its keys."""

from functools import cache

import pytest

import attngen as ag
from attngen.program import formula

CHIPS = [("sm_90", 132), ("sm_90", 114), ("sm_80", 108)]
ROPE = ag.Rope(style="half")


@cache
def derived(arch, family="decode_mma", **fields):
    spec = ag.Spec(**dict(head_dim=128, dtype="float16", q_heads_per_kv=4) | fields)
    return ag.emit(spec, arch=arch, schedule=ag.Schedule(family=family)).manifest["derived"]


def sizes(formulas, streams, keys, multiprocessors=132, q_len=1):
    values = dict(batch=streams, heads=4, q_len=q_len, kv_len=keys, align_end=1, q_shift=0)
    values["multiprocessors"] = multiprocessors
    for name, size in formulas.items():
        values[name] = formula.evaluate(size, values)
    return values


@pytest.mark.parametrize(
    "fields",
    [{}, dict(kv_dtype="float8_e4m3fn"), dict(head_dim=192), dict(head_dim=64, rope=ROPE)],
)
@pytest.mark.parametrize(("arch", "multiprocessors"), CHIPS)
def test_long_streams_fill_two_thirds_of_their_rounds(arch, multiprocessors, fields):
    for streams in range(1, 4 * multiprocessors):
        blocks = sizes(derived(arch, **fields), streams, 50_000, multiprocessors)["work_count"]
        assert 3 * blocks >= 2 * (blocks + -blocks % multiprocessors), streams


def test_short_streams_are_split_only_within_one_round():
    for streams in range(1, 400):
        assert sizes(derived("sm_90"), streams, 2000)["work_count"] <= max(streams, 132)


def test_blocks_that_share_a_multiprocessor_may_outnumber_them():
    small = derived("sm_90", head_dim=64)
    assert [sizes(small, 50, keys)["work_count"] for keys in (2000, 9000)] == [150, 250]


def test_many_rows_take_a_second_level_of_joins_only_for_many_keys():
    wide = derived("sm_90", "wide_wgmma")
    assert [sizes(wide, 4, keys, q_len=16)["splits"] for keys in (4000, 40_000)] == [16, 32]
