"""The tuner on CUDA: how near the defaults are to its winners, and those to the best."""

from collections.abc import Iterator
from functools import partial
from unittest import mock

import attngen as ag
from attngen.dispatch.devices import place
from attngen.program.schedule import Shape
from attngen.tuning import search
from attngen.tuning.workload import workload_for
from benchmarks.compare import Result, compare, dense_pairs, flops_of

# batch, heads, query heads to a KV head, length, head_dim, causal
SHAPES = (
    (4, 32, 1, 4096, 64, True),
    (64, 12, 1, 197, 64, False),
    (1, 12, 1, 197, 64, False),
    (1, 16, 1, 1370, 128, False),
    (8, 16, 1, 1370, 72, False),
    (1, 28, 7, 3000, 96, True),
    (1, 4, 1, 65536, 128, True),
)
POOR = ag.Schedule(family="mma", tile_q=16, tile_kv=16, threads=32)


def defaults_against_tuned(budget: float = 10) -> Iterator[Result]:
    for case in SHAPES:
        spec, shape = _problem(*case)
        default = search.default_schedule(spec, place(None, "cuda", None), shape)
        yield _compared(spec, shape, default, _search(spec, shape, budget))


def poor_start_against_exhaustive() -> Iterator[Result]:
    spec, shape = _problem(4, 16, 1, 4096, 128, True)
    with mock.patch.object(search, "default_schedule", return_value=POOR):
        found = _search(spec, shape, budget=30)
    yield _compared(spec, shape, found, _search(spec, shape, budget=1e6))


def _problem(
    batch: int, heads: int, group: int, length: int, dim: int, causal: bool
) -> tuple[ag.Spec, Shape]:
    spec = ag.Spec(head_dim=dim, dtype="bfloat16", q_heads_per_kv=group, causal=causal)
    return spec, Shape(batch, heads, length, length)


def _search(spec: ag.Spec, shape: Shape, budget: float) -> ag.Schedule:
    """Stores nothing, so the suites that follow still measure the defaults."""
    _, best = search.Search(spec, place(None, "cuda", None), shape, None, budget).run(
        lambda _: None
    )
    return best.schedule


def _compared(spec: ag.Spec, shape: Shape, ours: ag.Schedule, peer: ag.Schedule) -> Result:
    workload = workload_for(spec, place(None, "cuda", None), shape, None)
    kernels = [ag.compile(spec, target="cuda", schedule=schedule) for schedule in (ours, peer)]
    name = f"{shape.batch} × {shape.heads} × {shape.q_len:,}, d{spec.head_dim}"
    name += " causal" * spec.causal
    tiles = " against ".join(f"{s.family} {s.tile_q}x{s.tile_kv}" for s in (ours, peer))
    flops = flops_of(dense_pairs(shape.batch, shape.heads, shape.q_len, spec.causal), spec.head_dim)
    return compare(f"{name}: {tiles}", flops, *(partial(workload.seconds, k, 7) for k in kernels))
