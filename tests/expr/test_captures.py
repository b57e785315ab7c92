"""The key under which a call with functions is replayed."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from attngen import variants
from attngen.expr.captures import MayChange, frozen


def near(reach, b, h, q_idx, kv_idx):
    return np.where(q_idx > kv_idx, np.float32(q_idx - kv_idx) < reach, False)


def through_an_attribute(reach):
    config = SimpleNamespace(reach=[reach])
    return lambda *indices: near(config.reach[0], *indices)


@pytest.mark.parametrize(
    "make",
    [
        through_an_attribute,
        lambda reach: partial(near, reach),
        lambda reach: lambda *indices, reach=reach: near(reach, *indices),
        lambda reach: variants.and_masks(variants.documents(), variants.chunks(reach)),
    ],
)
def test_the_key_follows_the_values_and_not_the_closure(make):
    assert frozen(make(3)) == frozen(make(3)) != frozen(make(4))


@pytest.mark.parametrize("value", [np.zeros(3), SimpleNamespace(), np.random.rand, [].pop, open])
def test_what_could_change_unseen_has_no_key(value):
    with pytest.raises(MayChange):
        frozen(lambda *indices: near(value, *indices))
