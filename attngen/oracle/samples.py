"""Inputs made to expose faults, for any spec."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from attngen.base import checks, dtypes
from attngen.base.arrays import Array, to_host, view_of
from attngen.base.errors import InputError
from attngen.calls.attention import read_call_for
from attngen.calls.call import Call
from attngen.expr.lists import lists_of
from attngen.expr.node import walk
from attngen.oracle.caches import quantized, token_scales
from attngen.program.schedule import Shape
from attngen.spec import (
    Input,
    Spec,
    cache_type,
    converts_cache,
    is_packed,
    is_paged,
    traced_functions,
    value_dim,
)
from attngen.spec.operands import MAX_LENGTH, OPERANDS, PAIR_AXES, SCALES, Operand
from attngen.spec.pairs import claimed_counts, direct_indices_of
from attngen.spec.rope import length_limit, rotated_width

# How q, k and v are filled. "sharp" has the sizes of real models: elements near 20, scores near 50.
# "probe" has equal scores and one-hot values, so each key's presence shows in the output by itself.
FILLS = ("normal", "sharp", "probe")
_PAGE_SIZES = (16, 1, 7, 200)
# Queries stand less than this far past the last key.
_MOST_LEAD = 4
_MOST_LISTED = 2048
_LIST_SHAPE = (1, 1, 5, 6)
_LAID_OUT_LATER = ("cu_seqlens_q", "cu_seqlens_kv", "page_table", "lse")
_PARTIAL = ("log", "log2", "sqrt", "pow", "div")


@dataclass(frozen=True)
class Sample:
    q: Array
    k: Array
    v: Any
    """None if the values lie in k."""
    options: dict[str, Any]

    def call_for(self, spec: Spec) -> Call:
        return read_call_for(spec, self.q, self.k, self.v, self.options)


def map_arrays(function: Callable[[Array], Any], value: Any) -> Any:
    """`value`, such as a sample's options, with `function` applied to each array in it."""
    if isinstance(value, dict):
        return {name: map_arrays(function, item) for name, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map_arrays(function, item) for item in value)
    return value if value is None or type(value) in (str, int, float) else function(value)


def make_sample(
    spec: Spec,
    *,
    q_len: int,
    kv_len: int,
    batch: int = 2,
    kv_heads: int | None = None,
    fill: str = "normal",
    ragged: bool = True,
    inputs: Mapping[str, Any] | None = None,
    seed: int = 0,
    page_size: int | None = None,
    lengthens: bool = False,
) -> Sample:
    """With `ragged`, the spec's side arrays shorten and mask sequences, and padding is NaN.

    With `lengthens`, `inputs` that were made for a smaller call repeat their last entries.
    """
    if not isinstance(inputs, Mapping | None):
        raise InputError(f"inputs must be a dict of arrays by name; found {checks.shown(inputs)}.")
    cached, spec = spec, with_plain_cache(spec)
    rng = np.random.default_rng(seed)
    page_size = page_size or _PAGE_SIZES[seed % len(_PAGE_SIZES)]
    if is_paged(spec):
        if kv_len + -kv_len % page_size > longest_sample(spec):
            page_size = math.gcd(page_size, kv_len)
        kv_len += -kv_len % page_size
    kv_heads = sample_kv_heads(spec) if kv_heads is None else kv_heads
    heads = kv_heads * spec.q_heads_per_kv
    q, k, v = (
        normal(rng, (batch, count, length, dim))
        for count, length, dim in (
            (heads, q_len, spec.head_dim),
            (kv_heads, kv_len, spec.head_dim),
            (kv_heads, kv_len, value_dim(spec)),
        )
    )
    if fill == "sharp":
        q, k = 4 * q, 4 * k
    if fill == "probe":
        keys = np.arange(kv_len)
        q, v = np.zeros_like(q), np.zeros_like(v)
        v[:, :, keys, keys % v.shape[-1]] = rng.choice([-1, 1], (batch, kv_heads, kv_len))

    options = _side_arrays(spec, rng, (batch, heads, q_len, kv_len), ragged)
    shapes = table_shapes(spec, batch, heads, q_len, kv_len)
    tables = {name: _table(entry, rng, shapes[name]) for name, entry in spec.inputs.items()}
    tables |= _lists(spec, rng, shapes, kv_len) | dict(inputs or {})
    options["inputs"] = _lengthened(spec, tables, shapes) if lengthens else tables
    for array, name in ((q, "q_lens"), (k, "kv_lens"), (v, "kv_lens")):
        for b, length in enumerate(options.get(name, ())):
            array[b, :, length:] = np.nan
    if is_packed(spec):
        options["cu_seqlens_q"] = np.arange(batch + 1) * q_len
    if "cu_seqlens_kv" in spec.takes:
        options["cu_seqlens_kv"] = np.arange(batch + 1) * kv_len
    if is_paged(spec):
        # Shuffled, and with page 0 unused.
        entries = kv_len // page_size
        table = 1 + rng.permutation(batch * entries).reshape(batch, entries)
        k, v = (_pool(array, table, page_size) for array in (k, v))
        lens = options.get("kv_lens", np.full(batch, kv_len))[:, None]
        options["page_table"] = np.where(np.arange(0, kv_len, page_size) < lens, table, -1)
    arrays = _stored(spec, q, "q"), _stored(spec, k, "kv"), _stored(spec, v, "kv")
    return in_cache(cached, Sample(*arrays, options), seed)


