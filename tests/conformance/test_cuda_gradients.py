"""More of the CUDA backward family than a CPU driver has time for with the WGSL one."""

import pytest

from attngen.conformance import specs
from attngen.conformance.cases import gradients
from tests.support.backends import require_subject

SIZES = [(512, 512, "bfloat16"), (256, 256, "float16"), (1, 1, "float16"), (3, 300, "float32")]
VARIANTS = {name: fields for name, fields in specs.ALL.items() if name not in specs.PAGED}
VARIANTS |= {
    f"{a} by {b}": dict(head_dim=a, v_head_dim=b, dtype=x, causal=True) for a, b, x in SIZES
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant(name):
    gradients.variant(require_subject("cuda"), VARIANTS[name])


@pytest.mark.parametrize("seed", range(2, 14))
def test_drawn(seed):
    gradients.drawn(require_subject("cuda"), seed)
