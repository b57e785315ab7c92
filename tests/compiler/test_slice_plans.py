"""A manifest's slices at real sizes and limits, with nothing launched."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import attngen as ag
from attngen import variants
from attngen.base.arrays import packed_strides
from attngen.runtime.launch import Launcher
from attngen.runtime.webgpu.slices import slices_of

SPECS = {
    "plain": dict(head_dim=64),
    "grouped rope": dict(
        head_dim=128, dtype="float16", q_heads_per_kv=4, rope=ag.Rope(style="half"), takes=("lse",)
    ),
    "odd sizes": dict(head_dim=7, v_head_dim=301, dtype="bfloat16", q_heads_per_kv=3),
}
PLACES = ("first_batch", "first_head", "first_row", "first_key")
COUNTS = ("slice_batch", "slice_heads", "slice_rows", "slice_keys")


def plan(spec, program, limits, batch, kv_heads, q_len, kv_len, **findings):
    heads = kv_heads * spec.q_heads_per_kv
    shapes = {f"in_{name}": (kv_len,) for name in spec.inputs}
    v_dim = spec.v_head_dim or spec.head_dim
    for name, count, length, dim in (
        ("q", heads, q_len, spec.head_dim),
        ("k", kv_heads, kv_len, spec.head_dim),
        ("v", kv_heads, kv_len, v_dim),
        ("out", heads, q_len, v_dim),
    ):
        middle = (count, length) if spec.layout == "bhsd" else (length, count)
        shapes[name] = (batch, *middle, dim)
    executable = SimpleNamespace(wants=lambda names: {x: x for x in names}, prepare=dict)
    launcher = Launcher(program, SimpleNamespace(values=limits, load=lambda _: executable))
    sizes = dict(batch=batch, heads=heads, q_len=q_len, kv_len=kv_len)
    layouts = tuple((name, shape, packed_strides(shape)) for name, shape in shapes.items())
    return sizes, list(slices_of(program.manifest, launcher.prepare(sizes, layouts) | findings))


@pytest.mark.parametrize("decode", [False, True], ids=["prefill", "decode"])
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("name", SPECS)
def test_slices_cover_the_call_once_and_keep_to_the_limits(name, layout, decode):
    spec, rng = ag.Spec(**SPECS[name], layout=layout), np.random.default_rng(0)
    program = ag.emit(spec, schedule=ag.Schedule(decode=decode), sliced=True)
    pair_work = 2 * (spec.head_dim + (spec.v_head_dim or spec.head_dim))
    for _ in range(6):
        # Up to 2**36 pairs, shared out among the axes in any way, in arrays of up to 2**23 rows.
        powers = np.minimum(rng.dirichlet([0.3, 0.3, 1, 1]) * 36, [12, 6, 4 if decode else 21, 22])
        powers[:2] = np.clip(powers[:2], 0, (23 - powers[2:].max()) / 2)
        binding = int(rng.choice([2**27, 2**31 - 16]))
        limits = dict(max_binding_bytes=binding, max_work=2**39)
        sizes, slices = plan(spec, program, limits, *(int(2**x) for x in powers))
        boxes = [
            [(x.values[a], x.values[n]) for a, n in zip(PLACES, COUNTS, strict=True)]
            for x in slices
        ]
        runs = [sorted(set(axis)) for axis in zip(*boxes, strict=True)]
        assert len({*map(tuple, boxes)}) == len(boxes) == math.prod(map(len, runs))
        for run, total in zip(runs, sizes.values(), strict=True):
            assert [*(first for first, _ in run), total] == [0, *map(sum, run)]
        for part in slices:
            bound = part.nbytes | {array: window.size for array, window in part.windows.items()}
            assert max(bound.values()) <= binding
            assert math.prod(part.values[n] for n in COUNTS) * pair_work <= limits["max_work"]


@pytest.mark.parametrize("group", [1, 4])
def test_slices_of_a_long_prefill_fill_a_large_gpu(group):
    spec = ag.Spec(head_dim=128, dtype="float16", causal=True, q_heads_per_kv=group)
    limits = dict(max_binding_bytes=2**31 - 16, max_work=2**40)
    _, slices = plan(
        spec, ag.emit(spec, arch="desktop", sliced=True), limits, 1, 32 // group, 2**17, 2**17
    )
    assert min(part.values["work_count"] for part in slices) >= 1024
    assert len(slices) < 400


@pytest.mark.parametrize("work", [2**37, 2**40])
def test_surveyed_documents_need_slices_in_proportion_to_their_length(work):
    inputs = {"document_ids": ag.Input("int32", 1)}
    spec = ag.Spec(head_dim=64, dtype="float16", mask_mod=variants.documents(), inputs=inputs)
    program = ag.emit(spec, arch="desktop", sliced=True)

    def slices(length, **findings):
        limits = dict(max_binding_bytes=2**31 - 16, max_work=work)
        return len(plan(spec, program, limits, 1, 4, length, length, **findings)[1])

    short, long = (slices(n, surveyed_keys=10_240) for n in (409_600, 1_024_000))
    assert long <= 2.5 * short + 4
    assert long <= 1.5 * 4 * 1_024_000 * 10_240 * 288 / work
    # A host that makes no survey plans for every pair.
    assert slices(102_400) >= 4 * 102_400**2 * 288 / work
    limits = dict(max_binding_bytes=2**31 - 16, max_work=work)
    _, longest = plan(spec, program, limits, 1, 1, 2**22, 2**22, surveyed_keys=256)
    assert max(part.nbytes["summary"] for part in longest) <= 2**28
