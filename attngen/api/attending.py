"""Attention as an operation: by keywords, or by a spec that was compiled."""

from collections.abc import Mapping
from functools import cache
from numbers import Real
from typing import Any

import numpy as np

from attngen.api.keywords import AttentionOptions
from attngen.api.uniform_scales import scale_factors, unit_scales
from attngen.base import checks, dtypes
from attngen.base.arrays import View, is_torch
from attngen.base.errors import InputError, NeedsTorch
from attngen.calls.against_spec import axes_in, check_call, check_values, is_plain, spec_for
from attngen.calls.attention import notice_latent_view, read_call, read_call_for
from attngen.calls.call import Call
from attngen.calls.precision import check_precision, watch_wide_tables
from attngen.dispatch.devices import Site
from attngen.dispatch.loading import Repertoire
from attngen.dispatch.replay import swapped
from attngen.dispatch.results import AttentionState
from attngen.dispatch.run import Arguments, Chooser, Job, Operation
from attngen.dispatch.schedules import winners_for
from attngen.program.schedule import as_schedule
from attngen.runtime import open_device
from attngen.runtime.device import Device, Memory
from attngen.spec import Spec
from attngen.spec.operands import PER_CALL

_KEYWORDS = tuple(AttentionOptions.__annotations__)
# No keyword, but an argument of attngen.torch's: from CUDA tensors of [batch, heads, length, dim],
# make a result of [batch, length, heads, dim].
BY_TOKEN = "out by token"


def describe(
    q: Any, k: Any, v: Any, options: Mapping[str, Any], *, lse: bool = False, exact: bool = False
) -> tuple[Spec, Call]:
    """The spec and the checked call that keywords stand for. `exact` admits float64."""
    checks.known_keys("keyword", options, _KEYWORDS)
    layout = options.get("layout")
    call = read_call(q, k, v, "bhsd" if layout is None else layout, options)
    notice_latent_view(call, options)
    dtype = call.arrays["q"].dtype
    if exact and dtype == "float64":
        dtype = "float32"
    if dtype not in dtypes.KERNEL_DTYPES:
        names, them = ("q, k and v have", "them") if dtype == call.kv_dtype else ("q has", "it")
        raise InputError(
            f"{names} the dtype {dtype}. Convert {them} to float32, float16 or bfloat16."
        )
    if call.kv_dtype == "float64" and not exact:
        raise InputError(
            "k and v have the dtype float64. Convert them to float32 or a narrower one."
        )
    spec = spec_for(call, options, lse=lse, dtype=dtype)
    check_values(spec, call)
    return spec, call


def describe_for(
    spec: Spec, q: Any, k: Any, v: Any, options: Mapping[str, Any]
) -> tuple[Spec, Call]:
    """`describe`, for a kernel that was compiled for `spec`."""
    checks.known_keys("per-call keyword", options, PER_CALL)
    call = read_call_for(spec, q, k, v, options)
    check_call(spec, call)
    check_values(spec, call)
    return spec, call


def attention_values(spec: Spec, call: Call) -> dict[str, Any]:
    """A manifest's sizes and scalars."""
    values = dict[str, Any](call.sizes) | scale_factors(call)
    if call.q_offset is not None or "q_offset" in spec.takes:
        values["align_end"] = int(call.q_offset in (None, "end"))
    if isinstance(call.q_offset, int):
        values["q_shift"] = call.q_offset
    if call.scale is not None:
        values["scale"] = call.scale
    return values


