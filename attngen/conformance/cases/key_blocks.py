"""Keys chosen by index."""

from typing import Any

import numpy as np

from attngen.api import attention as api
from attngen.conformance import specs
from attngen.conformance.asserts import (
    assert_close,
    assert_refused,
    assert_sample,
    assert_that,
    qkv,
)
from attngen.conformance.case import case
from attngen.conformance.gradient_checks import assert_gradients
from attngen.conformance.subject import Subject
from attngen.oracle.samples import make_sample
from attngen.spec import Input
from attngen.spec.rope import Rope

_PACKED = dict(layout="bshd", causal=True, q_heads_per_kv=2)
VARIANTS: specs.Specs = {
    "tokens": specs.LISTED["listed tokens"],
    "tiles": specs.LISTED["listed tiles"],
    "odd blocks with everything": dict(
        block_size=(48, 37),
        window=(150, 40),
        score_mod=specs.table_alibi,
        mask_mod=lambda b, h, q_idx, kv_idx, *, on: on[kv_idx] | (h == 1),
        inputs={"slopes": Input("float32", 1), "on": Input("bool", 1)},
        takes=("q_lens", "kv_lens", "q_offset", "bias"),
    ),
    "pages with rope": dict(
        block_size=(64, 64), causal=True, rope=Rope(style="half"), takes=("kv_lens", "page_table")
    ),
    "packed": dict(_PACKED, block_size=(1, 16), takes=("cu_seqlens_q", "cu_seqlens_kv")),
    "packed queries on pages": dict(
        _PACKED, block_size=(1, 1), takes=("cu_seqlens_q", "kv_lens", "page_table")
    ),
    "of a latent in e4m3": dict(specs.CACHES["latent e4m3"], block_size=(1, 1), q_heads_per_kv=4),
    "of int8 with gaps": dict(specs.CACHES["int8 with gaps"], block_size=(64, 32)),
    "of a small latent": dict(specs.CACHES["small latent"], block_size=(2, 8)),
    "of q4_0": dict(specs.CACHES["paged q4_0"], block_size=(1, 16)),
    "dropout and rope": dict(block_size=(4, 8), dropout=0.3, rope=Rope(style="interleaved")),
}
_SHAPES = [("normal", 140, 300), ("probe", 37, 530), ("sharp", 1, 1100), ("normal", 20, 1)]


@case(fields=VARIANTS)
def variant(subject: Subject, fields: dict[str, Any]) -> None:
    kernel = subject.compile(**fields)
    for seed, (fill, q_len, kv_len) in enumerate(_SHAPES):
        assert_sample(kernel, q_len=q_len, kv_len=kv_len, fill=fill, seed=seed)


@case(per_family=False, name=["tokens", "tiles", "packed"])
def gradients(subject: Subject, name: str) -> None:
    # On WebGPU's default limits, keys and values get a pass each.
    arch = "portable" if subject.target == "wgsl" and name == "tokens" else None
    kernel = api.compile(subject.spec(**VARIANTS[name]), target=subject.target, arch=arch)
    for seed, (fill, q_len, kv_len) in enumerate(_SHAPES[:2]):
        sample = make_sample(kernel.spec, q_len=q_len, kv_len=kv_len, fill=fill, seed=seed)
        assert_gradients(subject, kernel, sample)


@case(size=[(1, 1), (128, 128)])
def each_way_to_share_lists(subject: Subject, size: tuple[int, int]) -> None:
    """And whatever lies in a block that no list has changes nothing."""
    q, k, v = qkv(2, 4, 130, subject.head_dim, dtype=subject.dtype, keys=(2, 2, 640))
    k[:, :, 128:256] = v[:, :, 128:256] = np.nan
    blocks = np.flatnonzero(np.arange(0, 640, size[1]) // 128 != 1)
    rng = np.random.default_rng(0)
    for shape in ((1, 1), (2, 2), (1, 4)):
        lists = np.tile(blocks, (*shape, -(-130 // size[0]), 1))
        lists = rng.permuted(lists, axis=-1)[..., : 2 if size[1] > 1 else 70]
        options = dict(key_blocks=lists, block_size=size)
        assert_close(subject.attention(q, k, v, **options), q, k, v, **options)
    for empty in (lists[..., :0], np.full_like(lists, -1)):
        out = subject.attention(q, k, v, key_blocks=empty, block_size=size)
        assert_that(not np.any(out), "rows with empty lists are not zero")


@case()
def entries_that_only_the_device_has(subject: Subject) -> None:
    q, k, v = qkv(1, 1, 3, subject.head_dim, dtype=subject.dtype, keys=(1, 1, 100))
    right = np.tile(np.array([7, -1, 99], np.int32), (1, 1, 3, 1))
    for entry in (100, -2, 2**31 - 1, -(2**31)):
        wrong = subject.unseen(np.where(right < 0, np.int32(entry), right))
        if subject.target == "cuda":
            with assert_refused("key_blocks held an entry"):
                np.asarray(subject.attention(q, k, v, key_blocks=wrong, block_size=(1, 1)))
        else:
            out = subject.attention(q, k, v, key_blocks=wrong, block_size=(1, 1))
            assert_close(out, q, k, v, key_blocks=right, block_size=(1, 1))


@case()
def pages_that_no_list_has_may_be_missing(subject: Subject) -> None:
    q, k, v = qkv(1, 2, 5, subject.head_dim, dtype=subject.dtype, keys=(2, 2, 64))
    lists, table = np.tile([3, 0], (1, 1, 5, 1)), np.array([[1, -1, -1, 0]], np.int32)
    options: dict[str, Any] = dict(page_table=table, block_size=(1, 64))
    out = subject.attention(q, k, v, key_blocks=lists, **options)
    assert_close(out, q, k, v, key_blocks=lists, **options)
    lists[0, 0, 4, 1] = 2
    with assert_refused(r"page_table\[0, 2\]"):
        subject.attention(q, k, v, key_blocks=lists, **options)
    if subject.target == "cuda":
        with assert_refused("page_table named a page"):
            unseen = subject.unseen(lists.astype(np.int32))
            np.asarray(subject.attention(q, k, v, key_blocks=unseen, **options))
