"""The backward pass of each target against its oracle."""

from dataclasses import replace
from typing import Any

import numpy as np

from attngen.api import attention as api
from attngen.conformance import specs
from attngen.conformance.asserts import assert_that, qkv
from attngen.conformance.case import case
from attngen.conformance.gradient_checks import assert_gradients, draw_without_pages
from attngen.conformance.subject import Subject
from attngen.oracle.samples import make_sample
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


@case(per_family=False, fields=_VARIANTS)
def variant(subject: Subject, fields: dict[str, Any]) -> None:
    kernel = subject.compile(_PREFILL, **fields)
    for seed, (fill, q_len, kv_len) in enumerate(_SHAPES):
        sample = make_sample(kernel.spec, q_len=q_len, kv_len=kv_len, fill=fill, seed=seed)
        assert_gradients(subject, kernel, sample)


@case(per_family=False)
def empty_calls(subject: Subject) -> None:
    kernel = subject.compile(_PREFILL, **_VARIANTS["everything"])
    for shape in (dict(q_len=0), dict(kv_len=0), dict(batch=0)):
        sizes: dict[str, Any] = dict(q_len=5, kv_len=7) | shape
        assert_gradients(subject, kernel, make_sample(kernel.spec, **sizes))


@case(per_family=False)
def rows_that_a_huge_bias_covers(subject: Subject) -> None:
    """Their scores all round to one value, and their lse to the same: each key still weighs 1/n."""
    kernel = subject.compile(_PREFILL, takes=("bias",))
    q, k, v = qkv(1, 1, 40, 16)
    for huge in (-1e9, np.finfo(np.float32).min):
        bias = np.full((1, 1), huge, np.float32)
        state = kernel.state(q, k, v, bias=bias)
        found = kernel.backward(q, k, v, state, np.ones_like(v), bias=bias)
        assert_that(np.allclose(found.v, 1), f"the weights of a key add up to {found.v.max()}")
        grad_scores = (v.sum(-1) - v.sum(-1).mean()) / 40
        assert_that(np.allclose(found.q, grad_scores @ k[0, 0] / 4, atol=1e-5), "q's is wrong")


@case(per_family=False, seed=range(2))
def drawn(subject: Subject, seed: int) -> None:
    """A kernel and calls of the differential test."""
    chosen = draw_without_pages(subject, seed)
    kernel = api.compile(
        chosen.spec, target=subject.target, arch=chosen.arch, schedule=chosen.schedule
    )
    for sample, label in chosen.samples:
        assert_gradients(subject, kernel, sample, f"{label}\n{replace(chosen, samples=[])}")
