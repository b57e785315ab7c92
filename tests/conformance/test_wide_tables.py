"""64-bit CuPy tables, whose values the host has not seen."""

import numpy as np
import pytest

import attngen as ag
from tests.support.backends import assert_close, qkv, require

IDS, TIMES = np.arange(100) // 30, 10.0 * np.arange(100)


def near(b, h, i, j, *, t):
    return (t[j] <= t[i]) & (t[j] >= t[i] - 60)


@pytest.mark.parametrize(("right", "wrong"), [(IDS, IDS << 32), (TIMES, TIMES + 1.7e9)])
def test_a_table_that_32_bits_cannot_hold(right, wrong):
    require("cuda")
    cupy, rows = pytest.importorskip("cupy"), qkv(2, 100, 16)
    on_device = [cupy.asarray(x) for x in rows]

    def attend(table):
        return ag.attention(*on_device, mask_mod=near, inputs={"t": table})

    with pytest.raises(ag.InputError, match="32"):
        attend(cupy.asarray(wrong))
    want = near(0, 0, *np.ogrid[:100, :100], t=wrong)
    exact = ag.reference(*rows, mask_mod=near, inputs={"t": cupy.asarray(wrong)})
    np.testing.assert_allclose(exact, ag.reference(*rows, mask=want))

    table = cupy.asarray(right)
    for _ in range(2):
        assert_close(attend(table).get(), *rows, mask_mod=near, inputs={"t": right})
    table[...] = cupy.asarray(wrong)
    with pytest.raises(ag.InputError, match="64-bit table"):  # noqa: PT012
        attend(table).get()
        attend(table)
