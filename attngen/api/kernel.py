"""A compiled kernel, and one form of its backward pass."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Unpack

from attngen.api.attending import CompiledAttention
from attngen.api.backward import Backward, Gradients, by_array
from attngen.api.compiling import compilable
from attngen.api.keywords import CallOptions
from attngen.compiler.families import BACKWARD_FAMILIES, choose, schedule_of
from attngen.dispatch.devices import Site
from attngen.dispatch.loading import Repertoire
from attngen.dispatch.results import AttentionState
from attngen.dispatch.schedules import winners_for
from attngen.program import Program
from attngen.program.schedule import Schedule
from attngen.runtime.device import Device
from attngen.spec import Spec
from attngen.spec.gradients import BackwardForm


class Kernel:
    """What `compile` returns. Call it with q, k, v and per-call keywords, at any lengths."""

    def __init__(self, spec: Spec, site: Site, schedule: Schedule) -> None:
        self._spec, self._site, self._wanted = spec, site, schedule
        self._repertoire = Repertoire(spec, site, schedule, winners_for(spec, site, schedule))
        self._attention = CompiledAttention(self._repertoire.loaded())

    @property
    def spec(self) -> Spec:
        return self._spec

    @property
    def target(self) -> str:
        return self._site.device.arch.target

    @property
    def program(self) -> Program:
        """The one that `emit` gives: untuned, and for many queries unless the schedule decodes."""
        return self._repertoire.launchers[self._wanted].program

    @property
    def schedule(self) -> Schedule:
        """That of `program`, with every field that its family uses filled in."""
        return Schedule(**self.program.manifest["schedule"])

    @compilable
    def __call__(self, q: Any, k: Any, v: Any, **options: Unpack[CallOptions]) -> Any:
        """The output: the same kind of array as q, or `out` if that is given."""
        made = self._attention.run({"q": q, "k": k, "v": v, **options})
        return made[0] if options.get("out") is None else options["out"]

    @compilable
    def state(self, q: Any, k: Any, v: Any, **options: Unpack[CallOptions]) -> AttentionState:
        """The output and the log-sum-exp. Compiles once more unless the spec takes "lse"."""
        return self._with_lse.state({"q": q, "k": k, "v": v, **options}, self._spec.layout)

    @compilable
    def backward(
        self,
        q: Any,
        k: Any,
        v: Any,
        state: AttentionState | tuple[Any, Any],
        grad_out: Any,
        *,
        wrt: Iterable[str] = (),
        grad_lse: Any = None,
        deterministic: bool = False,
        **options: Unpack[CallOptions],
    ) -> Gradients:
        """As `attention_backward`. Compiles on first use."""
        return self._backward.gradients(
            q, k, v, state, grad_out, wrt, grad_lse, deterministic, options
        )

    @cached_property
    def _backward(self) -> Backward:
        return Backward(self._attention, self._spec, self._wanted)

    @cached_property
    def _with_lse(self) -> CompiledAttention:
        spec = replace(self._spec, takes=(*self._spec.takes, "lse"))
        repertoire = Repertoire(spec, self._site, self._wanted, self._repertoire.winners)
        return CompiledAttention(repertoire.loaded())

    def __repr__(self) -> str:
        return f"<attngen.Kernel on {self._site.device.name} ({self.target}): {self.schedule}>"


class BackwardKernel:
    """Runs one backward program at every shape, so that it can be checked and timed."""

    def __init__(self, forward: Kernel, form: BackwardForm, wanted: Schedule) -> None:
        self.forward, self.form, self.spec, site = forward, form, forward.spec, forward._site
        self.schedule = schedule_of(*choose(self.spec, site.arch, wanted, BACKWARD_FAMILIES))
        # So that a kernel which does not compile fails here, as a forward one does.
        Repertoire(self.spec, site, self.schedule, {}, form).loaded()
        self._backward = Backward(forward._attention, self.spec, self.schedule)

    def __call__(
        self, *arrays: Any, state: Any, grad_out: Any, grad_lse: Any = None, **options: Any
    ) -> dict[str, Any]:
        (q, k, v), wrt, deterministic = arrays, self.form.wrt, self.form.deterministic
        return by_array(
            self._backward.gradients(
                q, k, v, state, grad_out, wrt, grad_lse, deterministic, options
            )
        )

    def __repr__(self) -> str:
        return f"<the backward pass on {self.forward._site.device.name}: {self.schedule}>"


def pinned_kernel(
    spec: Spec, site: Site, schedule: Schedule, backward: BackwardForm | None
) -> Kernel | BackwardKernel:
    if backward:
        return BackwardKernel(Kernel(spec, site, Schedule()), backward, schedule)
    return Kernel(spec, site, schedule)


def kernels_to_check(
    kernel: Kernel, backward: BackwardForm | None, wanted: Schedule
) -> Sequence[Kernel | BackwardKernel]:
    """`kernel` or its `wanted` backward pass, then each that a call could get in its place."""
    if backward:
        winners = winners_for(kernel.spec, kernel._site, wanted, backward).values()
        kernels = [BackwardKernel(kernel, backward, schedule) for schedule in (wanted, *winners)]
        return list({x.schedule: x for x in kernels}.values())
    others = [s for s in kernel._repertoire.launchers if s != kernel._wanted and s.family]
    return [kernel, *(Kernel(kernel.spec, kernel._site, schedule) for schedule in others)]


def device_of_kernel(kernel: Kernel) -> Device:
    return kernel._site.device
