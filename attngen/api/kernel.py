"""A compiled kernel."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, Unpack

from attngen.api.attending import CompiledAttention
from attngen.api.backward import Backward, Gradients
from attngen.api.compiling import compilable
from attngen.api.keywords import CallOptions
from attngen.dispatch.devices import Site
from attngen.dispatch.loading import Repertoire
from attngen.dispatch.results import AttentionState
from attngen.dispatch.schedules import winners_for
from attngen.program import Program
from attngen.program.schedule import Schedule
from attngen.runtime.device import Device
from attngen.spec import Spec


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
        return Backward(self._attention, self._spec)

    @cached_property
    def _with_lse(self) -> CompiledAttention:
        spec = replace(self._spec, takes=(*self._spec.takes, "lse"))
        repertoire = Repertoire(spec, self._site, self._wanted, self._repertoire.winners)
        return CompiledAttention(repertoire.loaded())

    def __repr__(self) -> str:
        return f"<attngen.Kernel on {self._site.device.name} ({self.target}): {self.schedule}>"


def device_of_kernel(kernel: Kernel) -> Device:
    return kernel._site.device


def pinned_alternatives(kernel: Kernel) -> list[Kernel]:
    """One for each stored winner or alternative default, which runs it at every shape."""
    others = [s for s in kernel._repertoire.launchers if s != kernel._wanted and s.family]
    return [Kernel(kernel.spec, kernel._site, schedule) for schedule in others]
