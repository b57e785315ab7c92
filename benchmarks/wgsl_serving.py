"""The serving batches in WGSL, against the kernels that have no schedule. Timed on the device."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import attngen as ag
from attngen.runtime import open_device
from benchmarks.compare import Result, Timer, compare, fastest
from benchmarks.mixes import SERVING, Mix
from benchmarks.wgsl_decode import DIM, HEADS, KV_HEADS

PAGE, _REPEATS = 16, 3
# A batch-invariant call has no schedule.
_ALONE = {"tiles": ag.Schedule(batch_invariant=True), "decoding": ag.Schedule(decode=True)}
_PADDED = (
    "12 prompts of ~600",
    "a chunk of 512, and 127 such decodes",
    "a turn of 40 after 32,768",
)


def against_one_kernel() -> Iterator[Result]:
    return _compared(SERVING, padded=False)


def padded_against_one_kernel() -> Iterator[Result]:
    return _compared({name: SERVING[name] for name in _PADDED}, padded=True)


def _compared(mixes: dict[str, Mix], *, padded: bool) -> Iterator[Result]:
    for name, mix in mixes.items():
        timer = _Batch(mix, padded=padded).timer
        peers = {kernel: partial(timer, schedule=x) for kernel, x in _ALONE.items()}
        yield compare(name, 0, timer(), fastest(peers))


class _Batch:
    def __init__(self, mix: Mix, *, padded: bool) -> None:
        rng, (q_lens, before) = np.random.default_rng(0), np.array(mix).T
        kv_lens = q_lens + before
        held = np.full_like(q_lens, q_lens.max()) if padded else q_lens
        counts, starts = -(-kv_lens // PAGE), np.cumsum([0, *held])
        table = np.zeros((len(mix), counts.max()), int)
        table[np.arange(counts.max()) < counts[:, None]] = rng.permutation(counts.sum())
        # Random numbers for a gigabyte take seconds, so a few thousand rows repeat.
        rows = rng.standard_normal((4099, DIM), np.float32).astype(np.float16)
        q = np.resize(rows[1:], (starts[-1], HEADS, DIM))
        k, v = (np.resize(x, (counts.sum(), PAGE, KV_HEADS, DIM)) for x in (rows, rows[::-1]))
        given = q.reshape(len(mix), -1, HEADS, DIM) if padded else q
        arrays = dict(q=given, k=k, v=v, out=given, kv_lens=kv_lens, page_table=table)
        arrays |= {"q_lens": q_lens} if padded else {"cu_seqlens_q": starts}
        self._arrays = {name: ag.to_device(x, target="wgsl") for name, x in arrays.items()}
        # The first query of the first and of the last sequence, in one head.
        self._wanted = {
            starts[b]: ag.reference(
                q[starts[b], None, :1],
                *(x[table[b], :, :1].reshape(-1, 1, DIM)[: before[b] + 1] for x in (k, v)),
                layout="bshd",
            )
            for b in (0, len(mix) - 1)
        }

    def timer(self, **options: Any) -> Timer:
        self._arrays["out"].assign(0)
        call = partial(ag.attention, **self._arrays, layout="bshd", causal=True, **options)
        out = call().numpy().reshape(-1, HEADS, DIM)
        for row, wanted in self._wanted.items():
            if not np.linalg.norm(out[row, 0] - wanted) < 0.01 * np.linalg.norm(wanted):
                raise SystemExit("A side is wrong, so it is not timed.")
        return partial(open_device("wgsl").seconds, call, _REPEATS)
