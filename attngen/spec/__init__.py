"""What a kernel computes."""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from attngen.base import checks, dtypes, files
from attngen.base.errors import InputError
from attngen.expr import codec
from attngen.expr.trace import PARAMETERS, TableTypes, Traced, trace
from attngen.spec.caches import CACHE_TYPES, CacheType
from attngen.spec.operands import ELEMENT_TYPES, SCALES, TAKES
from attngen.spec.plain_fields import (
    Window,
    checked_bias_dtype,
    checked_block_size,
    checked_dropout,
    checked_kv_dtype,
    checked_softcap,
    checked_window,
)
from attngen.spec.rope import (
    Rope,
    as_rope,
    frequency_lists,
    require_known_positions,
    rope_from_record,
    rope_record,
)

SPEC_VERSION = 1
MAX_HEAD_DIM = 512
# Room for a latent of that size, and the part that RoPE turns.
MAX_KEY_DIM = 576
MAX_INPUTS = 256
LAYOUTS = ("bhsd", "bshd")
ROPE_TAKES = ("q_positions", "kv_positions", "rope_tables")

# Names reach emitted source. The excluded endings are those of a table's own parameters.
_TABLE_NAME = re.compile(r"(?!.*_(size\d|stride\d|start)$)[A-Za-z_][A-Za-z0-9_]{0,63}")
# A key that gives away each of the other kinds of JSON file.
_OTHER_FILES = {
    "model_type": "a model's config, which is for --config or from_config",
    "devices": "a device file, which is for --arch",
    "results": "a file of tuning results, which is for `attngen tuned import`",
}


@dataclass(frozen=True)
class Input:
    """Declares a table that `mask_mod` or `score_mod` reads.

    Attributes:
        dtype: "bool", "int32" or "float32". Other integer and float types stand for the last two.
        rank: The number of axes, from 0 to 4. Their sizes are run-time values.
    """

    dtype: str
    rank: int

    def __post_init__(self) -> None:
        name = dtypes.name_of(self.dtype)
        kind = dtypes.table_dtype(name) if re.fullmatch(r"[a-z]+\d*", name) else None
        object.__setattr__(self, "dtype", checks.one_of("Input dtype", kind or name, ELEMENT_TYPES))
        object.__setattr__(self, "rank", checks.integer("Input rank", self.rank, 0, 4))


class _Inputs(Mapping[str, Input]):
    """A mapping that cannot change, so that a Spec can be hashed."""

    def __init__(self, entries: Mapping[str, Input]) -> None:
        self._entries = dict(sorted(entries.items()))

    def __getitem__(self, name: str) -> Input:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __hash__(self) -> int:
        return hash(tuple(self._entries.items()))

    def __repr__(self) -> str:
        return repr(self._entries)


