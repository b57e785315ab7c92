"""Masks that follow counted lists of blocks, as that of a BlockMask does."""

from typing import Any

import numpy as np

from attngen.api import attention as api
from attngen.conformance import specs
from attngen.conformance.asserts import assert_close, assert_sample, qkv
from attngen.conformance.case import case
from attngen.conformance.gradient_checks import assert_gradients
from attngen.conformance.subject import Subject
from attngen.expr.lists import listed
from attngen.oracle.samples import make_sample
from attngen.spec import Input


def _one_list(b: Any, h: Any, q: Any, kv: Any, *, entries: Any, counts: Any, ids: Any) -> Any:
    """All rows share it, and the mask reads a count for itself too."""
    is_listed = listed(entries, counts, (0, h, 0), kv, 8)
    return (is_listed | (kv < counts[0, h, 0])) & (ids[q] >= ids[kv])


VARIANTS: specs.Specs = {
    "tiles": specs.LISTED["counted lists"],
    "odd blocks": dict(
        specs.following(48, 37), causal=True, q_heads_per_kv=2, takes=("q_lens", "kv_lens", "lse")
    ),
    "one list and a table": dict(
        mask_mod=_one_list,
        inputs=dict(entries=Input("int32", 4), counts=Input("int32", 3), ids=Input("int32", 1)),
    ),
    "short lists": specs.following(32, 2, are_short=True),
    "packed": dict(specs.following(16, 64), layout="bshd", takes=("cu_seqlens_q", "cu_seqlens_kv")),
    "with key_blocks": dict(specs.following(64, 32), block_size=(64, 64)),
}
_SHAPES = [("normal", 140, 300), ("probe", 270, 1130), ("sharp", 1, 700), ("normal", 20, 1)]


@case(fields=VARIANTS)
def variant(subject: Subject, fields: dict[str, Any]) -> None:
    kernel = subject.compile(**fields)
    for seed, (fill, q_len, kv_len) in enumerate(_SHAPES):
        assert_sample(kernel, q_len=q_len, kv_len=kv_len, fill=fill, seed=seed)


@case(per_family=False, name=["tiles", "odd blocks", "short lists"], dtype=["float32", "bfloat16"])
def gradients(subject: Subject, name: str, dtype: str) -> None:
    # On WebGPU's default limits, keys and values get a pass each if there are other tables.
    arch = "portable" if subject.target == "wgsl" and dtype == "float32" else None
    spec = subject.spec(**VARIANTS[name], dtype=dtype)
    kernel = api.compile(spec, target=subject.target, arch=arch)
    for seed, (fill, q_len, kv_len) in enumerate(_SHAPES[:2]):
        sample = make_sample(spec, q_len=q_len, kv_len=kv_len, fill=fill, seed=seed)
        assert_gradients(subject, kernel, sample)


@case(are_short={"long": False, "short": True})
def lists_of_any_shape_and_content(subject: Subject, are_short: bool) -> None:
    """Against a mask array made here. What lies in a block that no list has changes nothing."""
    q, k, v = qkv(2, 2, 70, subject.head_dim, dtype=subject.dtype, keys=(2, 2, 2200))
    k[:, :, 128:256] = v[:, :, 128:256] = np.nan
    rng, numbers = np.random.default_rng(0), np.arange(35)
    entries = [*numbers[numbers // 2 != 1], -1, 35, 48, 2**31 - 1, -(2**31)]
    full = rng.choice(entries, (2, 2, 3, 280)).astype(np.int32)
    fulls = rng.integers(-1, 9, (2, 2, 2), np.int32)
    # Only the last entries of one long list name a block, and its count is past them.
    full[1, 1, 1, :260], fulls[1, 1, 1] = -1, 2**31 - 1
    inputs = dict(
        full=full[:, :, :2, ::2],
        fulls=fulls,
        partial=np.broadcast_to(rng.choice(entries, (2, 1, 2, 5)).astype(np.int32), (2, 2, 2, 5)),
        partials=np.broadcast_to(np.array([[4, 9], [0, 2]]), (2, 2, 2)),
    )

    def pairs(name: str) -> Any:
        lists = inputs[name]
        is_used = np.arange(lists.shape[-1]) < inputs[f"{name}s"][..., None]
        blocks = (np.where(is_used, lists, -1)[..., None] == numbers).any(-2)
        return blocks.repeat(64, -2).repeat(64, -1)[..., :70, :2200]

    mask = pairs("full") | (pairs("partial") & (np.add.outer(range(70), range(2200)) % 3 > 0))
    mask_mod = specs.following(64, 64, are_short=are_short)["mask_mod"]
    out = subject.attention(q, k, v, mask_mod=mask_mod, inputs=inputs, q_offset=0)
    assert_close(out, q, k, v, mask=mask)
