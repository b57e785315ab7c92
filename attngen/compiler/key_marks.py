"""Lists of blocks as terms of the mask, for kernels that go through the keys in order.

A first pass turns each list into one bit for each block of keys. The lists are those of
`key_blocks`, or those that the mask function follows.
"""

from dataclasses import dataclass
from functools import lru_cache

from attngen.expr.lists import MOST_KEYS, are_short, lists_of
from attngen.expr.node import (
    BATCH,
    HEAD,
    KV_IDX,
    Q_IDX,
    ZERO,
    Node,
    apply,
    clamp,
    minimum,
    rewrite,
    var,
    where,
)
from attngen.spec import Spec, is_packed, traced_functions
from attngen.spec.operands import OPERANDS, Operand, user_table_name
from attngen.spec.pairs import ROW_OFFSET

LIST_SIZES = tuple(map(OPERANDS["key_blocks"].size, range(4)))
_LIST_MARKS = "list_marks"


@dataclass(frozen=True)
class Marks:
    """A row of words for each place in [batch, heads, rows]. Each list has its part of a word."""

    array: Operand
    entry: str
    """Of the pass that writes them."""
    stem: str
    """Of that pass's sizes."""
    places: tuple[str, ...]
    """The sizes of those three axes."""
    keys: int
    """In a block."""
    lists: tuple[tuple[str, str | None], ...]
    """The tables of entries and of counts. With no counts, every entry is in use."""
    are_few: bool = False
    """Whether most words are empty. CUDA then keeps only the others, in a tree."""

    @property
    def tables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for pair in self.lists for name in pair if name))

    @property
    def word_blocks(self) -> int:
        return 32 // len(self.lists)

    @property
    def word_keys(self) -> int:
        return min(self.word_blocks * self.keys, MOST_KEYS)

    def word(self, b: Node, h: Node, row: Node, number: Node) -> Node:
        """At a place that is in range."""
        words, (_, heads, rows) = var(f"{self.stem}_words"), map(var, self.places)
        return self.array.load(((b * heads + h) * rows + row) * words + minimum(number, words - 1))


def marks_of(spec: Spec, *, gathers: bool = False) -> list[Marks]:
    """A kernel that `gathers` follows `key_blocks` itself."""
    found = [_block_marks(spec.block_size[1])] if spec.block_size and not gathers else []
    return found + ([marks] if (marks := function_marks(spec)) else [])


def mark_arrays(spec: Spec) -> tuple[str, ...]:
    return tuple(marks.array.name for marks in marks_of(spec))


@lru_cache(maxsize=256)
def function_marks(spec: Spec) -> Marks | None:
    function = traced_functions(spec).get("mask_mod")
    if not function or not (lists := lists_of(function.node)):
        return None
    return Marks(
        _words(_LIST_MARKS),
        entry="mark_lists",
        stem="list_mark",
        places=("list_batch", "list_heads", "list_rows"),
        keys=max(lists.values()),
        lists=tuple(map(_table_names, lists)),
        are_few=are_short(function.node),
    )


def is_listed(marks: Marks, test: Node) -> Node:
    """`test` is a "listed" of the function that has these `marks`."""
    first, count, *_ = test.args
    axes = zip(count.args, map(var, marks.places), strict=True)
    b, h, row = (index if index is ZERO else clamp(index, 0, size - 1) for index, size in axes)
    part = marks.lists.index(_table_names((first.value, count.value)))
    word = marks.word(b, h, row, _key_by(marks.word_keys))
    bits = apply("shr", word, _key_by(marks.keys) & (marks.word_blocks - 1))
    return apply("ne", bits & (1 << part * marks.word_blocks), 0)


def for_bounds(mask: Node) -> Node:
    """An equal mask, whose bounds pass over an empty word at once. It is slower for a pair."""

    def rule(node: Node) -> Node:
        bits = node.args[0] if node.op == "and" else ZERO
        if bits.op != "shr" or bits.args[0].value != _LIST_MARKS:
            return node
        word, (block, last) = bits.args[0], bits.args[1].args
        # A remainder has an interval, which `&` lacks.
        bit = apply("shr", word, block % (last + 1)) & node.args[1]
        return where(apply("ne", word, 0), bit, 0)

    return rewrite(mask, rule)


def is_marked(spec: Spec, block_size: tuple[int, int]) -> Node:
    (rows, keys), (batch, heads, lists, _) = block_size, map(var, LIST_SIZES)
    head, row = minimum(HEAD // spec.q_heads_per_kv, heads - 1), Q_IDX - ROW_OFFSET
    if spec.q_heads_per_kv > 1:
        head = where(apply("eq", heads, var("heads")), HEAD, head)
    if is_packed(spec):
        start = clamp(OPERANDS["cu_seqlens_q"].load(BATCH), 0, var("q_len"))
        row += where(BATCH > 0, start, 0)
    place = minimum(BATCH, batch - 1), head, minimum(row // rows, lists - 1)
    word = _block_marks(keys).word(*place, KV_IDX // (32 * keys))
    # The first test is for bounds, which then pass over 32 blocks at a time.
    return apply("ne", word, 0) & apply("ne", apply("shr", word, KV_IDX // keys % 32) & 1, 0)


def _key_by(size: int) -> Node:
    """Compilers do not see that floor division by a power of two is a shift."""
    is_power = size > 1 and size.bit_count() == 1
    return apply("shr", KV_IDX, size.bit_length() - 1) if is_power else KV_IDX // size


def _block_marks(keys: int) -> Marks:
    lists = (("key_blocks", None),)
    return Marks(_words("key_marks"), "mark_key_blocks", "mark", LIST_SIZES[:3], keys, lists)


def _words(name: str) -> Operand:
    return Operand(name, "int32", ("words",), strided=False)


def _table_names(pair: tuple[str, str]) -> tuple[str, str]:
    return user_table_name(pair[0]), user_table_name(pair[1])
