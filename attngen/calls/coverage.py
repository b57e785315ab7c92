"""Refuse a call whose tables, masks or pages do not cover the pairs that it computes."""

import contextlib
import weakref
from collections.abc import Container, Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from attngen.base.arrays import own_values
from attngen.base.errors import InputError
from attngen.calls.array_checks import bad_page, pages_holding
from attngen.calls.call import Call
from attngen.calls.key_blocks import FIRST_TOKEN, LISTED, listed_blocks, listed_lookup
from attngen.calls.sequences import Sequence, known_arrays, sequences
from attngen.expr.bounds import tile_bounds
from attngen.expr.evaluate import evaluate
from attngen.expr.lookups import DirectIndex, possibly
from attngen.expr.node import BATCH, HEAD, KV_IDX, Q_IDX, TRUE, Node, rewrite, without_claims
from attngen.expr.numbers import as_table
from attngen.expr.ranges import Range
from attngen.spec import Spec, traced_functions
from attngen.spec.operands import LENGTH_ARRAYS
from attngen.spec.pairs import (
    BIAS,
    MASK,
    ROW_OFFSET,
    VALID_KEYS,
    claimed_counts,
    direct_indices_of,
    shown_by,
)

# Beyond this many pairs, bounds on two halves are quicker than looking at each.
_MOST_PAIRS = 2**14
_COUNTED = {"b": "sequences", "h": "query heads", "q_idx": "query positions", "kv_idx": "keys"}
# One call cannot show whether a table as long as its tokens has an entry for each of them, or is
# shared and that long by chance. An earlier call with another number of tokens can.
_shared: "weakref.WeakValueDictionary[tuple[int, int], Any]" = weakref.WeakValueDictionary()


def check_coverage(spec: Spec, call: Call, ranges: Mapping[str, Range]) -> None:
    """`ranges` holds at least the values that each variable takes."""
    is_packed = "cu_seqlens_q" in call.arrays and call.batch > 1
    shared = _check_not_by_token(spec, call) if is_packed else []
    if call.batch * call.heads * call.q_len * call.kv_len:
        _check_claims(spec, ranges)
        _check_tables(spec, call, ranges)
        if "page_table" in call.arrays:
            _check_pages(spec, call)
        for table, size in shared:
            with contextlib.suppress(TypeError):  # A list takes no weak reference.
                _shared[id(table), size] = table


def _check_claims(spec: Spec, ranges: Mapping[str, Range]) -> None:
    for role, function in traced_functions(spec).items():
        for name, count in claimed_counts(function.node).items():
            if (found := ranges[name][1] + 1) <= count:
                continue
            if name == "kv_idx":
                raise InputError(
                    f"{role} holds for at most {count} keys, and the call has {found}. Beyond its "
                    "index_topk, DeepSeek-V3.2 picks keys by index, which no spec holds. Set "
                    "mask_mod=None and block_size=(1, 1), and pass the indexer's choice as "
                    "key_blocks."
                )
            raise InputError(
                f"{role} was made for {count} {_COUNTED[name]}, and the call has {found}. "
                f"Make it for {found}."
            )


def _check_tables(spec: Spec, call: Call, ranges: Mapping[str, Range]) -> None:
    short = []
    for direct in direct_indices_of(spec):
        size, index = call.table_shapes[direct.table][direct.axis], direct.index
        if index.op == "among" and size < index.args[1].value:
            raise _too_short(call, direct, f"{index.args[1].value} entries")
        if (
            index.op == "var"
            and not -size <= ranges[index.value][0] <= ranges[index.value][1] < size
        ):
            short.append((direct, size))
    if not short:
        return
    search = _Search(spec, call, distrusted={direct.table for direct, _ in short})
    for direct, size in short:
        # Where only the device has the lengths, the kernel looks. To it, a size of 1 broadcasts.
        if not (search.has_lengths or size == 1 or direct.index in (BATCH, HEAD)):
            continue
        for sequence in search.sequences():
            first, last = _range_in(sequence, direct.index, ranges)
            if -size <= first <= last < size:
                continue
            if search.finds(direct.leaves(size), sequence, (0, sequence.kv_len)):
                counted = _COUNTED[direct.index.value]
                raise _too_short(call, direct, f"an entry for each of the {counted}")


