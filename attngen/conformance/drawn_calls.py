"""The shapes and arrays of a call, drawn at random around the edges of a kernel's tiles."""

import random
from dataclasses import replace
from typing import Any

import numpy as np

from attngen.base.arrays import Array
from attngen.conformance.random_functions import TABLES
from attngen.oracle.samples import (
    FILLS,
    Sample,
    in_cache,
    make_sample,
    sample_kv_heads,
    with_plain_cache,
)
from attngen.program.schedule import Schedule
from attngen.spec import Spec, is_packed, is_paged, value_dim

_PAGE_SIZES = (1, 2, 5, 16, 16, 32, 64, 100, 256)
# Multiply-adds, with a score's other work counted as 128. The oracle takes about 0.1 s for these.
_MOST_WORK = 2**27
_MOST_CACHE_ELEMENTS = 2**21


def draw_call(spec: Spec, schedule: Schedule, rng: random.Random) -> tuple[Sample, str]:
    """The arrays, and a line that describes them."""
    shape, fill = _shape(spec, schedule, rng), rng.choice(FILLS)
    cached, spec = spec, with_plain_cache(spec)
    unpacked = [name for name in spec.takes if not name.startswith("cu_seqlens")]
    sample = make_sample(
        replace(spec, takes=tuple(unpacked)),
        **shape,
        fill=fill,
        inputs={name: table for name, table in TABLES.items() if name in spec.inputs},
        seed=rng.getrandbits(32),
        page_size=rng.choice(_PAGE_SIZES),
    )
    _vary_options(spec, sample.options, rng, shape)
    if is_packed(spec):
        sample = _packed(spec, sample, rng)
    elif shape["batch"] == 1 and rng.random() < 0.3:
        k, v = (x if is_paged(spec) else x[0] for x in (sample.k, sample.v))
        sample = Sample(sample.q[0], k, v, sample.options)
    if cached != spec:
        sample = in_cache(cached, sample, rng.getrandbits(32))
    return sample, ", ".join([fill, *(f"{name} {size}" for name, size in shape.items())])


def _shape(spec: Spec, schedule: Schedule, rng: random.Random) -> dict[str, Any]:
    def near(tile: int, most: int) -> int:
        edge = max(rng.randint(1, most) * tile + rng.randint(-1, 1), 1)
        return rng.choices([edge, rng.randint(1, most * tile), rng.randint(1, 4)], (6, 3, 1))[0]

    width = spec.head_dim + value_dim(spec)
    while True:
        batch = rng.choice((1, 1, 2, 3, 5))
        kv_heads = sample_kv_heads(spec, rng.choice((1, 1, 2, 3)))
        q_len, kv_len = near(schedule.tile_q or 1, 3), near(schedule.tile_kv or 1, 9)
        if rng.random() < (0.35 if schedule.decode else 0.05):
            # Enough keys for several blocks to share a row.
            kv_len = near(512, 12)
        elif rng.random() < 0.15:
            kv_len = q_len
        work = batch * kv_heads * spec.q_heads_per_kv * q_len * kv_len * (width + 128)
        if work <= _MOST_WORK and batch * kv_heads * kv_len * width <= _MOST_CACHE_ELEMENTS:
            break
    shape = dict(batch=batch, kv_heads=kv_heads, q_len=q_len, kv_len=kv_len)
    if rng.random() < 0.05:
        shape[rng.choice(["q_len", "kv_len", *["batch"] * (not is_packed(spec))])] = 0
    return shape


def _vary_options(
    spec: Spec, options: dict[str, Any], rng: random.Random, shape: dict[str, int]
) -> None:
    """Other forms of what `make_sample` gives in one."""
    numbers = np.random.default_rng(rng.getrandbits(32))
    if rng.random() < 0.2:
        options["scale"] = rng.choice((0.0, 0.05, 0.5, -0.3))
    if "rope_tables" not in spec.takes or "q_positions" in spec.takes:
        low, high = -shape["q_len"] - 2, shape["kv_len"] + 2
        offsets: list[Any] = ["end", "end", 0, rng.randint(low, high)]
        if "q_offset" in spec.takes:
            offsets += [numbers.integers(low, high, shape["batch"])] * 6
        options["q_offset"] = rng.choice(offsets)
    if "bias" in options and rng.random() < 0.4:
        options["bias"][numbers.random(options["bias"].shape) < 0.3] = -np.inf
    if "mask" in options and rng.random() < 0.3:
        heads = shape["kv_heads"] * spec.q_heads_per_kv
        options["mask"] = options["mask"] & (
            numbers.random((heads, 1, options["mask"].shape[3])) < 0.8
        )
    for name in ("mask", "bias"):
        if name in options and options[name].size:
            array = options[name][tuple(slice(rng.choice((None, None, 1))) for _ in range(4))]
            options[name] = array[0] if len(array) == 1 and rng.random() < 0.5 else array
    for name in ("q_positions", "kv_positions"):
        if name in options and "rope_tables" not in options and rng.random() < 0.5:
            # Near enough to the start for either of LongRoPE's lists.
            options[name] %= rng.choice((16, 100, 301))
        if name in options and options[name].size and not is_packed(spec) and rng.random() < 0.3:
            options[name] = options[name][0]
    if spec.sinks and rng.random() < 0.3:
        options["sinks"][0] = rng.choice((-np.inf, 30))


def _packed(spec: Spec, sample: Sample, rng: random.Random) -> Sample:
    """Cuts each sequence of a "bshd" batch short, and joins them. NaN may follow the last."""
    arrays, options = dict(q=sample.q, k=sample.k, v=sample.v), sample.options
    for side, names, axis in (("q", "q", -2), ("kv", "kv", -1)):
        if f"cu_seqlens_{side}" not in spec.takes:
            continue
        batch, most = arrays[names[0]].shape[:2]
        valid = options.get(f"{side}_lens", [0] * batch)
        rooms = [rng.choice((int(n), most, most, rng.randint(int(n), most))) for n in valid]
        spare = min(rng.choice((0, 0, 3)), most)
        for name in names:
            arrays[name] = _joined(arrays[name], rooms, spare, np.nan)
        if (name := f"{side}_positions") in options:
            options[name] = _joined(options[name], rooms, spare, 0)
        for name in options.keys() & {"mask", "bias"}:
            longest = options[name].swapaxes(axis, 0)[: max(*rooms, 1)]
            options[name] = longest.swapaxes(axis, 0)
        options[f"cu_seqlens_{side}"] = np.cumsum([0, *rooms])
    return Sample(arrays["q"], arrays["k"], arrays["v"], options)


def _joined(array: Array, lengths: list[int], spare: int, filler: float) -> Array:
    tail = np.full((spare, *array.shape[2:]), filler, array.dtype)
    return np.concatenate([*(rows[:n] for rows, n in zip(array, lengths, strict=True)), tail])
