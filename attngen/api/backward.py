"""The gradients of attention."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Unpack

from attngen.api.attending import ATTENTION, attention_values, describe, describe_for, may_wait_for
from attngen.api.compiling import compilable
from attngen.api.keywords import AttentionOptions
from attngen.api.placing import like_argument
from attngen.base import checks
from attngen.base.arrays import View
from attngen.base.errors import InputError
from attngen.calls.against_spec import axes_in, is_plain
from attngen.calls.backward import (
    BackwardCall,
    arrays_of,
    names_in_wrt,
    read_backward,
    require_fixed_order,
)
from attngen.calls.call import Call
from attngen.calls.precision import check_precision
from attngen.compiler.families import BACKWARD_FAMILIES
from attngen.dispatch.devices import Site
from attngen.dispatch.loading import Repertoire
from attngen.dispatch.results import AttentionState
from attngen.dispatch.run import Arguments, Chooser, Job, Operation
from attngen.dispatch.schedules import winners_for
from attngen.oracle import backward as oracle
from attngen.program.schedule import Schedule, as_schedule
from attngen.runtime.device import Device, Memory
from attngen.spec import Spec
from attngen.spec.gradients import backward_form, table_gradients
from attngen.spec.operands import axes_of, user_table_name

_UPSTREAM = ("out", "lse", "grad_out", "grad_lse")
_OWN = ("q", "k", "v", *_UPSTREAM, "wrt", "deterministic")
_BETWEEN = ", "
_FAMILY_NAMES = {family.name for family in BACKWARD_FAMILIES}


@dataclass(frozen=True, eq=False)
class Gradients:
    """What `attention_backward` returns. Each has its argument's shape, type and kind.

    Attributes:
        bias, sinks: None unless `wrt` names them.
        inputs: Those of the tables that `wrt` names.
    """

    q: Any
    k: Any
    v: Any
    bias: Any
    sinks: Any
    inputs: dict[str, Any]


@compilable
def attention_backward(
    q: Any,
    k: Any,
    v: Any,
    state: AttentionState | tuple[Any, Any],
    grad_out: Any,
    *,
    wrt: Iterable[str] = (),
    grad_lse: Any = None,
    deterministic: bool = False,
    **options: Unpack[AttentionOptions],
) -> Gradients:
    """The gradients of q, k and v, from that of the output. It takes the keywords of `attention`.

    Args:
        state: What `attention_state` gave for these arguments, or the pair `(out, lse)`.
        wrt: What to differentiate beside q, k and v: "bias", "sinks", or a float table's name.
        grad_lse: The gradient that arrives through `state.lse`.
        deterministic: Give the same bits on every run, and refuse a gradient that could differ.
    """
    return BACKWARD.gradients(q, k, v, state, grad_out, wrt, grad_lse, deterministic, options)


@compilable
def reference_backward(
    q: Any,
    k: Any,
    v: Any,
    grad_out: Any,
    *,
    wrt: Iterable[str] = (),
    grad_lse: Any = None,
    deterministic: bool = False,
    **options: Unpack[AttentionOptions],
) -> Gradients:
    """What `attention_backward` should give, as float64 numpy arrays computed on the host."""
    backward = describe_backward(q, k, v, grad_out, wrt=wrt, grad_lse=grad_lse, **options)
    return _named(oracle.solve(backward), backward.call.inputs)


def describe_backward(
    q: Any, k: Any, v: Any, grad_out: Any, *, wrt: Any = (), grad_lse: Any = None, **options: Any
) -> BackwardCall:
    """For the oracle, which needs no state."""
    _refuse_out(options)
    given = dict(options, q=q, k=k, v=v, grad_out=grad_out)
    given |= {} if grad_lse is None else {"grad_lse": grad_lse}
    return read_backward(*describe(q, k, v, options, exact=True), given, names_in_wrt(wrt))


def by_array(gradients: Gradients) -> dict[str, Any]:
    """Under the names that a manifest and the oracle give the arrays."""
    ours = {name: x for name, x in vars(gradients).items() if name != "inputs" and x is not None}
    return ours | {user_table_name(name): x for name, x in gradients.inputs.items()}


def _named(found: Mapping[str, Any], tables: Iterable[str]) -> Gradients:
    inputs = {name: found[x] for name in tables if (x := user_table_name(name)) in found}
    return Gradients(
        found["q"], found["k"], found["v"], found.get("bias"), found.get("sinks"), inputs
    )


def _refuse_out(options: Mapping[str, Any]) -> None:
    if options.get("out") is not None:
        raise InputError("Gradients are new arrays, so leave `out` out. The output is state.out.")


class Backward(Operation):
    """By keywords, or for a compiled kernel's `spec` and `schedule`, where `forward` runs."""

    leaders = ("q", "k", "v")

    def __init__(
        self,
        forward: Operation = ATTENTION,
        spec: Spec | None = None,
        schedule: Schedule | None = None,
    ) -> None:
        super().__init__()
        self._forward, self._spec, self._schedule = forward, spec, schedule

    def gradients(
        self,
        q: Any,
        k: Any,
        v: Any,
        state: Any,
        grad_out: Any,
        wrt: Any,
        grad_lse: Any,
        deterministic: Any,
        options: Mapping[str, Any],
    ) -> Gradients:
        _refuse_out(options)
        pair = tuple(state) if isinstance(state, AttentionState | tuple | list) else ()
        if len(pair) != 2:
            raise InputError(
                "state must be what attention_state returns, or a pair (out, lse); found "
                f"{checks.shown(state)}."
            )
        checks.known_keys("keyword", options.keys() & {"lse"}, AttentionOptions.__annotations__)
        names = names_in_wrt(wrt)
        # `wrt` goes as text, which a repeated call can compare at once.
        own = (q, k, v, *pair, grad_out, grad_lse, _BETWEEN.join(names), deterministic)
        arguments = {**options, **dict(zip(_OWN, own, strict=True))}
        if grad_lse is None:
            del arguments["grad_lse"]
        made = self.run(arguments)
        tables = options.get("inputs") or {}
        given = dict(q=q, k=k, v=v) | {x: options.get(x) for x in ("bias", "sinks") if x in names}
        given |= {user_table_name(x): tables[x] for x in sorted(tables) if x in names}
        given = {name: x for name, x in given.items() if x is not None}
        return _named(
            dict(zip(given, map(like_argument, made, given.values()), strict=True)), tables
        )

    def read(self, arguments: Arguments) -> Job:
        options = {name: x for name, x in arguments.items() if name not in _OWN}
        spec, call = self._describe(arguments, options)
        check_precision(spec, call, may_wait_for)
        backward = read_backward(spec, call, arguments, _wrt(arguments))
        arrays = arrays_of(backward)
        values, axes = attention_values(spec, call), axes_in(spec, call)
        axes |= {name: axes_of(name, spec.takes, spec.layout) for name in _UPSTREAM}
        tables, results = table_gradients(spec, backward.shapes), {}
        for name, shape in backward.shapes.items():
            results[f"grad_{name}"] = shape, spec.dtype if name in ("q", "k", "v") else "float32"
            if table := tables.get(name):
                sizes = (1,) * (table.rank - len(shape)) + shape
                values |= {table.size(axis): size for axis, size in enumerate(sizes)}
                # Its sizes are among the values, so a call with others must be read anew.
                axes[name] = ("fixed",) * table.rank
            axes[f"grad_{name}"] = axes[name]
        if checks.boolean("deterministic", arguments["deterministic"]):
            require_fixed_order(backward)
        plain = is_plain(spec, call) and not tables
        return Job(spec, arrays, results, values, axes, plain, call.was_read_back)

    def _describe(self, arguments: Arguments, options: Arguments) -> tuple[Spec, Call]:
        q, k, v, lse = *(arguments[name] for name in "qkv"), "grad_lse" in arguments
        if self._spec is None:
            return describe(q, k, v, options, lse=lse)
        return describe_for(_taking_lse(self._spec, lse), q, k, v, options)

    def site(self, home: Device | None, arguments: Arguments) -> Site:
        return self._forward.site(home, arguments)

    def chooser(self, job: Job, site: Site, arguments: Arguments) -> Chooser:
        spec, deterministic = job.variant, bool(arguments["deterministic"])
        form = backward_form(spec, site.arch.target, _wrt(arguments), deterministic)
        # That of the forward call may come with its other keywords.
        given = as_schedule(arguments.get("schedule", self._schedule))
        wanted = given if given.family in _FAMILY_NAMES else Schedule()
        is_invariant = as_schedule(given, arguments.get("batch_invariant")).batch_invariant
        winners = {} if is_invariant else winners_for(spec, site, wanted, form)
        return Repertoire(spec, site, wanted, winners, form).choose

    def supply(self, job: Job, device: Device, memory: Memory) -> dict[str, View]:
        return self._forward.supply(job, device, memory)

    def has_work(self, arrays: Mapping[str, View]) -> bool:
        """With no query, the gradients of the keys are still to be cleared."""
        return any(x.size for name, x in arrays.items() if name.startswith("grad_"))


BACKWARD = Backward()


def _wrt(arguments: Arguments) -> tuple[str, ...]:
    return tuple(arguments["wrt"].split(_BETWEEN)) if arguments["wrt"] else ()


@lru_cache(maxsize=256)
def _taking_lse(spec: Spec, lse: bool) -> Spec:
    return replace(spec, takes=(*(x for x in spec.takes if x != "lse"), *["lse"] * lse))
