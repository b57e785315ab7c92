"""Join attention over several sets of keys, on the device."""

from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any

from attngen.api.compiling import compilable
from attngen.base import checks, dtypes
from attngen.base.arrays import View, view_of
from attngen.base.errors import InputError
from attngen.calls.array_checks import check_shape, side_array
from attngen.compiler.programs.merge import build_merge_program
from attngen.dispatch.devices import device_of, place, usable_arch
from attngen.dispatch.results import AttentionState, first_home, leader_of, like
from attngen.program.arch import Arch, ArchChoice
from attngen.runtime.device import Device
from attngen.runtime.launch import Launcher
from attngen.spec import LAYOUTS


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
    states = _states(parts)
    outs = [view_of(f"parts[{i}].out", state.out) for i, state in enumerate(states)]
    lses = [side_array(f"parts[{i}].lse", state.lse, "float32") for i, state in enumerate(states)]
    layout = _checked_layout(states, outs, lses, layout)
    named = {
        f"parts[{i}].{name}": x
        for name, xs in (("out", outs), ("lse", lses))
        for i, x in enumerate(xs)
    }
    device, limit = place(device_of(named), target, arch)
    if len(states) == 1:
        return AttentionState(states[0].out, states[0].lse, layout=layout)

    memory, (shape, dtype) = (
        device.memory(first_home(named.values())),
        (outs[0].shape, outs[0].dtype),
    )
    batch, heads, q_len = (1, *lses[0].shape)[-3:]
    values = dict(
        batch=batch, heads=heads, q_len=q_len, dim=shape[-1], is_bshd=int(layout == "bshd")
    )
    out, lse = outs[0], lses[0]
    for index in range(1, len(states)):
        # Only the last result is rounded to 16 bits.
        joined = memory.empty(shape, dtype if index == len(states) - 1 else "float32")
        arrays = dict(a=out, a_lse=lse, b=outs[index], b_lse=lses[index], out=joined)
        arrays["out_lse"] = lse = memory.empty(lse.shape, "float32")
        if joined.size:
            _load(device, limit, out.dtype, dtype, joined.dtype).run(memory, values, arrays)
        out = joined
    leader, home = leader_of([state.out for state in states], outs)
    return AttentionState(*(like(leader, home, x, device) for x in (out, lse)), layout=layout)


@lru_cache(maxsize=64)
def _load(device: Device, limit: Arch | None, *types: str) -> Launcher:
    build = partial(build_merge_program, usable_arch(device, limit), *types)
    return Launcher(build(), device, partial(build, sliced=True))


def _states(parts: object) -> list[AttentionState]:
    listed = list(parts) if isinstance(parts, Iterable) else []
    pairs = [isinstance(part, tuple | list) and len(part) == 2 for part in listed]
    states = [
        AttentionState(*x) if is_pair else x for x, is_pair in zip(listed, pairs, strict=True)
    ]
    if not states or not all(isinstance(state, AttentionState) for state in states):
        raise InputError(
            "merge_states takes a list of one or more results of attention_state, or of pairs "
            f"(out, lse); found {checks.shown(parts)}."
        )
    return states


def _checked_layout(
    states: list[AttentionState], outs: list[View], lses: list[View], layout: str | None
) -> str:
    shape, dtype = outs[0].shape, dtypes.kernel_dtype(outs[0].dtype)
    if len(shape) not in (3, 4) or not shape[-1]:
        raise InputError(f"parts[0].out must have 3 or 4 axes, the last not empty; found {shape}.")
    lse_shapes = {"bhsd": shape[:-1], "bshd": (*shape[:-3], shape[-2], shape[-3])}
    told = [name for name in (layout, *(state.layout for state in states)) if name is not None]
    if len({checks.one_of("layout", name, LAYOUTS) for name in told}) > 1:
        raise InputError('The parts must share one layout; found both "bhsd" and "bshd".')
    if not told and shape[-3] == shape[-2] > 1:
        raise InputError(f"out has the shape {shape}, which either layout could have. Pass layout.")
    layout = (
        told[0] if told else "bshd" if lses[0].shape == lse_shapes["bshd"] != shape[:-1] else "bhsd"
    )
    for index, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        check_shape(f"parts[{index}].out", out, shape, "of the first part's")
        check_shape(f"parts[{index}].lse", lse, lse_shapes[layout], "[batch, heads, q_len]")
        if out.dtype != dtype:
            raise InputError(f"The parts must share one dtype; found {dtype} and {out.dtype}.")
    return layout
