"""Each array of a call, declared once. Checks, manifests, samples and replays follow from this."""

from collections.abc import Container
from dataclasses import dataclass

from attngen.expr.node import Node, Type, make

# Lengths and offsets stay within this, which leaves room for their sums in 32 bits.
MAX_LENGTH = 2**28 - 2**13
ELEMENT_TYPES: dict[str, Type] = {"bool": "bool", "int32": "int", "float32": "float"}

Axes = tuple[str, ...]
PAIR_AXES = ("batch", "heads", "q_len", "kv_len")
SCALES = ("k_scale", "v_scale")
_SCALE_AXES = ("batch", "kv_heads", "kv_len", "one")


@dataclass(frozen=True)
class Operand:
    """An array that a kernel reads element by element, through `read_<name>(offset)`."""

    name: str
    dtype: str
    axes: Axes
    """Each names a size of the call, or else one that the array itself decides."""
    values: tuple[int, int | str] | None = None
    """The least and the greatest. A name stands for that size of the sequence."""
    broadcasts: Axes = ()
    """The axes that may be 1, or left out at the front."""
    by_token: bool = False
    """Whether it is packed as its tokens are. If not, indices restart in each sequence."""
    strided: bool = True
    """Whether its sizes and strides are parameters. If not, it is a packed vector."""
    part_of: str | None = None
    """The keyword that brings it, if that is not its name."""

    @property
    def keyword(self) -> str:
        return self.part_of or self.name

    @property
    def rank(self) -> int:
        return len(self.axes)

    def size(self, axis: int) -> str:
        return f"{self.name}_size{axis}"

    def stride(self, axis: int) -> str:
        return f"{self.name}_stride{axis}"

    def load(self, offset: Node) -> Node:
        return make("load", ELEMENT_TYPES.get(self.dtype, "float"), (offset,), self.name)


# Stored specs list what they take in this order, so add to the end.
_TABLE = (
    Operand("q_lens", "int32", ("batch",), values=(0, "q_len"), strided=False),
    Operand("kv_lens", "int32", ("batch",), values=(0, "kv_len"), strided=False),
    Operand("q_offset", "int32", ("batch",), values=(-MAX_LENGTH, MAX_LENGTH), strided=False),
    Operand("mask", "bool", PAIR_AXES, broadcasts=PAIR_AXES),
    Operand("bias", "float32", PAIR_AXES, broadcasts=PAIR_AXES),
    Operand("cu_seqlens_q", "int32", ("boundaries",), strided=False),
    Operand("cu_seqlens_kv", "int32", ("boundaries",), strided=False),
    Operand("q_positions", "int32", ("batch", "q_len"), broadcasts=("batch",), by_token=True),
    Operand("kv_positions", "int32", ("batch", "kv_len"), broadcasts=("batch",), by_token=True),
    Operand("rope_cos", "float32", ("positions", "pairs"), part_of="rope_tables"),
    Operand("rope_sin", "float32", ("positions", "pairs"), part_of="rope_tables"),
    Operand("page_table", "int32", ("batch", "max_pages")),
    Operand("sinks", "float32", ("heads",), strided=False),
    Operand("seed", "int32", ("one",), broadcasts=("one",)),
    *(Operand(name, "float32", _SCALE_AXES, broadcasts=_SCALE_AXES) for name in SCALES),
    Operand("key_blocks", "int32", ("batch", "list_heads", "query_blocks", "entries")),
)
OPERANDS = {operand.name: operand for operand in _TABLE}
ARRAY_KEYWORDS = tuple(dict.fromkeys(operand.keyword for operand in _TABLE))
PER_CALL = (*ARRAY_KEYWORDS, "scale", "inputs", "out")
# Sinks and the seed follow from fields of the spec.
TAKES = (*(keyword for keyword in ARRAY_KEYWORDS if keyword not in ("sinks", "seed")), "lse")
# Those that say where a sequence's rows and keys lie.
LENGTH_ARRAYS = tuple(x.name for x in _TABLE if x.dtype == "int32" and not x.strided)
# The new tokens of an append count as queries.
APPEND_TAKES = (
    "q_lens",
    "kv_lens",
    "cu_seqlens_q",
    "q_positions",
    "rope_tables",
    "page_table",
    *SCALES,
)
# The arrays of rows that are stored in the spec's kv_dtype.
CACHES = ("k", "v", "k_cache", "v_cache")

# The arrays of heads' rows: whose tokens they hold, their heads and width.
ROWS = {
    "q": ("q", "heads", "head_dim"),
    "k": ("kv", "kv_heads", "head_dim"),
    "v": ("kv", "kv_heads", "v_head_dim"),
    "out": ("q", "heads", "v_head_dim"),
    "k_cache": ("kv", "heads", "head_dim"),
    "v_cache": ("kv", "heads", "v_head_dim"),
    "k_new": ("q", "heads", "head_dim"),
    "v_new": ("q", "heads", "v_head_dim"),
}
ROWS |= {f"grad_{name}": ROWS[name] for name in ("q", "k", "v", "out")}


def axes_of(name: str, takes: Container[str], layout: str = "bhsd") -> Axes:
    """Those of any array, in a call that `takes` these. Packed arrays have a batch of "one"."""
    batch = "one" if "cu_seqlens_q" in takes else "batch"
    name = name.removeprefix("grad_")
    if name == "lse":
        return batch, "heads", "q_len"
    if name in SCALES:
        return (*axes_of("k", takes, layout)[:-1], "one")
    if operand := OPERANDS.get(name):
        side = operand.axes[-1].removesuffix("_len")
        is_packed = operand.by_token and f"cu_seqlens_{side}" in takes
        return ("one", *operand.axes[1:]) if is_packed else operand.axes
    side, heads, width = ROWS[name]
    is_pool = side == "kv" and "page_table" in takes
    first, length = ("pages", "page_size") if is_pool else (batch, f"{side}_len")
    return (first, heads, length, width) if layout == "bhsd" else (first, length, heads, width)


def user_table_name(name: str) -> str:
    """The prefix keeps users' names clear of ours and of both languages' reserved words."""
    return f"in_{name}"
