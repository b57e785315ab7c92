"""The differential test: a seed and a family give a kernel and some calls, to match the oracle."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from attngen.api import attention as api
from attngen.api.kernel import Kernel
from attngen.api.verify import Check
from attngen.base.arrays import Array, to_host, view_of
from attngen.base.errors import InputError, UnsupportedError
from attngen.calls.against_spec import check_values
from attngen.compiler.families import choose, schedule_of
from attngen.conformance.asserts import assert_that
from attngen.conformance.drawn_calls import draw_call
from attngen.conformance.drawn_kernels import draw_kernel
from attngen.conformance.frames import Framed
from attngen.conformance.subject import Subject
from attngen.oracle.samples import Sample, map_arrays
from attngen.oracle.tolerance import expect
from attngen.program.schedule import Schedule
from attngen.spec import Spec

# Compiling takes far longer than a call does.
CALLS_PER_DRAW = 5
_ATTEMPTS = 20 * CALLS_PER_DRAW


@dataclass(frozen=True)
class Draw:
    spec: Spec
    arch: str | None
    schedule: Schedule
    samples: list[tuple[Sample, str]]

    def __str__(self) -> str:
        usual = vars(Spec())
        fields = {name: x for name, x in vars(self.spec).items() if x != usual[name]}
        shown = [f"{name}={_shown(x)}" for name, x in fields.items() if name != "inputs"]
        return f"{self.schedule}, arch={self.arch}\n{', '.join(shown)}"


def draw(subject: Subject, seed: int) -> Draw:
    """The same on every device that offers the same, for one release."""
    rng = random.Random(f"{subject.name} {seed}")
    while True:
        spec, arch, wanted = draw_kernel(subject, rng)
        schedule = schedule_of(*choose(spec, subject.offered(arch), wanted))
        samples = []
        for _ in range(_ATTEMPTS):
            sample, label = draw_call(spec, schedule, rng)
            if _suits(spec, sample):
                samples.append((sample, label))
            if len(samples) == CALLS_PER_DRAW:
                return Draw(spec, arch, wanted, samples)


def _suits(spec: Spec, sample: Sample) -> bool:
    """At these sizes, a random function's integers may overflow, or its tables or slopes end."""
    try:
        check_values(spec, sample.call_for(spec))
    except UnsupportedError:
        return False
    except InputError as error:
        if not any(reason in str(error) for reason in ("is too short", "was made for")):
            raise
        return False
    return True


def run_draw(subject: Subject, seed: int) -> None:
    drawn = draw(subject, seed)
    try:
        failed = [str(check) for check in check_draw(subject, drawn, seed) if not check.ok]
    except Exception as error:
        error.add_note(str(drawn))
        raise
    assert_that(not failed, "\n".join([*failed, str(drawn)]))


def check_draw(subject: Subject, drawn: Draw, seed: int) -> Iterator[Check]:
    """Each call is made twice: from host arrays, and from strided ones on the device."""
    spec, rng = drawn.spec, random.Random(seed)
    for sample, label in drawn.samples:
        # The program is compiled once. But a kernel replays a launch for DeviceArrays of shapes
        # that it has seen, since none has strides of its own except those that are framed here.
        kernel = api.compile(spec, target=subject.target, arch=drawn.arch, schedule=drawn.schedule)
        call = sample.call_for(spec)
        blank = np.full(call.out_shape, np.nan, sample.q.dtype)
        qkv, out = [sample.q, sample.k, sample.v], subject.to_device(blank)
        lse = _launch(kernel, qkv, sample.options, out)
        first = [out.numpy(), *lse]

        frames = [framed(subject, array, rng) for array in (*qkv, blank) if array is not None]
        inputs = [*(x.array for x in frames[:-1]), None][:3]
        options = map_arrays(subject.to_device, sample.options)
        lse = _launch(kernel, inputs, options, frames[-1].array)
        second = [frames[-1].read(), *lse]

        same = all(a.tobytes() == b.tobytes() for a, b in zip(first, second, strict=True))
        yield Check(label, expect(spec, call, tight=True).share_used(*first), same)


def _launch(kernel: Kernel, qkv: list[Any], options: dict[str, Any], out: Any) -> list[Array]:
    """Returns the log-sum-exp, if the kernel has one."""
    if "lse" not in kernel.spec.takes:
        kernel(*qkv, out=out, **options)
        return []
    return [to_host(view_of("lse", kernel.state(*qkv, out=out, **options).lse))]


def framed(subject: Subject, array: Array, rng: random.Random) -> Framed:
    """Rows stay contiguous and aligned, so that the kernel reads them where they lie."""
    outer = array.ndim - 1
    margins = [*(rng.choice((0, 0, 1)) for _ in range(outer)), rng.choice((0, 8))]
    margins[-1] *= 2 if array.itemsize == 1 else 1
    return Framed(subject, array, margins, [*rng.sample(range(outer), outer), outer])


def _shown(value: Any) -> str:
    """Short enough for a report. The seed has the rest."""
    text = repr(value)
    if callable(value):
        function = getattr(value, "function", value)
        is_random = (function.__doc__ or "").startswith("lambda")
        text = function.__doc__.partition(": ")[2] if is_random else function.__qualname__
    return text if len(text) <= 200 else f"{text[:200]}..."
