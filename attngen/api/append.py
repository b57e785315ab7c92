"""Write new tokens into a KV cache, on the device."""

from functools import lru_cache, partial
from typing import Any

import numpy as np

from attngen.api.compiling import compilable
from attngen.base import dtypes
from attngen.base.arrays import View
from attngen.base.errors import InputError
from attngen.calls.append import read_append
from attngen.compiler.programs.append import build_append_program
from attngen.dispatch.devices import device_of, place, usable_arch
from attngen.dispatch.replay import Replay, Replays, signature
from attngen.dispatch.results import first_home
from attngen.program.arch import Arch, ArchChoice
from attngen.runtime.device import Device
from attngen.runtime.launch import Launcher
from attngen.spec import Spec
from attngen.spec.rope import Rope

_ROW_ARRAYS = ("k_cache", "v_cache", "k_new", "v_new")
_replays = Replays()


@compilable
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
    given = dict(locals())
    key, handles = signature(given)
    distinct = len({handles.get(name) for name in _ROW_ARRAYS}) == len(_ROW_ARRAYS)
    if distinct and (replay := _replays.get(key)):
        replay(handles)
        return
    call = read_append(given)
    rows = [call.arrays[name] for name in _ROW_ARRAYS]
    device, limit = place(device_of(call.arrays), target, arch)
    if 0 in rows[0].shape or 0 in rows[2].shape:
        return
    for index, cache in enumerate(rows[:2]):
        if any(
            _clash(cache, other) for other in rows[index + 1 : 2 if cache.home == "host" else 4]
        ):
            raise InputError("k_cache and v_cache must each be an array of its own.")
    home = first_home([*rows[2:], *call.arrays.values()])
    launcher = _load(call.spec, device, limit, all(map(_moves_in_vectors, rows)))
    if launch := launcher.run(device.memory(home), call.sizes, call.arrays):
        _replays.keep(key, Replay(device, home, launch, {}, {}, wraps=False))


@lru_cache(maxsize=64)
def _load(spec: Spec, device: Device, limit: Arch | None, aligned: bool) -> Launcher:
    build = partial(build_append_program, spec, usable_arch(device, limit), aligned=aligned)
    return Launcher(build(), device, partial(build, sliced=True))


def _clash(a: View, b: View) -> bool:
    if a.home == b.home == "host":
        return bool(np.shares_memory(a.data, b.data))
    return a.data is b.data or (a.address != 0 and a.address == b.address)


def _moves_in_vectors(view: View) -> bool:
    steps = [view.address, *(stride * dtypes.itemsize(view.dtype) for stride in view.strides[:-1])]
    return all(step % 16 == 0 for step in steps)
