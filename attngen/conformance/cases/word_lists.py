"""Masks that read tables, in calls so large that their summaries are lists."""

from collections.abc import Callable
from typing import Any

import numpy as np

from attngen.base.arrays import Array
from attngen.compiler.families import choose
from attngen.compiler.passes.word_lists import FEWEST_LISTS, TILES_PER_WORD
from attngen.conformance import specs
from attngen.conformance.asserts import assert_close, assert_that, normal, qkv
from attngen.conformance.case import case
from attngen.conformance.gradient_checks import expected_for
from attngen.conformance.subject import Subject
from attngen.oracle.samples import Sample
from attngen.spec import Input, Spec, variants

# More than a list takes.
_WORDS = 150
_ROWS, _RETURNING, _LONG = 3, 10**6, 7
Options = Callable[[slice], dict[str, Any]]


def _documents(length: int, count: int) -> Array:
    """One is long, and one returns more often than a list has room for."""
    rng = np.random.default_rng(0)
    ids = np.sort(rng.integers(0, length, count)).searchsorted(np.arange(length))
    for start in rng.integers(0, length, 120):
        ids[start : start + rng.integers(1, 20)] = _RETURNING
    return ids


def _wanted_documents(keys: int) -> Options:
    ids, rng = _documents(keys, 400), np.random.default_rng(1)
    ids[keys // 2 : keys // 2 + keys // 40], ids[-300:] = _LONG, _RETURNING
    wanted = rng.integers(0, 400, (FEWEST_LISTS, 1)) + rng.integers(0, 3, (FEWEST_LISTS, _ROWS))
    wanted[:4] = [[_RETURNING], [_LONG], [-1], [ids[0]]]

    def mask_mod(b: Any, h: Any, q: Any, kv: Any, *, wanted: Any, ids: Any) -> Any:
        return wanted[h, q] == ids[kv]

    return lambda heads: dict(mask_mod=mask_mod, inputs=dict(wanted=wanted[heads], ids=ids))


def _listed_blocks(keys: int) -> Options:
    rng, fields = np.random.default_rng(0), specs.following(256, 2, are_short=True)
    lists = rng.integers(-9, keys // 2 + 9, (2, 1, FEWEST_LISTS, 1, 6))
    # Neighbours, which share a word of marks, and the last block.
    lists[:, 0, :2, 0, :4] = [5, 6, 40, (keys - 1) // 2]
    counts = rng.integers(4, 7, (2, 1, FEWEST_LISTS, 1))
    tables = dict(zip(fields["inputs"], (lists[0], counts[0], lists[1], counts[1]), strict=True))
    return lambda heads: fields | dict(inputs={name: x[:, heads] for name, x in tables.items()})


def _tile_kv(subject: Subject, **fields: Any) -> int:
    spec = subject.spec(**fields)
    return choose(spec, subject.offered(subject.arch), subject.schedule())[1].tile_kv


@case(mask={"documents": _wanted_documents, "listed blocks": _listed_blocks})
def each_head(subject: Subject, mask: Callable[[int], Options]) -> None:
    few = mask(1000)(slice(None))
    inputs = {name: Input("int32", x.ndim) for name, x in few["inputs"].items()}
    tile = _tile_kv(subject, mask_mod=few["mask_mod"], inputs=inputs, q_heads_per_kv=FEWEST_LISTS)
    keys = _WORDS * TILES_PER_WORD * tile - 5
    shape = 1, FEWEST_LISTS, _ROWS, subject.head_dim
    (q, k, v), options = qkv(*shape, dtype=subject.dtype, keys=(1, 1, keys)), mask(keys)
    out = subject.attention(q, k, v, q_offset=0, **options(slice(None)))
    for heads in (slice(6), slice(-2, None)):
        assert_close(out[:, heads], q[:, heads], k, v, q_offset=0, **options(heads))


@case()
def in_an_8_bit_cache(subject: Subject) -> None:
    fields = _wanted_documents(1000)(slice(None))
    inputs = {name: Input("int32", x.ndim) for name, x in fields["inputs"].items()}
    fields |= dict(inputs=inputs, q_heads_per_kv=FEWEST_LISTS, kv_dtype="int8")
    keys = _WORDS * TILES_PER_WORD * _tile_kv(subject, **fields) - 5
    shape = 1, FEWEST_LISTS, _ROWS, subject.head_dim
    q, k, v = qkv(*shape, dtype=subject.dtype, keys=(1, 1, keys))
    k, v = (x.round().astype(np.int8) for x in (k, v))
    options, fixed = _wanted_documents(keys), dict[str, Any](q_offset=0, kv_dtype="int8")
    out = subject.attention(q, k, v, **fixed, **options(slice(None)))
    assert_close(out[:, :6], q[:, :6], k, v, **fixed, **options(slice(6)))


def _same_ids(b: Any, h: Any, q: Any, kv: Any, *, ids: Any) -> Any:
    return ids[b, q] == ids[b, kv]


@case()
def packed(subject: Subject) -> None:
    rng, takes = np.random.default_rng(0), ("cu_seqlens_q", "cu_seqlens_kv")
    fields = dict(layout="bshd", mask_mod=_same_ids)
    tile = _tile_kv(subject, **fields, takes=takes, inputs={"ids": Input("int32", 2)})
    lengths = rng.integers(0, _ROWS, FEWEST_LISTS), rng.integers(0, 22 * tile, FEWEST_LISTS)
    starts = {name: np.append(0, x.cumsum()) for name, x in zip(takes, lengths, strict=True)}
    rows = (starts[f"cu_seqlens_{side}"][-1] for side in ("q", "kv", "kv"))
    q, k, v = (
        normal(n, 1, subject.head_dim, dtype=subject.dtype, seed=i) for i, n in enumerate(rows)
    )
    ids = rng.integers(0, 4, (FEWEST_LISTS, 22)).repeat(tile + 3, 1)
    options = fields | starts | dict(inputs={"ids": ids}, q_offset=0)
    assert_close(subject.attention(q, k, v, **options), q, k, v, **options)


@case(per_family=False, dtype=["float32", "float16"])
def gradients_of_documents(subject: Subject, dtype: str) -> None:
    """A document's rows must get what they would get alone. Only tensor cores keep lists."""
    has_lists = subject.target == "cuda" and dtype != "float32"
    length = _WORDS * TILES_PER_WORD * 128 - 5 if has_lists else 8300
    ids, alone = _documents(length, length // 100), Spec(dtype=dtype, head_dim=16, causal=True)
    q, k, v, grad_out = (normal(1, 1, length, 16, dtype=dtype, seed=i) for i in range(4))
    kernel = subject.compile(
        dtype=dtype,
        head_dim=16,
        causal=True,
        mask_mod=variants.documents(),
        inputs={"document_ids": Input("int32", 1)},
    )
    inputs = {"document_ids": ids}
    state = kernel.state(q, k, v, inputs=inputs)
    for deterministic in (False, True)[: 1 + has_lists]:
        made = kernel.backward(q, k, v, state, grad_out, inputs=inputs, deterministic=deterministic)
        for document in (_RETURNING, *ids[[0, length // 3, length // 2, -1]]):
            own = np.s_[:, :, ids == document]
            assert_close(state.out[own], q[own], k[own], v[own], causal=True)
            sample = Sample(q[own], k[own], v[own], {})
            expected = expected_for(alone, sample, {"grad_out": grad_out[own]})
            shares = expected.shares_used({x: getattr(made, x)[own] for x in "qkv"})
            assert_that(max(shares.values()) <= 1, f"document {document} used {shares}")
