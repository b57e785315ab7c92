"""Write new tokens into a KV cache, on the device."""

from typing import Any

from attngen.api.compiling import compilable
from attngen.base import checks, dtypes
from attngen.base.arrays import View
from attngen.calls.against_spec import axes_in, is_plain
from attngen.calls.append import ROW_ARRAYS, read_append
from attngen.compiler.programs.append import build_append_program
from attngen.dispatch.devices import Site
from attngen.dispatch.loading import load
from attngen.dispatch.run import Arguments, Chooser, Job, Operation
from attngen.program.arch import ArchChoice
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
) -> None:
    """Write each sequence's new keys and values after the `kv_lens` that it holds, in place.

    A token that has no room is an error, unless its page on the device is negative: that pads a
    batch. `kv_lens` is not changed.

    Args:
        page_table: [batch, max_pages]. The caches are then pools of pages.
        rope: Rotates the keys as they are written. Attend to them with `rotate="q"`.
        q_lens, cu_seqlens_q, q_positions, rope_tables: As for the step's queries, which are the
            same tokens. Positions default to `kv_lens + i`.
    """
    _APPEND.run({name: value for name, value in locals().items() if value is not None})


class _Append(Operation):
    leaders, updates = ROW_ARRAYS, ROW_ARRAYS[2:]

    def read(self, arguments: Arguments) -> Job:
        spec, call = read_append(dict.fromkeys(ROW_ARRAYS) | arguments)
        return Job(spec, call.arrays, {}, call.sizes, axes_in(spec, call), is_plain(spec, call))

    def chooser(self, job: Job, site: Site, arguments: Arguments) -> Chooser:
        aligned = all(_moves_in_vectors(job.arrays[name]) for name in ROW_ARRAYS)
        launcher = load(build_append_program, site, spec=job.variant, aligned=aligned)
        return lambda *sizes: launcher


_APPEND = _Append()


def _moves_in_vectors(view: View) -> bool:
    steps = [view.address, *(stride * dtypes.itemsize(view.dtype) for stride in view.strides[:-1])]
    return all(step % 16 == 0 for step in steps)