def _range_in(sequence: Sequence, variable: Node, ranges: Mapping[str, Range]) -> Range:
    own = {
        BATCH: (sequence.b, sequence.b),
        Q_IDX: (sequence.q_offset, sequence.q_offset + sequence.q_len - 1),
        KV_IDX: (0, sequence.kv_len - 1),
    }
    return own.get(variable, ranges[variable.value])


def _too_short(call: Call, direct: DirectIndex, needs: str) -> InputError:
    return InputError(
        f"inputs[{direct.table!r}] has the shape {call.table_shapes[direct.table]}, and its axis "
        f"{direct.axis} is too short: it needs {needs}. The call has batch {call.batch}, "
        f"{call.heads} heads, q_len {call.q_len} and kv_len {call.kv_len}. Check the order of its "
        "axes. To repeat the last entry, say so in the index, with np.minimum."
    )


def _check_pages(spec: Spec, call: Call) -> None:
    """A page that holds no visible key may be anything, as when a window has left it behind."""
    lens = call.arrays.get("kv_lens")
    table, ends = call.arrays["page_table"].values, lens.values if lens else call.kv_len
    if table is None or ends is None:
        return
    size = call.page_size
    wrong = ((table < 0) | (table >= call.pages)) & pages_holding(table, size, 0, ends)
    if not wrong.any():
        return
    search, shown = _Search(spec, call), shown_by(spec)
    for sequence in search.sequences() if search.knows_all else ():
        edges = np.flatnonzero(np.diff(wrong[sequence.b], prepend=False, append=False))
        for first, end in edges.reshape(-1, 2).tolist():
            keys = (first * size, min(end * size, sequence.kv_len))
            if found := search.finds(shown, sequence, keys):
                raise bad_page(table, call.pages, sequence.b, found[0] // size)


def _check_not_by_token(spec: Spec, call: Call) -> list[tuple[object, int]]:
    """Indices restart in each packed sequence, which is not what an array of all tokens expects.

    Gives the tables, with their lengths, that this call shows to be shared by its sequences.
    """
    axes: list[tuple[str, object, int, list[str]]] = [
        (name, None, view.shape[-distance], [side])
        for name in ("mask", "bias")
        if (view := call.arrays.get(name)) and view.shape and view.shape[:-3] in ((), (1,))
        for distance, side in ((2, "q"), (1, "kv"))[-len(view.shape) :]
    ]
    axes += [
        (
            f"inputs[{x.table!r}]",
            call.given_tables.get(x.table),
            call.table_shapes[x.table][x.axis],
            ["q", "kv"][x.index is KV_IDX :],
        )
        for x in direct_indices_of(spec)
        if x.index in (Q_IDX, KV_IDX) and "b" not in x.lookup.reads
    ]
    shared = []
    for name, table, size, sides in axes:
        # A function's q_idx stands among the keys.
        has_offsets = f"cu_seqlens_{sides[-1]}" in call.arrays
        totals, longest = _tokens(call, sides if has_offsets else ["q"])
        if size not in totals:
            shared += [(table, size)] * (table is not None)
            continue
        if not has_offsets:
            # Keys in pages are the packed tokens, but a table as long as a row of pages is shared.
            if not name.startswith("inputs") or size == call.kv_len:
                continue
            longest = max(longest, int(np.max(known_arrays(call).get("kv_lens", [0]))))
        if size <= longest:
            continue
        if table is None or _shared.get((id(table), size)) is not table:
            raise InputError(
                f"{name} has an axis of {size}, as if it had an entry for each packed token, but "
                "indices restart at 0 in each sequence. Give it a batch axis, or read it as "
                "table[starts[b] + kv_idx] with cu_seqlens as the table `starts`. If all "
                "sequences are meant to share it, broadcast it along a batch axis, or cut it to "
                "the length of the longest."
            )
        # A replay would excuse any other table of this shape.
        call.was_read_back = True
    return shared


def _tokens(call: Call, sides: list[str]) -> tuple[set[int], int]:
    """What may count as the number of packed tokens, and the longest sequence that is known."""
    totals, longest = set(), 1
    for side in sides:
        totals.add(getattr(call, f"{side}_len"))
        if (offsets := call.arrays[f"cu_seqlens_{side}"].values) is not None:
            totals.add(int(offsets[-1]))
            longest = max(longest, int(np.diff(offsets).max()))
    return totals, longest


class _Search:
    """Looks among a call's visible pairs, as far as the host knows them."""

    def __init__(self, spec: Spec, call: Call, distrusted: Container[str] = ()) -> None:
        self._call, self._arrays = call, known_arrays(call)
        views = {name: view for name, view in call.inputs.items() if name not in distrusted}
        self._unmasked = TRUE
        for name, lookup in (("mask", MASK), ("bias", BIAS)):
            if view := call.arrays.get(name):
                views[lookup.value] = view
                if view.shape[-2:-1] in ((), (1,)):
                    lookup = rewrite(lookup, lambda x: ROW_OFFSET if x is Q_IDX else x)
                self._unmasked &= lookup if name == "mask" else lookup > -np.inf
        self._tables: dict[str, Any] = {}
        for name, view in views.items():
            # WGSL kernels report nothing, so an array is read back where a call is in doubt.
            if view.values is not None or view.home == "wgsl":
                call.was_read_back |= view.values is None
                self._tables[name] = as_table(own_values(view), 4 * (name not in call.inputs))
        if spec.block_size:
            views[LISTED] = lists = call.arrays["key_blocks"]
            if lists.values is not None:
                self._tables[LISTED] = as_table(listed_blocks(spec.block_size, call, lists.values))
            self._unmasked &= listed_lookup(spec.block_size, call)
        self.has_lengths = all(name in self._arrays for name in LENGTH_ARRAYS if call.has(name))
        self.knows_all = self.has_lengths and len(self._tables) == len(views)

    def sequences(self) -> Iterator[Sequence]:
        return (x for x in sequences(self._call, self._arrays) if x.q_len and x.kv_len)

    def finds(self, condition: Node, sequence: Sequence, keys: Range) -> list[int]:
        """Some of the keys from `keys[0]` up to `keys[1]` that are in such a pair, if any is."""
        condition, for_any_row, nowhere = _forms(
            condition & self._unmasked, frozenset(self._tables)
        )
        heads = np.arange(self._call.heads)[:, None, None]
        fixed = {"b": sequence.b, "h": heads, ROW_OFFSET.value: sequence.q_offset}
        fixed[FIRST_TOKEN.value] = sequence.q_start
        in_doubt = evaluate(for_any_row, fixed | dict(kv_idx=np.arange(*keys)), self._tables)
        if not (columns := np.nonzero(in_doubt + np.zeros(keys[1] - keys[0], bool))[-1]).size:
            return []
        keys = keys[0] + int(columns.min()), keys[0] + int(columns.max()) + 1
        boxes = [(sequence.q_offset, sequence.q_offset + sequence.q_len, *keys)]
        while boxes:
            top, bottom, left, right = boxes.pop()
            corners = dict(q_first=top, q_last=bottom - 1, kv_first=left, kv_last=right - 1)
            if np.all(evaluate(nowhere, fixed | corners, self._tables)):
                continue
            if (bottom - top) * (right - left) <= _MOST_PAIRS:
                pairs = dict(q_idx=np.arange(top, bottom)[:, None], kv_idx=np.arange(left, right))
                holds = np.asarray(evaluate(condition, fixed | pairs, self._tables))
                if holds.any():
                    return [left + int(np.atleast_1d(holds).nonzero()[-1].min())]
            elif bottom - top > right - left:
                middle = (top + bottom) // 2
                boxes += [(middle, bottom, left, right), (top, middle, left, right)]
            else:
                middle = (left + right) // 2
                boxes += [(top, bottom, middle, right), (top, bottom, left, middle)]
        return []


@lru_cache(maxsize=64)
def _forms(condition: Node, tables: frozenset[str]) -> tuple[Node, Node, Node]:
    """Where `condition` may hold, as `tables` show; for some row; and when nowhere in a box."""
    condition = possibly(condition, lambda node: node.op == "lookup" and node.value not in tables)
    condition = without_claims(condition)
    for_any_row = possibly(condition, lambda node: node is Q_IDX)
    return condition, for_any_row, tile_bounds(~condition, VALID_KEYS).everywhere
