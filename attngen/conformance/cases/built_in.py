"""Every family against the oracle, over the variants that need no custom function."""

from typing import Any

import numpy as np

from attngen.api.verify import check_sample
from attngen.conformance.asserts import (
    assert_close,
    assert_sample,
    assert_that,
    assert_verified,
    normal,
    qkv,
)
from attngen.conformance.case import case
from attngen.conformance.specs import BUILT_IN, LENGTHS
from attngen.conformance.subject import Subject
from attngen.oracle.samples import make_sample

MODEL_SIZES = [(72, 72), (80, 80), (96, 96), (192, 128), (256, 256)]
ODD_SIZES = [(1, 1), (3, 5), (8, 24), (33, 2), (130, 67), (512, 512)]


@case(fields=BUILT_IN)
def variant(subject: Subject, fields: dict[str, Any]) -> None:
    assert_verified(subject.compile(**fields))


@case(dims=MODEL_SIZES + ODD_SIZES)
def head_size(subject: Subject, dims: tuple[int, int]) -> None:
    head_dim, v_head_dim = dims
    dtype = "bfloat16" if head_dim % 3 else "float16"
    sizes = dict(head_dim=head_dim, v_head_dim=v_head_dim)
    assert_verified(subject.compile(**sizes, dtype=dtype, causal=True, takes=("kv_lens",)))


@case(
    dtype=["float32", "float16", "bfloat16"],
    head_dim=[2, 7, 12, 24, 40, 63, 65, 104, 136, 160, 200, 248, 257, 511],
)
def more_head_sizes(subject: Subject, head_dim: int, dtype: str) -> None:
    v_head_dim = 264 - head_dim if head_dim < 256 else head_dim
    kernel = subject.compile(head_dim=head_dim, v_head_dim=v_head_dim, dtype=dtype, causal=True)
    assert_sample(kernel, q_len=150, kv_len=290)


@case(scale=[1.0, 1e-3, 0.0, -0.4])
def scale_per_call(subject: Subject, scale: float) -> None:
    kernel = subject.compile(causal=True, takes=("lse",))
    assert_sample(kernel, dict(scale=scale), q_len=140, kv_len=400)


@case(q_offset=[0, -70, 33, 10_000, -10_000])
def offset_per_call(subject: Subject, q_offset: int) -> None:
    for fields in (dict(causal=True), dict(window=(37, 0))):
        kernel = subject.compile(**fields, takes=("lse",))
        assert_sample(kernel, dict(q_offset=q_offset), q_len=140, kv_len=270, fill="probe")


@case()
def dropout(subject: Subject) -> None:
    kernel = subject.compile(dropout=0.3, causal=True, sinks=True, q_heads_per_kv=3, takes=LENGTHS)
    assert_sample(kernel, q_len=70, kv_len=100)
    assert_sample(kernel, dict(seed=-7), q_len=3, kv_len=1500, fill="probe")


@case()
def dropout_beside_a_hidden_nan(subject: Subject) -> None:
    kernel = subject.compile(dropout=0.3, takes=("mask",))
    sample = make_sample(kernel.spec, q_len=150, kv_len=300)
    sample.options["mask"] = np.arange(300) != 7
    sample.v[:, :, 7] = np.nan
    check = check_sample(kernel, sample, "a hidden value of NaN")
    assert_that(check.ok, str(check))


@case()
def more_tiles_than_the_device_runs_at_once(subject: Subject) -> None:
    kernel = subject.compile(causal=True, takes=LENGTHS)
    batch = 70 if subject.target == "cuda" else 5
    assert_sample(kernel, q_len=450, kv_len=520, batch=batch, kv_heads=3)


@case(keys=[6500, 17000])
def splits_are_joined_in_groups(subject: Subject, keys: int) -> None:
    """13 splits leave a group of one, and 32 are the most that a schedule makes."""
    kernel = subject.compile(q_heads_per_kv=2, takes=("lse",))
    assert_sample(kernel, q_len=3 if subject.is_software else 21, kv_len=keys, batch=1, kv_heads=1)


@case(dtype=["float32", "bfloat16"], dims=[(128, 128), (320, 256), (264, 384), (512, 512)])
def few_rows_on_many_keys(subject: Subject, dtype: str, dims: tuple[int, int]) -> None:
    """Keys are split, and heads share tiles. The gaps hide NaN."""
    sizes = dict(head_dim=dims[0], v_head_dim=dims[1], q_heads_per_kv=2)
    kernel = subject.compile(**sizes, dtype=dtype, takes=("mask", "lse"))
    q, k, _ = qkv(1, 2, 9, dims[0], dtype=kernel.spec.dtype, keys=(1, 1, 1100))
    v, shown = normal(1, 1, 1100, dims[1], dtype=kernel.spec.dtype), np.arange(1100) % 50 != 7
    for hidden in (1.0, np.nan):
        v[..., ~shown, -1] = hidden
        out, lse = kernel.state(q, k, v, mask=shown)
        assert_close(out, q, k, v, lse=lse, mask=shown)