@dataclass(frozen=True, kw_only=True)
class Spec:
    """An attention variant. Lengths, batch size and head count are not part of it.

    Attributes:
        head_dim: Size of a query and a key, from 1 to 576.
        v_head_dim: Size of a value, up to 512; `head_dim` if left out.
        dtype: "float32", "float16" or "bfloat16". Scores and sums are always float32.
        layout: "bhsd" for [batch, heads, length, dim], or "bshd".
        q_heads_per_kv: Query head `h` reads KV head `h // q_heads_per_kv`.
        scale: Multiplies the dot product; `head_dim ** -0.5` if left out.
        causal: Row `i` sees keys `j <= i + q_offset`.
        window: Inclusive distances `(left, right)` from `i + q_offset`; None is no limit.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        sinks: Calls take one more softmax logit for each query head.
        mask_mod: `(b, h, q_idx, kv_idx) -> bool`, true where the key is visible.
        score_mod: `(score, b, h, q_idx, kv_idx) -> float`.
        inputs: The tables that those functions name in their keyword-only parameters.
        rope: The rotation of q and k, which the kernel applies.
        dropout: The chance that a weight is dropped after the softmax. Calls then take a `seed`.
        block_size: The `(rows, keys)` of the blocks that calls then list in `key_blocks`.
        takes: The optional per-call arrays that the kernel binds.
        kv_dtype: How k and v are stored: a float type, "float8_e4m3fn", "int8", "q8_0" or "q4_0".
            None stands for `dtype`.
        v_in_k: The values are the first `v_head_dim` columns of k, and calls pass `v=None`.
        bias_dtype: The type in which the kernel reads `bias`. None stands for "float32".
    """

    head_dim: int = 64
    v_head_dim: int | None = None
    dtype: str = "float32"
    layout: str = "bhsd"
    q_heads_per_kv: int = 1
    scale: float | None = None
    causal: bool = False
    window: Window | None = None
    softcap: float | None = None
    sinks: bool = False
    mask_mod: Callable[..., Any] | None = None
    score_mod: Callable[..., Any] | None = None
    inputs: Mapping[str, Input] = field(default_factory=dict)
    rope: Rope | None = None
    dropout: float = 0.0
    block_size: tuple[int, int] | None = None
    takes: tuple[str, ...] = ()
    kv_dtype: str | None = None
    v_in_k: bool = False
    bias_dtype: str | None = None

    def __post_init__(self) -> None:
        v_head_dim = self.head_dim if self.v_head_dim is None else self.v_head_dim
        inputs = _checked_inputs(self.inputs)
        checked: dict[str, object] = {
            "head_dim": checks.integer("head_dim", self.head_dim, 1, MAX_KEY_DIM),
            "v_head_dim": checks.integer("v_head_dim", v_head_dim, 1, MAX_HEAD_DIM),
            "dtype": dtypes.kernel_dtype(self.dtype),
            "layout": checks.one_of("layout", self.layout, LAYOUTS),
            "q_heads_per_kv": checks.integer("q_heads_per_kv", self.q_heads_per_kv, 1, 2**30),
            "scale": None if self.scale is None else checks.finite("scale", self.scale),
            "causal": checks.boolean("causal", self.causal),
            "window": checked_window(self.window),
            "softcap": checked_softcap(self.softcap),
            "sinks": checks.boolean("sinks", self.sinks),
            "dropout": checked_dropout(self.dropout),
            "inputs": inputs,
            "block_size": checked_block_size(self.block_size),
            "takes": _checked_takes(self.takes, self.block_size),
            "kv_dtype": checked_kv_dtype(self.kv_dtype, self.dtype),
            "v_in_k": checks.boolean("v_in_k", self.v_in_k),
            "bias_dtype": checked_bias_dtype(self.bias_dtype),
        }
        for role in PARAMETERS:
            if (function := getattr(self, role)) is not None:
                checked[role] = trace(role, function, _table_types(inputs))
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if is_packed(self) and self.layout != "bshd":
            raise InputError('Packed sequences are [tokens, heads, dim]: pass layout="bshd".')
        if self.bias_dtype and "bias" not in self.takes:
            raise InputError('bias_dtype is for a kernel that takes a bias. Add "bias" to takes.')
        _check_rope(self)
        _check_cache(self)
        check_block_size(self.block_size, self.takes)

    def to_json(self) -> str:
        """The spec as JSON text, its functions included."""
        return files.format_json(spec_record(self)) + "\n"

    @staticmethod
    def from_json(text: str | bytes) -> "Spec":
        """Read what `to_json` wrote, or the spec inside a manifest."""
        record = files.parse_json(text, "The spec", integers=True)
        if isinstance(record, dict) and "schema" in record:
            record = checks.record("manifest", record, needs=["spec"])["spec"]
        return spec_from_record(record)


Spec.__init__ = checks.explaining_keywords(Spec.__init__)  # type: ignore[method-assign]


def as_spec(spec: object) -> Spec:
    if not isinstance(spec, Spec):
        raise InputError(f"spec must be an attngen.Spec; found {checks.shown(spec)}.")
    return spec


def value_dim(spec: Spec) -> int:
    return spec.v_head_dim or spec.head_dim


def cache_type(spec: Spec) -> CacheType:
    return CACHE_TYPES[spec.kv_dtype or spec.dtype]


def converts_cache(spec: Spec) -> bool:
    """Whether keys and values are more than rows of the queries' type, to be used as they are."""
    return spec.kv_dtype is not None or any(name in spec.takes for name in SCALES)


def default_scale(spec: Spec) -> float:
    return float(spec.head_dim**-0.5) if spec.scale is None else spec.scale


def is_packed(spec: Spec) -> bool:
    return "cu_seqlens_q" in spec.takes


def is_paged(spec: Spec) -> bool:
    return "page_table" in spec.takes


def check_packing(names: Container[str]) -> None:
    """`names` are those of a call's arrays."""
    if "page_table" in names and "cu_seqlens_kv" in names:
        raise InputError("Keys are either paged or packed. Give kv_lens in place of cu_seqlens_kv.")
    if "page_table" not in names and ("cu_seqlens_q" in names) != ("cu_seqlens_kv" in names):
        raise InputError(
            "Packed sequences need both cu_seqlens_q and cu_seqlens_kv, or cu_seqlens_q and a "
            "page_table; found one."
        )


def traced_functions(spec: Spec) -> dict[str, Traced]:
    found = {role: getattr(spec, role) for role in PARAMETERS}
    return {role: function for role, function in found.items() if function is not None}


def spec_record(spec: Spec) -> dict[str, Any]:
    record = {"version": SPEC_VERSION} | {f.name: getattr(spec, f.name) for f in fields(Spec)}
    record |= {role: codec.encode(f.node) for role, f in traced_functions(spec).items()}
    # Tuning results are found by this record, so a spec without these must keep its own.
    for name in ("dropout", "block_size", "kv_dtype", "v_in_k", "bias_dtype"):
        if not record[name]:
            del record[name]
    record |= {"block_size": list(spec.block_size)} if spec.block_size else {}
    return record | {
        "window": spec.window and list(spec.window),
        "inputs": {name: vars(entry).copy() for name, entry in spec.inputs.items()},
        "rope": spec.rope and rope_record(spec.rope),
        "takes": list(spec.takes),
    }


