"""The backward pass of each target against its oracle."""

from dataclasses import replace
from typing import Any

import numpy as np

from attngen.api import attention as api
from attngen.conformance import specs
from attngen.conformance.asserts import assert_that, qkv
from attngen.conformance.case import case
from attngen.conformance.gradient_checks import assert_gradients, draw_differentiable
from attngen.conformance.subject import Subject
from attngen.oracle.samples import Sample, make_sample
from attngen.spec import Input, variants

_PREFILL = {"decode": False}
_SHAPES = [("normal", 70, 100), ("sharp", 33, 330), ("normal", 100, 31), ("probe", 1, 1)]
# Few and rich, since a CPU driver takes seconds to compile each.
_VARIANTS: specs.Specs = {
    "everything": dict(
        specs.CUSTOM["everything"],
        head_dim=20,
        dropout=0.25,
        score_mod=specs.table_alibi,
        inputs=specs.DOCUMENT_IDS | {"slopes": Input("float32", 1)},
    ),
    "packed rope": dict(specs.ROTARY["packed rope with everything"], dtype="bfloat16"),
    "odd sizes": dict(
        head_dim=131,
        v_head_dim=5,
        dtype="float16",
        score_mod=variants.t5_bias(bidirectional=True),
        inputs={"relative_bias": Input("float32", 2)},
    ),
}
HALVES: specs.Specs = {
    "causal groups": dict(head_dim=128, dtype="bfloat16", causal=True, q_heads_per_kv=3),
    "everything": dict(_VARIANTS["everything"], head_dim=40, v_head_dim=24, dtype="float16"),
}


@case(per_family=False, fields=_VARIANTS)
def variant(subject: Subject, fields: dict[str, Any]) -> None:
    kernel = subject.compile(_PREFILL, **fields)
    for seed, (fill, q_len, kv_len) in enumerate(_SHAPES):
        sample = make_sample(kernel.spec, q_len=q_len, kv_len=kv_len, fill=fill, seed=seed)
        assert_gradients(subject, kernel, sample)


@case(per_family=False, fields=HALVES)
def halves(subject: Subject, fields: dict[str, Any], arch: str | None = None) -> None:
    """What tensor cores take, at lengths with whole tiles as well."""
    placement = subject.placement(**_PREFILL)
    placement["arch"] = arch or placement["arch"]
    kernel = api.compile(subject.spec(**fields), **placement)
    for seed, (fill, q_len, kv_len) in enumerate([("normal", 270, 300), *_SHAPES[1:]]):
        sample = make_sample(kernel.spec, q_len=q_len, kv_len=kv_len, fill=fill, seed=seed)
        assert_gradients(subject, kernel, sample)


@case(per_family=False, dtype=("float16", "bfloat16"))
def keys_that_no_row_sees(subject: Subject, dtype: str) -> None:
    """They may hold anything, and so may the rows that see no key."""
    kernel = subject.compile(_PREFILL, dtype=dtype, takes=("mask",))
    q, k, v = qkv(1, 2, 200, 16, dtype=dtype)
    mask = np.ones((200, 200), bool)
    for place, value in ((3, np.nan), (130, np.inf), (199, -np.inf)):
        mask[:, place] = mask[place - 1] = False
        q[:, :, place - 1, 5] = k[:, :, place, 7] = v[:, :, place, 2] = value
    with np.errstate(invalid="ignore"):
        assert_gradients(subject, kernel, Sample(q, k, v, {"mask": mask}))


@case(per_family=False, dtype=("float32", "float16"))
def empty_calls(subject: Subject, dtype: str) -> None:
    fields = _VARIANTS["everything"] if dtype == "float32" else HALVES["everything"]
    kernel = subject.compile(_PREFILL, **fields)
    for shape in (dict(q_len=0), dict(kv_len=0), dict(batch=0)):
        sizes: dict[str, Any] = dict(q_len=5, kv_len=7) | shape
        assert_gradients(subject, kernel, make_sample(kernel.spec, **sizes))


@case(per_family=False, dtype=("float32", "float16"))
def rows_that_a_huge_bias_covers(subject: Subject, dtype: str) -> None:
    """Their scores all round to one value, and their lse to the same: each key still weighs 1/n."""
    kernel = subject.compile(_PREFILL, dtype=dtype, takes=("bias",))
    q, k, v = qkv(1, 1, 40, 16, dtype=dtype)
    sums, error = v.sum(-1, dtype=np.float64), 1e-5 if dtype == "float32" else 2e-3
    for huge in (-1e9, np.finfo(np.float32).min):
        bias = np.full((1, 1), huge, np.float32)
        state = kernel.state(q, k, v, bias=bias)
        found = kernel.backward(q, k, v, state, np.ones_like(v), bias=bias)
        assert_that(np.allclose(found.v, 1, error), f"a key's weights add up to {found.v.max()}")
        grad_scores = (sums - sums.mean()) / 40
        assert_that(np.allclose(found.q, grad_scores @ k[0, 0] / 4, atol=error), "q's is wrong")


@case(per_family=False, seed=range(2))
def drawn(subject: Subject, seed: int) -> None:
    """A kernel and calls of the differential test."""
    chosen = draw_differentiable(subject, seed)
    kernel = api.compile(
        chosen.spec, target=subject.target, arch=chosen.arch, schedule=chosen.schedule
    )
    for sample, label in chosen.samples:
        assert_gradients(subject, kernel, sample, f"{label}\n{replace(chosen, samples=[])}")
