"""Read and check what a backward call brings beside the arguments of attention."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from attngen.base import checks
from attngen.base.arrays import View, view_of
from attngen.base.errors import InputError, UnsupportedError
from attngen.calls.array_checks import check_shape, narrowed_view, side_array
from attngen.calls.call import Call
from attngen.spec import Spec
from attngen.spec.gradients import BackwardForm, backward_form, differentiated, table_gradients
from attngen.spec.operands import user_table_name


@dataclass(frozen=True)
class BackwardCall:
    spec: Spec
    call: Call
    upstream: dict[str, View]
    """Those of out, lse, grad_out and grad_lse that were given."""
    shapes: dict[str, tuple[int, ...]]
    """Of each array that gets a gradient, as it was given. A manifest's names are the keys."""
    dtypes: dict[str, str]


def names_in_wrt(wrt: object) -> tuple[str, ...]:
    if wrt is None:
        return ()
    if isinstance(wrt, str | Mapping) or not isinstance(wrt, Iterable):
        raise InputError(f"wrt must be a tuple of names; found {checks.shown(wrt)}.")
    return tuple(checks.text("Each name in wrt", name) for name in wrt)


def read_form(
    spec: Spec, target: str, backward: object, wrt: object, deterministic: object
) -> BackwardForm | None:
    """The backward program that `verify` or `autotune` is asked for, if any."""
    names, is_fixed = names_in_wrt(wrt), checks.boolean("deterministic", deterministic)
    if checks.boolean("backward", backward):
        return backward_form(spec, target, names, is_fixed)
    if names or is_fixed:
        raise InputError("wrt and deterministic are for gradients. Pass backward=True too.")
    return None


def read_backward(
    spec: Spec, call: Call, given: Mapping[str, Any], wrt: Iterable[str]
) -> BackwardCall:
    upstream = {}
    for name, label in (("out", "state.out"), ("grad_out", "grad_out")):
        if name in given:
            view = upstream[name] = view_of(label, given[name])
            check_shape(label, view, call.out_shape, "of q, with v's last axis,")
            if view.dtype != (dtype := call.arrays["q"].dtype):
                raise InputError(f"{label} must have the dtype of q, {dtype}; found {view.dtype}.")
    for name, label in (("lse", "state.lse"), ("grad_lse", "grad_lse")):
        if name in given:
            view = upstream[name] = side_array(label, given[name], "float32")
            check_shape(label, view, call.lse_shape, "[batch, heads, q_len]")
    given = {**given, **{user_table_name(name): given["inputs"][name] for name in call.inputs}}
    # The call's own views are narrowed, and have their broadcast axes cut to 1.
    views = {x: view_of(x, given[x]) for x in ("q", "k", "v", *differentiated(spec, wrt))}
    shapes = {name: view.shape for name, view in views.items()}
    return BackwardCall(spec, call, upstream, shapes, {n: x.dtype for n, x in views.items()})


def require_fixed_order(backward: BackwardCall) -> None:
    """Pairs that share an element of a table add to its gradient in whichever order they run."""
    call = backward.call
    pairs = call.batch * call.heads * call.q_len * call.kv_len
    for name in table_gradients(backward.spec, backward.shapes):
        if name != "bias" or (math.prod(backward.shapes[name]) < pairs):
            label = "a bias that broadcasts" if name == "bias" else f"the table {name[3:]!r}"
            raise UnsupportedError(
                f"The gradient of {label} is summed in no fixed order, so it cannot be "
                "deterministic. Leave that gradient out, or give these values as a bias with all "
                "four axes, and sum its gradient yourself."
            )


def arrays_of(backward: BackwardCall) -> dict[str, View]:
    """All that a kernel reads."""
    narrow = {x: narrowed_view(x, view) for x, view in backward.upstream.items() if "lse" in x}
    return backward.call.arrays | backward.upstream | narrow