def whole_sample(spec: Spec, shape: Shape, **options: Any) -> Sample:
    """With no sequence cut short, as kernels are timed. `options` are those of `make_sample`."""
    options |= dict(batch=shape.batch, q_len=shape.q_len, kv_len=shape.kv_len)
    return make_sample(spec, kv_heads=shape.heads // spec.q_heads_per_kv, ragged=False, **options)


def with_plain_cache(spec: Spec) -> Spec:
    if not (converts_cache(spec) or spec.v_in_k):
        return spec
    takes = tuple(name for name in spec.takes if name not in SCALES)
    return replace(spec, kv_dtype=None, v_in_k=False, takes=takes)


def in_cache(spec: Spec, sample: Sample, seed: int = 0) -> Sample:
    """A sample for `with_plain_cache(spec)`, stored as `spec` has it."""
    arrays, options, kind = {"k": sample.k, "v": sample.v}, dict(sample.options), cache_type(spec)
    if spec.v_in_k:
        arrays = {"k": np.concatenate([sample.v, sample.k[..., value_dim(spec) :]], axis=-1)}
    for name, values in arrays.items() if converts_cache(spec) else ():
        scale = np.ones((), np.float32)
        if f"{name}_scale" in spec.takes:
            scale = options[f"{name}_scale"] = _scales(spec, values, seed + (name == "v"))
        # Whatever a cache's own type can hold of the padding's NaN, it does.
        arrays[name] = quantized(values.astype(np.float32) / scale, kind.name)
    return Sample(sample.q, arrays["k"], arrays.get("v"), options)


def _scales(spec: Spec, values: Array, seed: int) -> Array:
    """By the seed: for each token and head, for each head, or one in all. Some saturate."""
    is_byte = cache_type(spec).full_scale is not None
    fitting = token_scales(values, cache_type(spec).name if is_byte else "int8")
    heads = values.ndim - (3 if spec.layout == "bhsd" else 2)
    shared = [(), tuple(set(range(values.ndim)) - {heads}), None][seed % 3]
    if shared != ():
        fitting = np.nan_to_num(fitting).max(axis=shared, keepdims=bool(shared), initial=2**-10)
    fitting = np.atleast_1d(fitting)
    spread = np.random.default_rng(seed).uniform(0.9, 2, fitting.shape)
    return np.asarray(np.maximum(fitting, 2**-10) * spread, np.float32)


def normal(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Drawing hundreds of millions of numbers takes seconds, so a few million of them repeat."""
    return np.resize(rng.standard_normal(min(math.prod(shape), 2**22 + 15), np.float32), shape)


def _pool(array: Array, table: Array, page_size: int) -> Array:
    batch, heads, _, dim = array.shape
    pool = np.full((table.size + 1, heads, page_size, dim), np.nan, np.float32)
    pool[table] = array.reshape(batch, heads, table.shape[1], page_size, dim).swapaxes(1, 2)
    return pool


def _stored(spec: Spec, array: Array, side: str) -> Array:
    if spec.layout == "bshd":
        array = array.transpose(0, 2, 1, 3)
    if f"cu_seqlens_{side}" in spec.takes:
        array = array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
    return array.astype(dtypes.numpy_dtype(spec.dtype), order="C")


def _side_arrays(
    spec: Spec, rng: np.random.Generator, shape: tuple[int, int, int, int], ragged: bool
) -> dict[str, Any]:
    batch, heads, q_len, kv_len = shape

    def drawn(operand: Operand) -> Array:
        """Floats are normal, and the batch shares them if it can. One length is the greatest."""
        sizes: dict[Any, int] = dict(zip(PAIR_AXES, shape, strict=True))
        axes = [1 if x in operand.broadcasts[:1] else sizes[x] for x in operand.axes]
        if operand.values is None:
            return rng.standard_normal(axes, np.float32)
        least, most = (sizes.get(x, x) for x in operand.values)
        lengths: Array = rng.integers(least if ragged else most, int(most) + 1, axes)  # type: ignore[arg-type]
        lengths[-1:] = most
        return lengths

    def mask() -> Array:
        # Patches of all-hidden and all-visible pairs beside noise, to reach each kind of tile.
        odds = rng.choice([0, 0.5, 1], (batch, 1, q_len // 128 + 1, kv_len // 128 + 1))
        odds = odds.repeat(128, axis=2).repeat(128, axis=3)[:, :, :q_len, :kv_len]
        return np.asarray(rng.random(odds.shape, np.float32) < (odds if ragged else 1))

    # The caller's tables must cover every position, and those of queries may not be negative.
    reach = q_len + kv_len + _MOST_LEAD if "rope_tables" in spec.takes else 2**20

    def positions(side: str, length: int) -> Array:
        packed = f"cu_seqlens_{side}" in spec.takes
        return rng.integers(0, reach, batch * length if packed else (batch, length))

    def rope_tables() -> tuple[Array, Array]:
        assert spec.rope is not None
        angles = rng.uniform(0, 7, (reach, rotated_width(spec.rope, spec.head_dim) // 2))
        return np.cos(angles), np.sin(angles)

    makers: dict[str, Callable[[], Any]] = {
        "q_offset": lambda: kv_len - q_len + ragged * rng.integers(-kv_len // 2, _MOST_LEAD, batch),
        "mask": mask,
        "q_positions": lambda: positions("q", q_len),
        "kv_positions": lambda: positions("kv", kv_len),
        "rope_tables": rope_tables,
        "key_blocks": lambda: _key_blocks(spec, rng, shape, ragged),
    }
    options: dict[str, Any] = {"q_offset": "end"}
    for name in spec.takes:
        if name not in _LAID_OUT_LATER:
            options[name] = makers[name]() if name in makers else drawn(OPERANDS[name])
    if spec.bias_dtype:
        options["bias"] = options["bias"].astype(dtypes.numpy_dtype(spec.bias_dtype))
    # Tables have no line for a query before the first key, and a logarithm may have no value.
    function = traced_functions(spec).get("score_mod")
    takes_root = function and any(node.op in _PARTIAL for node in walk(function.node))
    if takes_root or ("rope_tables" in spec.takes and "q_positions" not in spec.takes):
        options["q_offset"] = max(kv_len - q_len, 0)
    if spec.sinks:
        options["sinks"] = 2 * rng.standard_normal(heads, np.float32)
    if spec.dropout:
        options["seed"] = rng.integers(-(2**31), 2**31, 1, np.int32)
    return options


def _key_blocks(
    spec: Spec, rng: np.random.Generator, shape: tuple[int, int, int, int], ragged: bool
) -> Array:
    """Half of the blocks, in any order. With `ragged`, some lists have gaps or end early."""
    assert spec.block_size is not None
    (batch, heads, q_len, kv_len), (rows, keys) = shape, spec.block_size
    heads = rng.choice([1, heads // spec.q_heads_per_kv, heads]) if ragged else 1
    batch, q_len = (1, batch * q_len) if is_packed(spec) else (batch, q_len)
    lists, blocks = (batch, heads, -(-q_len // rows)), -(-kv_len // keys)
    count = min(-(-blocks // 2), _MOST_LISTED)
    # Each list is one shuffle of the blocks, moved round by an amount of its own.
    moves = rng.integers(0, max(blocks, 1), (*lists, 1), np.int32)
    chosen = (rng.permutation(blocks)[:count].astype(np.int32) + moves) % max(blocks, 1)
    if ragged:
        chosen[rng.random(chosen.shape) < 0.1] = -1
        chosen[np.arange(count) >= rng.integers(0, 4 * count + 1, (*lists, 1))] = -1
    return np.asarray(chosen)


def sample_kv_heads(spec: Spec, wanted: int = 2) -> int:
    """`wanted`, unless a function was made for fewer heads than that gives."""
    claims = [claimed_counts(function.node) for function in traced_functions(spec).values()]
    most = [claim["h"] // spec.q_heads_per_kv for claim in claims if "h" in claim]
    return max(min([wanted, *most]), 1)


def longest_sample(spec: Spec, batch: int = 2) -> int:
    """The most keys or queries that a sample may have, where the spec sets a limit."""
    claims = [claimed_counts(function.node) for function in traced_functions(spec).values()]
    limits = [length_limit(spec.rope), *(claim.get("kv_idx") for claim in claims)]
    # Packed keys count together.
    sharing = batch if "cu_seqlens_kv" in spec.takes else 1
    return max(min([MAX_LENGTH, *filter(None, limits)]) // sharing, 1)


def table_shapes(spec: Spec, batch: int, heads: int, q_len: int, kv_len: int) -> dict[str, Any]:
    """Long enough for every direct index, and never as long as all the packed tokens."""
    longest = max(batch, heads, q_len, kv_len + _MOST_LEAD)
    while is_packed(spec) and longest in (batch * q_len, batch * kv_len):
        longest += 1
    shapes = {name: [*[3] * 4, longest][5 - x.rank :] for name, x in spec.inputs.items()}
    for entries, counts in _lists_of(spec):
        shapes |= {entries: [*_LIST_SHAPE], counts: [*_LIST_SHAPE[:3]]}
    needs = {"b": batch, "h": heads, "q_idx": longest, "kv_idx": longest}
    for direct in direct_indices_of(spec):
        index, shape = direct.index, shapes[direct.table]
        size = index.args[1].value if index.op == "among" else needs[index.value]
        shape[direct.axis] = max(shape[direct.axis], size)
    return shapes


def _lists_of(spec: Spec) -> dict[tuple[str, str], int]:
    function = traced_functions(spec).get("mask_mod")
    return lists_of(function.node) if function else {}


def _lists(
    spec: Spec, rng: np.random.Generator, shapes: dict[str, Any], kv_len: int
) -> dict[str, Array]:
    """Some entries repeat or are out of range, and some counts are."""
    ends: dict[str, int] = {}
    for (entries, counts), keys in _lists_of(spec).items():
        ends |= {entries: kv_len // keys, counts: _LIST_SHAPE[-1]}
    return {name: rng.integers(-1, end + 2, shapes[name], np.int32) for name, end in ends.items()}


def _lengthened(spec: Spec, tables: dict[str, Any], shapes: dict[str, Any]) -> dict[str, Any]:
    tables = dict(tables)
    for direct in direct_indices_of(spec):
        name, axis = direct.table, direct.axis
        table, wanted = view_of(f"inputs[{name!r}]", tables[name]), shapes[name]
        is_short = len(table.shape) == len(wanted) and 0 < table.shape[axis] < wanted[axis]
        if is_short and direct.index.op == "var":
            tables[name] = to_host(table).take(range(wanted[axis]), axis, mode="clip")
    return tables


def _table(entry: Input, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Small values. Integers never fall along the last axis, as document numbers and offsets do."""
    if entry.dtype == "bool":
        return np.asarray(rng.random(shape) < 0.7)
    if entry.dtype == "float32":
        return np.asarray(rng.uniform(0.05, 1, shape), np.float32)
    values = rng.integers(1, 8, shape, np.int32)
    return np.sort(values) if entry.rank else values
