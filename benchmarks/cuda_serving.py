"""The batches that serving engines make, and packed sequences."""

import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

import attngen as ag
from benchmarks.compare import Result, Timer, compare, fastest, flops_of
from benchmarks.cuda_timing import normal, timer
from benchmarks.mixes import SERVING, Mix, after, fresh, lengths


@dataclass(frozen=True)
class Heads:
    queries: int = 32
    keys: int = 8
    dim: int = 128
    causal: bool = True


PACKED: dict[str, tuple[Mix, Heads]] = {
    "40 of ~500": (fresh(lengths(40, 500, 8192)), Heads()),
    "one of 16,384, and 400 of ~30": (fresh([16384, *lengths(400, 30, 128)]), Heads()),
    "512 of ~40, 12 heads of 64": (fresh(lengths(512, 40, 512)), Heads(12, 12, 64, False)),
    "256 of 64, 16 heads of 80": (fresh([64] * 256), Heads(16, 16, 80, False)),
}


class Batch:
    """With no `page`, the keys are packed like the queries."""

    def __init__(self, mix: Mix, heads: Heads, page: int | None) -> None:
        self.mix, self.heads = mix, heads
        self.q_lens, before = np.array(mix).T
        self.kv_lens, self.q = (
            self.q_lens + before,
            normal(sum(self.q_lens), heads.queries, heads.dim),
        )
        self.options = {"cu_seqlens_q": _ints([0, *self.q_lens.cumsum()])}
        if page is None:
            self.options["cu_seqlens_kv"] = _ints([0, *self.kv_lens.cumsum()])
            self.k, self.v = (normal(sum(self.kv_lens), heads.keys, heads.dim) for _ in "kv")
            return
        counts = -(-self.kv_lens // page)
        table = np.zeros((len(mix), counts.max()), int)
        is_used = np.arange(counts.max()) < counts[:, None]
        table[is_used] = np.random.default_rng(0).permutation(counts.sum())
        self.options |= {"page_table": _ints(table), "kv_lens": _ints(self.kv_lens)}
        self.k, self.v = (normal(counts.sum(), page, heads.keys, heads.dim) for _ in "kv")

    @property
    def flops(self) -> int:
        hidden = self.q_lens * (self.q_lens - 1) // 2 * self.heads.causal
        pairs = int((self.q_lens * self.kv_lens - hidden).sum())
        return flops_of(self.heads.queries * pairs, self.heads.dim)

    def ours(self, **options: Any) -> Timer:
        """`options` may hold k and v, with the same values in another type."""
        options |= dict(layout="bshd", causal=self.heads.causal, **self.options)
        return self.checked(partial(ag.attention, self.q, **dict(k=self.k, v=self.v) | options))

    def flashinfer(self, back_end: str) -> Timer:
        from benchmarks.cuda_flashinfer import prefill  # noqa: PLC0415

        options = dict(causal=self.heads.causal, **self.options)
        return self.checked(prefill(back_end, self.q, self.k, self.v, **options))

    def flash(self, splits: int) -> Timer:
        from flash_attn.cute import flash_attn_varlen_func  # noqa: PLC0415

        names = {"cu_seqlens_kv": "cu_seqlens_k", "kv_lens": "seqused_k"}
        options: dict[str, Any] = {names.get(name, name): x for name, x in self.options.items()}
        options |= dict(max_seqlen_q=int(self.q_lens.max()), max_seqlen_k=int(self.kv_lens.max()))
        options |= dict(causal=self.heads.causal, num_splits=splits)
        return self.checked(lambda: flash_attn_varlen_func(self.q, self.k, self.v, **options)[0])

    def flash_2(self) -> Timer:
        """As PyTorch carries it. It takes no pages."""
        starts = self.options["cu_seqlens_q"], self.options["cu_seqlens_kv"]
        longest = int(self.q_lens.max()), int(self.kv_lens.max())
        arguments = (self.q, self.k, self.v, *starts, *longest, 0.0, self.heads.causal, False)
        return self.checked(lambda: torch.ops.aten._flash_attention_forward(*arguments)[0])

    def checked(self, call: Callable[[], Any]) -> Timer:
        """The first and last query of the first and of the last sequence, against the oracle."""
        out, table = call(), self.options.get("page_table")
        for b in (0, len(self.mix) - 1):
            last, keys = self.q_lens[: b + 1].sum() - 1, self.kv_lens[b]
            if table is None:
                k, v = (x[self.kv_lens[:b].sum() :][:keys] for x in (self.k, self.v))
            else:
                k, v = (x[table[b]].flatten(0, 1)[:keys] for x in (self.k, self.v))
            # The last query sees every key, so it alone would pass with no mask.
            for back in {0, self.q_lens[b] - 1}:
                row, seen = last - back, np.s_[: keys - back * self.heads.causal, -1:]
                wanted = ag.reference(self.q[row, None, -1:], k[seen], v[seen], layout="bshd")
                error = np.linalg.norm(out[row, -1].double().cpu().numpy() - wanted)
                if not error < 0.01 * np.linalg.norm(wanted):
                    raise SystemExit("A side is wrong, so it is not timed.")
        return timer(call)


def serving_batches() -> Iterator[tuple[str, Batch]]:
    return ((name, Batch(mix, Heads(), 16)) for name, mix in SERVING.items())


def serving() -> Iterator[Result]:
    for name, batch in serving_batches():
        peers = {f"FlashInfer {x}": partial(batch.flashinfer, x) for x in ("fa2", "fa3")}
        yield _against_flash(name, batch, peers)


def invariance() -> Iterator[Result]:
    for name, batch in serving_batches():
        yield compare(name, batch.flops, batch.ours(batch_invariant=True), batch.ours())


def on_mma() -> Iterator[Result]:
    """As sm_80 runs them, against the better of its two kernels that have no schedule."""
    for name, batch in serving_batches():
        ours = partial(batch.ours, arch="sm_80")
        peers = {x: partial(ours, schedule=ag.Schedule(family=x)) for x in ("mma", "decode_mma")}
        yield compare(name, 0, ours(), fastest(peers, may_refuse=True))


def packed() -> Iterator[Result]:
    for name, (mix, heads) in PACKED.items():
        batch = Batch(mix, heads, None)
        yield _against_flash(name, batch, {"FlashAttention-2": batch.flash_2})


def drawn_batches() -> Iterator[tuple[str, Batch]]:
    """No rule was fitted to these."""
    rng = random.Random(0)
    for dim, group, page in ((64, 1, 256), (64, 4, 1), (128, 7, 32), (128, 8, 4), (256, 2, 64)):
        for _ in range(2):
            chunks = [
                (rng.choice((24, 200, 1500)), rng.randrange(8000)) for _ in range(rng.randrange(3))
            ]
            decodes = after(
                rng.choice((1, 1, 3)), rng.choice((4, 40, 200)), rng.choice((300, 3000))
            )
            name = f"d{dim}, groups of {group}, pages of {page}: "
            name += f"chunks {[size for size, _ in chunks]}, {len(decodes)} × {decodes[0][0]}"
            yield name, Batch(chunks + decodes, Heads(4 * group, 4, dim), page)


def drawn_mixes() -> Iterator[Result]:
    return (_against_flash(name, batch, {}) for name, batch in drawn_batches())


def _against_flash(name: str, batch: Batch, others: Mapping[str, Callable[[], Timer]]) -> Result:
    """FlashAttention-4 runs with no splits, and with its own choice of them."""
    peers = {f"FlashAttention-4, num_splits={n}": partial(batch.flash, n) for n in (1, 0)}
    return compare(name, batch.flops, batch.ours(), fastest({**peers, **others}))


def _ints(values: Any) -> torch.Tensor:
    return torch.tensor(np.array(values), dtype=torch.int32, device="cuda")
