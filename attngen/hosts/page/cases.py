"""The inputs and oracle results that the page embeds.

Large random arrays repeat with a prime period, so they compress to about the size of one period.
"""

import base64
import gzip
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from attngen.base.arrays import Array
from attngen.hosts.page.sample_call import HostCall, host_call
from attngen.oracle.samples import (
    Sample,
    in_cache,
    longest_sample,
    make_sample,
    whole_sample,
    with_plain_cache,
)
from attngen.oracle.tile_map import KINDS, tile_map
from attngen.oracle.tolerance import expect
from attngen.program import Record
from attngen.program.schedule import Shape
from attngen.spec import Spec, traced_functions
from attngen.spec.operands import SCALES

_PERIOD = 4093
# Compared elements in a case. The probe's results compress well, and each shows one key.
_MOST_COMPARED = {"normal": 2**14, "sharp": 2**14, "probe": 2**17}
_PAGE_SIZE = 16
_PICTURE, _LONGEST_PICTURED = (256, 256), 8192
# A call's own values of these decide which pairs it hides.
_HIDING_ARRAYS = ("mask", "q_lens", "kv_lens", "cu_seqlens_q", "cu_seqlens_kv")

Tables = Mapping[str, Any] | None


def check_cases(spec: Spec, manifest: Record, inputs: Tables) -> list[Record]:
    """Their lengths span several of the largest tiles that a candidate has."""
    reach = min(max(distance or 0 for distance in spec.window or (0,)), 1024)
    cases = [
        ("normal", 131, 131),
        ("probe", 259, 259),
        ("sharp", 67, 385 + reach),
        ("probe", 5, 385 + reach),
        ("normal", 70, 15),
        ("sharp", 1, 1201 + reach),
    ]
    return [_check_case(spec, manifest, inputs, seed, *case) for seed, case in enumerate(cases)]


def timing_case(spec: Spec, manifest: Record, inputs: Tables, shape: Shape) -> Record:
    made = host_call(spec, manifest, _whole_sample(spec, inputs, shape))
    # No value of these steers a kernel, so one period stands for all.
    arrays = _arrays(made, periodic=("q", "k", "v", "bias", *SCALES))
    return {"shape": shape._asdict(), "sizes": made.sizes, "arrays": arrays}


def mask_picture(spec: Spec, manifest: Record, inputs: Tables, shape: Shape) -> Record:
    lengths = [min(length, _LONGEST_PICTURED) for length in (shape.q_len, shape.kv_len)]
    sample = _whole_sample(spec, inputs, Shape(1, spec.q_heads_per_kv, *lengths))
    tile = (manifest["schedule"]["tile_q"], manifest["schedule"]["tile_kv"])
    found = tile_map(spec, host_call(spec, manifest, sample).call, tile, _PICTURE)
    function = traced_functions(spec).get("mask_mod")
    return {
        "lengths": found.lengths,
        "shortened_from": max(shape[2:]) > _LONGEST_PICTURED and shape[2:],
        "stand_ins": [name for name in _HIDING_ARRAYS if name in spec.takes],
        "random_tables": [
            x for x in (function.tables if function else ()) if x not in (inputs or ())
        ],
        "family": manifest["schedule"]["family"],
        "tile": tile,
        "cells": found.shares.shape,
        "visible": found.visible_pairs / (found.lengths[0] * found.lengths[1]),
        "tiles": {kind: int((found.kinds == index).sum()) for index, kind in enumerate(KINDS)},
        "shares": _packed(np.round(255 * found.shares).astype(np.uint8)),
        "kinds": _packed(found.cell_kinds().astype(np.uint8)),
    }


def _whole_sample(spec: Spec, inputs: Tables, shape: Shape) -> Sample:
    sample = whole_sample(with_plain_cache(spec), shape, inputs=inputs, page_size=_PAGE_SIZE)
    return in_cache(spec, _repeating(sample, rows=False))


def _check_case(
    spec: Spec, manifest: Record, inputs: Tables, seed: int, fill: str, q_len: int, kv_len: int
) -> Record:
    q_len, kv_len = (min(length, longest_sample(spec)) for length in (q_len, kv_len))
    plain = with_plain_cache(spec)
    sample = make_sample(
        plain, q_len=q_len, kv_len=kv_len, fill=fill, inputs=inputs, seed=seed, lengthens=True
    )
    made = host_call(spec, manifest, in_cache(spec, _repeating(sample, rows=fill != "probe"), seed))
    return {
        "name": f"{fill}, q_len {q_len}, kv_len {kv_len}",
        "sizes": made.sizes,
        "arrays": _arrays(made),
        "expected": _expected(spec, made, _MOST_COMPARED[fill]),
    }


def _expected(spec: Spec, made: HostCall, most: int) -> Record:
    oracle = expect(spec, made.call, tight=True)
    results = {"out": (oracle.out, oracle.out_bound), "lse": (oracle.lse, oracle.lse_bound)}
    return {name: _sampled(*results[name], most) for name in made.outputs}


def _sampled(values: Array, bounds: Array, most: int) -> Record:
    """Every `step`th element. Rounding only ever narrows a bound."""
    step = -(-values.size // most)
    while np.gcd(step, values.shape[-1]) > 1:
        step += 1
    exact, bounds = values.reshape(-1)[::step], bounds.reshape(-1)[::step]
    stored = exact.astype(np.float32)
    with np.errstate(invalid="ignore"):
        room = np.nan_to_num(bounds - np.abs(stored - exact)).clip(0) * (1 - 2**-20)
    return {
        "step": step,
        "may_be_nan": bool(np.isnan(values).any()),
        "values": _packed(stored),
        "bounds": _packed(room.astype(np.float32).view(np.uint32) & np.uint32(0xFFFF0000)),
    }


def _repeating(sample: Sample, *, rows: bool) -> Sample:
    options = dict(sample.options)
    if "bias" in options:
        options["bias"] = _periodic(options["bias"])
    if "rope_tables" in options:
        options["rope_tables"] = tuple(map(_periodic, options["rope_tables"]))
    q, v = (_periodic(array) if rows else array for array in (sample.q, sample.v))
    return replace(sample, q=q, k=_periodic(sample.k), v=v, options=options)


def _periodic(array: Array) -> Array:
    """Padding keeps its NaN."""
    padding = np.isnan(array)
    return np.where(padding, array, np.resize(array[~padding][:_PERIOD], array.shape))


def _arrays(made: HostCall, periodic: tuple[str, ...] = ()) -> Record:
    """The page fills each array by repeating its `pattern`."""
    patterns = made.inputs | {name: x.flat[:1] for name, x in made.outputs.items()}
    patterns |= {name: x.flat[-_PERIOD:] for name, x in made.inputs.items() if name in periodic}
    return {
        name: {"shape": x.shape, "dtype": x.dtype.name, "pattern": _packed(patterns[name])}
        for name, x in (made.inputs | made.outputs).items()
    }


def _packed(array: Array) -> str:
    return base64.b64encode(gzip.compress(array.tobytes(), 6, mtime=0)).decode()
