"""Write new tokens into a KV cache, on the device."""

from collections.abc import Mapping
from typing import Any, ClassVar

from attngen.api.compiling import compilable
from attngen.api.uniform_scales import scale_factors, unit_scales
from attngen.base import checks, dtypes
from attngen.base.arrays import View
from attngen.calls.against_spec import axes_in, is_plain
from attngen.calls.append import ROW_ARRAYS, read_append
from attngen.compiler.programs.append import build_append_program
from attngen.dispatch.devices import Site
from attngen.dispatch.loading import load
from attngen.dispatch.run import Arguments, Chooser, Job, Operation
from attngen.program.arch import ArchChoice
from attngen.runtime.device import Device, Memory
from attngen.spec.operands import SCALES
from attngen.spec.rope import Rope


@compilable
@checks.explaining_keywords
def append_kv(
    k_cache: Any,
    v_cache: Any,
    k_new: Any,
    v_new: Any,
    *,
    kv_lens: Any,
    page_table: Any = None,
    rope: Rope | None = None,
    layout: str | None = "bhsd",
    q_lens: Any = None,
    cu_seqlens_q: Any = None,
    q_positions: Any = None,
    rope_tables: tuple[Any, Any] | None = None,
    target: str | None = None,
    arch: ArchChoice = None,
    kv_dtype: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    compute_scales: bool | None = False,
) -> None:
    """Write each sequence's new keys and values after the `kv_lens` that it holds, in place.

    A token that has no room is an error, unless its page on the device is negative: that pads a
    batch. `kv_lens` is not changed. For a latent cache, `v_cache` and `v_new` are None.

    Args:
        page_table: [batch, max_pages]. The caches are then pools of pages.
        rope: Rotates the keys as they are written. Attend to them with `rotate="q"`.
        q_lens, cu_seqlens_q, q_positions, rope_tables: As for the step's queries, which are the
            same tokens. Positions default to `kv_lens + i`.
        kv_dtype, k_scale, v_scale: As for attention. Keys are rotated, divided by their scale,
            rounded and saturated.
        compute_scales: Write each new token's scales, for each head, from its largest element.
    """
    given = {name: x for name, x in locals().items() if x is not None}
    computes = checks.boolean("compute_scales", given.pop("compute_scales", False))
    (_SCALING_APPEND if computes else _APPEND).run(given)


class _Append(Operation):
    leaders = ROW_ARRAYS
    updates: ClassVar[tuple[str, ...]] = ROW_ARRAYS[2:]
    written = updates
    computes_scales = False

    def read(self, arguments: Arguments) -> Job:
        spec, call = read_append(dict.fromkeys(ROW_ARRAYS) | arguments, self.computes_scales)
        values = call.sizes | scale_factors(call)
        return Job(spec, call.arrays, {}, values, axes_in(spec, call), is_plain(spec, call))

    def chooser(self, job: Job, site: Site, arguments: Arguments) -> Chooser:
        aligned = all(_moves_in_vectors(x) for name, x in job.arrays.items() if name in ROW_ARRAYS)
        form = dict(aligned=aligned, compute_scales=self.computes_scales)
        launcher = load(build_append_program, site, spec=job.variant, **form)
        return lambda *sizes: launcher

    def supply(self, job: Job, device: Device, memory: Memory) -> dict[str, View]:
        return unit_scales(job, device)

    def has_work(self, arrays: Mapping[str, View]) -> bool:
        return bool(arrays["k_new"].size and arrays["k_cache"].size)


class _ScalingAppend(_Append):
    updates = written = (*_Append.updates, *SCALES)
    computes_scales = True


_APPEND, _SCALING_APPEND = _Append(), _ScalingAppend()


def _moves_in_vectors(view: View) -> bool:
    steps = [view.address, *(stride * dtypes.itemsize(view.dtype) for stride in view.strides[:-1])]
    return all(step % 16 == 0 for step in steps)
