"""Join attention over several sets of keys, on the device."""

from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from typing import Any, TypeVar, cast

from attngen.api.compiling import compilable
from attngen.base import checks
from attngen.base.arrays import view_of
from attngen.base.errors import InputError
from attngen.calls.merge import layout_of, read_pair
from attngen.compiler.programs.merge import build_merge_program
from attngen.dispatch.devices import Site
from attngen.dispatch.loading import load
from attngen.dispatch.results import AttentionState
from attngen.dispatch.run import Arguments, Chooser, Job, Operation
from attngen.program.arch import ArchChoice
from attngen.spec.operands import axes_of

_Function = TypeVar("_Function", bound=Callable[..., AttentionState])


def _with_parts_listed(function: _Function) -> _Function:
    """A call that needs gradients starts again through torch, when an iterator would be spent."""

    @wraps(function)
    def call(parts: Any, **options: Any) -> AttentionState:
        return function(list(parts) if isinstance(parts, Iterator) else parts, **options)

    return cast(_Function, call)


@_with_parts_listed
@compilable
def merge_states(
    parts: Iterable[AttentionState | tuple[Any, Any]],
    *,
    layout: str | None = None,
    target: str | None = None,
    arch: ArchChoice = None,
) -> AttentionState:
    """The state of attention over all the parts' keys, joined in the order given.

    A part may have seen no key. Sinks count in `lse`, so give them to one part only.

    Args:
        parts: What `attention_state` returns, or pairs `(out, lse)`.
        layout: That of `out`. Needed only for pairs with as many heads as queries.
    """
    first, *others = states = _states(parts)
    view, out, lse = view_of("parts[0].out", first.out), first.out, first.lse
    layout = layout_of(view, lse, [layout, *(state.layout for state in states)])
    shared = dict(dtype=view.dtype, layout=layout, target=target, arch=arch)
    if not others:
        read_pair(dict(a=out, a_lse=lse, b=out, b_lse=lse, index=0, **shared))
    for index, part in enumerate(others, 1):
        pair = dict(a=out, a_lse=lse, b=part.out, b_lse=part.lse, is_last=index == len(others))
        out, lse = _MERGE.run(dict(pair, index=index, **shared))
    return AttentionState(out, lse, layout=layout)


class _Merge(Operation):
    """Joins two states."""

    leaders = ("a", "b")

    def read(self, arguments: Arguments) -> Job:
        arrays, layout = read_pair(arguments), arguments["layout"]
        a, lse, dtype = arrays["a"], arrays["a_lse"], arrays["b"].dtype
        # Only the last result is rounded to 16 bits.
        joined = dtype if arguments["is_last"] else "float32"
        values = dict(zip(("batch", "heads", "q_len"), (1, *lse.shape)[-3:], strict=True))
        values |= dict(dim=a.shape[-1], is_bshd=int(layout == "bshd"))
        results = {"out": (a.shape, joined), "out_lse": (lse.shape, "float32")}
        axes = {x: axes_of("lse" if "lse" in x else "out", (), layout) for x in arrays | results}
        return Job(dict(a=a.dtype, b=dtype, out=joined), arrays, results, values, axes)

    def chooser(self, job: Job, site: Site, arguments: Arguments) -> Chooser:
        launcher = load(build_merge_program, site, **job.variant)
        return lambda *sizes: launcher


_MERGE = _Merge()


def _states(parts: object) -> list[AttentionState]:
    listed = list(parts) if isinstance(parts, Iterable) else []
    states = [
        AttentionState(*x) if isinstance(x, tuple | list) and len(x) == 2 else x for x in listed
    ]
    if not states or not all(isinstance(state, AttentionState) for state in states):
        raise InputError(
            "merge_states takes a list of one or more results of attention_state, or of pairs "
            f"(out, lse); found {checks.shown(parts)}."
        )
    return states
