"""Check a compiled kernel against the oracle."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from attngen.api.compiling import compilable
from attngen.api.kernel import BackwardKernel, Kernel, device_of_kernel, kernels_to_check
from attngen.api.placing import resident
from attngen.base import checks
from attngen.base.arrays import Array
from attngen.base.errors import InputError, UnsupportedError
from attngen.calls.backward import read_form
from attngen.oracle.backward_samples import backward_call, suited_to, upstream_for
from attngen.oracle.backward_tolerance import expect_gradients
from attngen.oracle.samples import Sample, longest_sample, make_sample, sample_kv_heads
from attngen.oracle.tolerance import expect
from attngen.program.schedule import Schedule
from attngen.spec import traced_functions


@dataclass(frozen=True)
class Check:
    """One set of inputs.

    Attributes:
        share: The largest error, as a share of what is allowed. NaN counts as infinite.
        repeatable: Whether a second call gave the same bits.
    """

    name: str
    share: float
    repeatable: bool

    @property
    def ok(self) -> bool:
        return self.share <= 1 and self.repeatable

    def __str__(self) -> str:
        return f"{self.name}: {self.share:.3g} of the tolerance{_repeat_remark(self)}"


def _repeat_remark(check: Check) -> str:
    return "" if check.repeatable else ", and a repeat differed"


@dataclass(frozen=True)
class Report:
    """What `verify` returns. It is true, and `ok`, only if every check passed."""

    checks: tuple[Check, ...]

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        width = max(len(check.name) for check in self.checks)
        lines = [
            f"{'ok  ' if check.ok else 'FAIL'}  {check.name:{width}}  {check.share:6.2f} of the "
            f"tolerance{_repeat_remark(check)}"
            for check in self.checks
        ]
        passed = sum(check.ok for check in self.checks)
        return "\n".join([*lines, f"{passed} of {len(self.checks)} checks passed"])


@compilable
def verify(
    kernel: Kernel,
    *,
    inputs: Mapping[str, Any] | None = None,
    backward: bool = False,
    wrt: Iterable[str] = (),
    deterministic: bool = False,
) -> Report:
    """Run `kernel` on inputs that are hard to get right, and compare it with the oracle.

    Args:
        inputs: Tables for the spec's functions. Those left out are filled with small random values.
            One that is too short for these inputs repeats its last entry.
        backward: Check the gradients instead, as `kernel.backward` gives them with this `wrt` and
            `deterministic`.
    """
    if not isinstance(kernel, Kernel):
        raise InputError(
            f"verify takes what attngen.compile returns; found {checks.shown(kernel)}."
        )
    form = read_form(kernel.spec, kernel.target, backward, wrt, deterministic)
    return verify_each(kernels_to_check(kernel, form, Schedule()), inputs)


def verify_each(
    kernels: Sequence[Kernel | BackwardKernel], inputs: Mapping[str, Any] | None
) -> Report:
    """The checks of all but the first are named after their schedules."""
    results = _run_checks(kernels[0], inputs)
    for other in kernels[1:]:
        label = "{family} {tile_q} x {tile_kv}".format_map(vars(other.schedule))
        results += [
            replace(check, name=f"{label}: {check.name}") for check in _run_checks(other, inputs)
        ]
    return Report(tuple(results))


def _run_checks(kernel: Kernel | BackwardKernel, inputs: Mapping[str, Any] | None) -> list[Check]:
    tile_q, tile_kv = kernel.schedule.tile_q or 0, kernel.schedule.tile_kv or 0
    # Long enough for every pipeline stage to be used twice, and for a window to slide.
    reach = min(max(distance or 0 for distance in kernel.spec.window or (0,)), 8192)
    square, long = max(tile_q, 2 * tile_kv) + 3, 6 * tile_kv + 1 + reach
    cases = [
        ("normal", square, square),
        ("probe", square, square),
        ("sharp", tile_q + 1, long),
        ("probe", 5, long),
        ("normal", tile_q + tile_kv + 2, max(tile_kv - 1, 1)),
        ("normal", tile_q, 2 * tile_kv),
        ("normal", 1, 1),
        ("sharp", 1, 3 * long),
    ]
    if isinstance(kernel, BackwardKernel):
        # Its pipeline runs along the rows.
        cases.append(("normal", 6 * tile_q + 1, tile_kv + 1))
        check = partial(_check_gradients, kernel)
    else:
        check = partial(check_sample, kernel)
    draw = partial(make_sample, kernel.spec, inputs=inputs, lengthens=True)
    results = []
    for seed, (fill, rows, keys) in enumerate(cases):
        q_len, kv_len = (min(length, longest_sample(kernel.spec)) for length in (rows, keys))
        sample = draw(q_len=q_len, kv_len=kv_len, fill=fill, seed=seed)
        results.append(check(sample, f"{fill}, {q_len} queries, {kv_len} keys"))
    functions = traced_functions(kernel.spec).values()
    if any(function.node.reads & {"b", "h"} for function in functions):
        kv_heads = sample_kv_heads(kernel.spec, -(-16 // kernel.spec.q_heads_per_kv))
        most = longest_sample(kernel.spec, 3)
        sample = draw(batch=3, kv_heads=kv_heads, q_len=min(17, most), kv_len=min(40, most))
        # A function may be written for fewer heads, and overflow with these.
        with contextlib.suppress(UnsupportedError):
            results.append(check(sample, "normal, many heads"))
    return results


def check_sample(kernel: Kernel, sample: Sample, name: str = "") -> Check:
    call = sample.call_for(kernel.spec)

    def launch() -> list[Array]:
        # The output starts as NaN, so that an element which is never written shows.
        out = resident(np.full(call.out_shape, np.nan, sample.q.dtype), device_of_kernel(kernel))
        if "lse" in kernel.spec.takes:
            state = kernel.state(sample.q, sample.k, sample.v, out=out, **sample.options)
            return [out.numpy(), state.lse.numpy()]
        return [kernel(sample.q, sample.k, sample.v, out=out, **sample.options).numpy()]

    first, second = launch(), launch()
    repeatable = all(a.tobytes() == b.tobytes() for a, b in zip(first, second, strict=True))
    return Check(name, expect(kernel.spec, call, tight=True).share_used(*first), repeatable)


def _check_gradients(kernel: BackwardKernel, sample: Sample, name: str) -> Check:
    sample = suited_to(kernel.form, sample)
    arrays, options = (sample.q, sample.k, sample.v), sample.options
    state = kernel.forward.state(*arrays, **options)
    upstream = upstream_for(kernel.spec, *state)
    expected = expect_gradients(backward_call(kernel.spec, sample, upstream, kernel.form.wrt))

    def launch(sign: int) -> dict[str, Array]:
        signed = {key: x if sign > 0 else -x for key, x in upstream.items()}
        found = kernel(*arrays, state=state, **signed, **options)
        return {key: x if sign > 0 else -x for key, x in found.items()}

    # Gradients are new arrays, which cannot start as NaN. What an earlier launch left in their
    # memory is wrong for one of the two signs.
    negated, first, second = launch(-1), launch(1), launch(1)
    share = max(max(expected.shares_used(x).values()) for x in (negated, first))
    has_fixed_q = kernel.form.deterministic or kernel.forward.target == "wgsl"
    fixed = first.keys() & {"k", "v", "sinks", *["q"] * has_fixed_q}
    return Check(name, share, all(first[x].tobytes() == second[x].tobytes() for x in fixed))