class _Attention(Operation):
    leaders = ("q", "k", "v", "out")
    written = ("out",)

    def __init__(self, *, lse: bool) -> None:
        super().__init__()
        self._lse = lse

    def state(self, arguments: Arguments, layout: str = "bhsd") -> AttentionState:
        *made, lse = self.run(arguments)
        out = made[0] if made else arguments["out"]
        return AttentionState(out, lse, layout=arguments.get("layout") or layout)

    def read(self, arguments: Arguments) -> Job:
        options = dict(arguments)
        by_token = options.pop(BY_TOKEN, False)
        if self._has_dropout(options) and options.get("seed") is None and is_torch(options["q"]):
            raise NeedsTorch("dropout needs a seed.")
        spec, call = self._describe(options.pop("q"), options.pop("k"), options.pop("v"), options)
        check_precision(spec, call, may_wait_for)
        arrays, results, values = dict(call.arrays), {}, attention_values(spec, call)
        if call.out is None:
            results["out"] = (call.out_shape, spec.dtype)
        elif call.out.dtype != spec.dtype:
            raise InputError(f"out must have the dtype of q, {spec.dtype}; found {call.out.dtype}.")
        else:
            arrays["out"] = call.out
        if "lse" in spec.takes:
            results["lse"] = (call.lse_shape, "float32")
        axes, plain = axes_in(spec, call), is_plain(spec, call)
        if by_token:
            results["out"], axes["out"] = (
                (swapped(call.out_shape), spec.dtype),
                swapped(axes["out"]),
            )
        views = (("v", "k"),) if spec.v_in_k and "v" in arrays else ()
        return Job(spec, arrays, results, values, axes, plain, call.was_read_back, views, by_token)

    def _describe(self, q: Any, k: Any, v: Any, options: Arguments) -> tuple[Spec, Call]:
        return describe(q, k, v, options, lse=self._lse)

    def _has_dropout(self, options: Arguments) -> bool:
        return isinstance(chance := options.get("dropout"), Real) and chance != 0

    def chooser(self, job: Job, site: Site, arguments: Arguments) -> Chooser:
        wanted = as_schedule(arguments.get("schedule"), arguments.get("batch_invariant"))
        return Repertoire(job.variant, site, wanted, winners_for(job.variant, site, wanted)).choose

    def supply(self, job: Job, device: Device, memory: Memory) -> dict[str, View]:
        watch_wide_tables(job.variant, job.arrays, memory)
        supplied = unit_scales(job, device)
        if "q_offset" in job.variant.takes and "q_offset" not in job.arrays:
            supplied["q_offset"] = _zero_offsets(device, job.values["batch"].bit_length())
        return supplied


class CompiledAttention(_Attention):
    def __init__(self, repertoire: Repertoire) -> None:
        super().__init__(lse="lse" in repertoire.spec.takes)
        self.repertoire = repertoire

    def _describe(self, q: Any, k: Any, v: Any, options: Arguments) -> tuple[Spec, Call]:
        return describe_for(self.repertoire.spec, q, k, v, options)

    def _has_dropout(self, options: Arguments) -> bool:
        return bool(self.repertoire.spec.dropout)

    def site(self, home: Device | None, arguments: Arguments) -> Site:
        device = self.repertoire.site.device
        if home and home is not device:
            raise InputError(
                f"This kernel runs on {device.name} ({device.arch.target}), and the arrays are on "
                f"another device, {home.name} ({home.arch.target}). Compile a kernel there."
            )
        return self.repertoire.site

    def chooser(self, job: Job, site: Site, arguments: Arguments) -> Chooser:
        return self.repertoire.choose


def may_wait_for(view: View) -> bool:
    return not open_device("cuda", view.device).memory(view.home).is_capturing  # type: ignore[attr-defined]


@cache
def _zero_offsets(device: Device, bits: int) -> View:
    """Stands in for an array of offsets. Kept for good, since a CUDA graph may refer to it."""
    view = device.memory("ours").empty((2**bits,), "int32")
    device.write(view, np.zeros(view.shape, np.int32))
    view.owner = device
    return view


ATTENTION, ATTENTION_STATE = _Attention(lse=False), _Attention(lse=True)


def forget_replays() -> None:
    """Makes calls choose their schedules anew."""
    ATTENTION.forget()
    ATTENTION_STATE.forget()
