"""How far from its query a visible key can lie, whatever the call."""

import math

from attngen.expr.node import ONE, Q_IDX, Node, walk
from attngen.expr.solve import as_sum, is_limit

# Within this, a position plus a distance fits in 32 bits.
_FARTHEST = 2**28
_ANY = (-math.inf, math.inf)
_Span = tuple[float, float]


def key_distances(mask: Node) -> tuple[int, int] | None:
    """The least and greatest `kv_idx - q_idx` that a solved `mask` shows, if it limits both."""
    spans: dict[Node, _Span] = {}
    for node in walk(mask, into=lambda x: x.op in ("and", "or")):
        if node.op in ("and", "or"):
            lows, highs = zip(*(spans[arg] for arg in node.args), strict=True)
            spans[node] = (max(lows), min(highs)) if node.op == "and" else (min(lows), max(highs))
        elif is_limit(node, "ge"):
            spans[node] = _offsets(node.args[1])[0], math.inf
        elif is_limit(node, "le"):
            spans[node] = -math.inf, _offsets(node.args[1])[1]
        else:
            spans[node] = _ANY
    low, high = spans[mask]
    return (int(low), int(max(low, high))) if max(abs(low), abs(high)) <= _FARTHEST else None


def _offsets(limit: Node) -> _Span:
    """The least and greatest `limit - q_idx`."""
    spans: dict[Node, _Span] = {}
    for node in walk(limit, into=lambda x: x.op in ("min", "max")):
        if node.op in ("min", "max"):
            pick = min if node.op == "min" else max
            (low, high), (other_low, other_high) = (spans[arg] for arg in node.args)
            spans[node] = pick(low, other_low), pick(high, other_high)
        else:
            spans[node] = _offsets_of_sum(node)
    return spans[limit]


def _offsets_of_sum(node: Node) -> _Span:
    total = dict(as_sum(node))
    constant = total.pop(ONE, 0)
    match list(total.items()):
        case [(term, 1)] if term is Q_IDX:
            return constant, constant
        case [(term, size)] if term.op == "floordiv" and term.args[0] is Q_IDX:
            is_chunk_start = size > 0 and term.args[1].op == "const" and term.args[1].value == size
            return (constant - size + 1, constant) if is_chunk_start else _ANY
    return _ANY
