"""Where each sequence of a call lies in its arrays, worked out on the host."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from attngen.base.arrays import Array, own_values
from attngen.calls.call import Call
from attngen.spec.operands import LENGTH_ARRAYS, MAX_LENGTH, OPERANDS


@dataclass(frozen=True)
class Sequence:
    """Values are clamped as kernels clamp those of device arrays."""

    arrays: dict[str, Array]
    b: int
    array_batch: int
    q_start: int
    q_len: int
    kv_start: int
    kv_len: int
    q_offset: int

    def keys(self, array: Array, kv_head: int) -> Array:
        """The valid rows of a "bhsd" k or v."""
        if (table := self.arrays.get("page_table")) is not None:
            entries, slots = np.divmod(np.arange(self.kv_len), array.shape[2])
            pages = table[self.b, entries].clip(0, len(array) - 1)
            return np.asarray(array[pages, kv_head, slots])
        return array[self.array_batch, kv_head, self.kv_start : self.kv_start + self.kv_len]

    def positions(self, side: str) -> Array:
        """RoPE's positions for the valid rows of "q" or "kv"."""
        start, length = (self.q_start, self.q_len) if side == "q" else (self.kv_start, self.kv_len)
        if (given := self.arrays.get(f"{side}_positions")) is None:
            return np.arange(length) + (self.q_offset if side == "q" else 0)
        given = np.atleast_2d(given)
        return given[min(self.b, len(given) - 1), start : start + length]


def side_arrays(call: Call) -> dict[str, Array]:
    names = call.arrays.keys() & OPERANDS.keys()
    return {name: own_values(call.arrays[name]) for name in names}


def sequences(call: Call, arrays: dict[str, Array]) -> Iterator[Sequence]:
    for b in range(call.batch):
        q_start, q_len = _span(arrays, "q", b, call.q_len)
        kv_start, kv_len = _span(arrays, "kv", b, call.kv_len)
        offset = call.q_offset if isinstance(call.q_offset, int) else kv_len - q_len
        if "q_offset" in arrays:
            offset = min(max(int(arrays["q_offset"][b]), -MAX_LENGTH), MAX_LENGTH)
        array_batch = 0 if "cu_seqlens_q" in arrays else b
        yield Sequence(arrays, b, array_batch, q_start, q_len, kv_start, kv_len, offset)


def known_arrays(call: Call) -> dict[str, Array]:
    return {name: x for name, view in call.arrays.items() if (x := view.values) is not None}


def host_positions(call: Call, *, keys: bool) -> Iterator[tuple[str, Array]]:
    """The positions in use, as far as they are known without reading from a device."""
    on_host = known_arrays(call)
    on_device = call.arrays.keys() - on_host.keys()
    for side in ("q", "kv") if keys else ("q",):
        name = f"{side}_positions"
        needs = {name, f"{side}_lens", f"cu_seqlens_{side}"}
        if side == "q" and name not in call.arrays and not isinstance(call.q_offset, int):
            needs |= {"q_offset"} if call.q_offset == "array" else {*LENGTH_ARRAYS}
        if on_device.isdisjoint(needs):
            yield from ((name, x.positions(side)) for x in sequences(call, on_host) if x.kv_len)


def positions_end(call: Call) -> int:
    """One past the last default position. Lengths that only a device has count as the largest."""
    on_host = known_arrays(call)
    if all(name in on_host for name in LENGTH_ARRAYS if call.has(name)):
        ends = (max(x.kv_len, x.q_offset + x.q_len) for x in sequences(call, on_host))
        return max(ends, default=0)
    return max(call.kv_len, call.q_offset + call.q_len if isinstance(call.q_offset, int) else 0)


def _span(arrays: dict[str, Array], side: str, b: int, total: int) -> tuple[int, int]:
    """Where sequence `b` starts, and its valid length."""
    start, end = 0, total
    if (offsets := arrays.get(f"cu_seqlens_{side}")) is not None:
        start, end = (min(max(int(x), 0), total) for x in (offsets[b] if b else 0, offsets[b + 1]))
    lens = arrays.get(f"{side}_lens")
    return start, max(end - start if lens is None else min(int(lens[b]), end - start), 0)