def spec_from_record(record: object) -> Spec:
    options = checks.record("spec", record)
    checks.format_version("spec", options.pop("version", SPEC_VERSION), SPEC_VERSION)
    for key, kind in _OTHER_FILES.items():
        if key in options:
            raise InputError(f"This is no spec, but {kind}.")
    checks.known_keys("spec key", options, [*(f.name for f in fields(Spec)), "version"])
    keys = ("dtype", "rank")
    inputs = {
        name: Input(**checks.record(f"input {checks.shown(name)}", entry, keys, keys))
        for name, entry in checks.record("spec's inputs", options.get("inputs", {})).items()
    }
    for role in sorted(options.keys() & PARAMETERS.keys()):
        options[role] = codec.decode(role, options[role], _table_types(inputs))
    options["inputs"] = inputs
    if "rope" in options:
        options["rope"] = rope_from_record(options["rope"])
    return Spec(**options)


def _table_types(inputs: Mapping[str, Input]) -> TableTypes:
    return {name: (ELEMENT_TYPES[entry.dtype], entry.rank) for name, entry in inputs.items()}


def _checked_inputs(inputs: object) -> _Inputs:
    if inputs is None:
        return _Inputs({})
    if not isinstance(inputs, Mapping):
        raise InputError(f"inputs must map names to attngen.Input; found {checks.shown(inputs)}.")
    if len(inputs) > MAX_INPUTS:
        raise InputError(f"inputs names {len(inputs)} tables; the limit is {MAX_INPUTS}.")
    for name, entry in inputs.items():
        if not isinstance(name, str) or not _TABLE_NAME.fullmatch(name):
            raise InputError(
                f"The table name {checks.shown(name)} must be an ASCII identifier of at most 64 "
                "characters that does not end in _start, _size<digit> or _stride<digit>."
            )
        if not isinstance(entry, Input):
            raise InputError(
                f"inputs[{name!r}] of a Spec must be an attngen.Input(dtype, rank); found "
                f"{type(entry).__name__}. The array itself goes to the call."
            )
    return _Inputs(inputs)


def _check_cache(spec: Spec) -> None:
    cache_type(spec).require_whole_blocks("head_dim", spec.head_dim)
    if not spec.v_in_k:
        cache_type(spec).require_whole_blocks("v_head_dim", value_dim(spec))
    elif value_dim(spec) > spec.head_dim:
        raise InputError(
            f"The values are the first columns of k, so v_head_dim must be at most "
            f"{spec.head_dim}; found {value_dim(spec)}."
        )
    elif "v_scale" in spec.takes:
        raise InputError("The values are columns of k, which k_scale scales. Leave v_scale out.")
    elif turns_values(spec.rope, value_dim(spec)):
        raise InputError(
            f"The values are the first {value_dim(spec)} columns of k, and this RoPE would rotate "
            'some of them. Set its dim_offset past them, or pass rotate="q" for rotated keys.'
        )


def turns_values(rope: Rope | None, v_head_dim: int) -> bool:
    """Whether rotating the keys would change the values that lie in them."""
    return rope is not None and rope.rotate == "qk" and rope.dim_offset < v_head_dim


def check_block_size(size: tuple[int, int] | None, names: Container[str]) -> None:
    """`names` are those of a call's arrays."""
    if size is None and "key_blocks" in names:
        raise InputError(
            "key_blocks needs block_size=(rows, keys). For single tokens, that is (1, 1)."
        )
    if size and "key_blocks" not in names:
        raise InputError("block_size is for key_blocks, which the call lacks. Pass it.")
    if size and size[0] > 1 and "cu_seqlens_q" in names:
        raise InputError(
            f"Packed queries each have a list in key_blocks, so block_size must be (1, {size[1]}); "
            f"found {size}."
        )


def _check_rope(spec: Spec) -> None:
    rope = as_rope(spec.rope)
    if rope is None:
        if unused := [name for name in ROPE_TAKES if name in spec.takes]:
            raise InputError(
                f"{unused[0]} is for RoPE only. Pass rope=attngen.Rope(style=...) too."
            )
        return
    frequency_lists(rope, spec.head_dim)
    require_known_positions(rope, spec.takes)
    if rope.rotate == "q" and "kv_positions" in spec.takes:
        raise InputError('With rotate="q" the keys are not rotated, so leave kv_positions out.')
    if rope.scaling is not None and rope.axes is None and "rope_tables" in spec.takes:
        raise InputError("rope_tables hold the whole schedule, so leave the Rope's scaling out.")


def _checked_takes(takes: object, block_size: object) -> tuple[str, ...]:
    takes = () if takes is None else takes
    if isinstance(takes, str | Mapping) or not isinstance(takes, Iterable):
        raise InputError(f"takes must be a tuple of names; found {checks.shown(takes)}.")
    names = {checks.one_of("Each name in takes", name, TAKES) for name in takes}
    names |= set() if block_size is None else {"key_blocks"}
    check_packing(names)
    return tuple(name for name in TAKES if name in names)
