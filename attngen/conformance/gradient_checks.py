"""Hold a kernel's gradients to the oracle's."""

import random
from dataclasses import replace
from typing import Any

import numpy as np

from attngen.api.backward import by_array
from attngen.api.kernel import Kernel
from attngen.base.arrays import Array
from attngen.conformance.asserts import assert_that
from attngen.conformance.differential import Draw, draw, framed
from attngen.conformance.subject import Subject
from attngen.oracle.backward_samples import backward_call, upstream_for
from attngen.oracle.backward_tolerance import ExpectedGradients, expect_gradients
from attngen.oracle.samples import Sample, map_arrays
from attngen.spec import Spec, converts_cache, is_paged


def everything_in(spec: Spec) -> list[str]:
    """All that `wrt` may name."""
    tables = [name for name, entry in spec.inputs.items() if entry.dtype == "float32"]
    return ["bias"] * ("bias" in spec.takes) + ["sinks"] * spec.sinks + tables


def expected_for(spec: Spec, sample: Sample, upstream: dict[str, Array]) -> ExpectedGradients:
    return expect_gradients(backward_call(spec, sample, upstream, everything_in(spec)))


def assert_gradients(subject: Subject, kernel: Kernel, sample: Sample, label: str = "") -> None:
    """From host arrays, and then with the same bits from strided ones that lie amid NaN."""
    spec, label = kernel.spec, label or f"{sample.q.shape} on {sample.k.shape}"
    out, lse = kernel.state(sample.q, sample.k, sample.v, **sample.options)
    upstream = upstream_for(spec, out, lse)
    expected, rng = expected_for(spec, sample, upstream), random.Random(label)
    rows = (sample.q, sample.k, sample.v, out, upstream.pop("grad_out"))
    on_host = (*rows, lse, sample.options | upstream)
    on_device = (
        *(framed(subject, x, rng).array for x in rows),
        subject.to_device(lse),
        map_arrays(subject.to_device, sample.options | upstream),
    )

    def checked(arrays: Any, **keywords: Any) -> dict[str, bytes]:
        q, k, v, out, grad_out, lse, options = arrays
        made = kernel.backward(q, k, v, (out, lse), grad_out, **keywords, **options)
        found = {name: _on_host(x) for name, x in by_array(made).items()}
        shares = expected.shares_used(expected.gradients | found)
        where = "from the host" if arrays is on_host else "on the device"
        message = f"{label}: {where}, with {keywords}, shares of the tolerance are {shares}"
        assert_that(max(shares.values()) <= 1, message)
        assert_that(keywords.get("deterministic") or found.keys() == shares.keys(), message)
        return {name: x.tobytes() for name, x in found.items()}

    def assert_repeats(names: set[str], **keywords: Any) -> None:
        first, again = checked(on_host, **keywords), checked(on_device, **keywords)
        for name in names & first.keys():
            assert_that(again[name] == first[name], f"{label}: {name} differed with {keywords}")

    # Only tensor cores have a form that sums the gradient of q in no fixed order.
    has_two_forms = subject.target == "cuda" and spec.dtype != "float32"
    assert_repeats({"k", "v", "sinks", *["q"] * (not has_two_forms)}, wrt=everything_in(spec))
    if has_two_forms:
        assert_repeats({"q", "k", "v", "sinks"}, wrt=["sinks"] * spec.sinks, deterministic=True)


def _on_host(array: Any) -> Array:
    return np.asarray(array.get() if hasattr(array, "get") else array)


def draw_differentiable(subject: Subject, seed: int) -> Draw:
    """One forward kernel serves all its calls. Every third has dropout."""
    draws = (draw(subject, 99 * seed + n) for n in range(99))
    drawn = next(
        x for x in draws if not (is_paged(x.spec) or converts_cache(x.spec) or x.spec.v_in_k)
    )
    spec = replace(drawn.spec, dropout=0.3 if seed % 3 == 2 else 0)
    for number, (sample, _) in enumerate(drawn.samples if spec.dropout else ()):
        sample.options["seed"] = number
    return replace(drawn, spec=spec, schedule=subject.schedule(decode=False))
