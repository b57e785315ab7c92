"""Which pairs of query and key a spec shows, and what its functions ask of a call."""

from dataclasses import replace
from functools import lru_cache

from attngen.expr.lookups import DirectIndex, direct_indices, possibly
from attngen.expr.node import BATCH, HEAD, KV_IDX, Q_IDX, SCORE, Node, chain, make, var, walk
from attngen.spec import Spec, traced_functions

# Of the sequence at hand, as opposed to the parameters that give the arrays' sizes.
VALID_KEYS, ROW_OFFSET = var("valid_keys"), var("row_offset")
# A call's arrays as lookups. No table of the user's has a space in its name.
_PAIR = (BATCH, HEAD, Q_IDX - ROW_OFFSET, KV_IDX)
MASK, BIAS = make("lookup", "bool", _PAIR, "the mask"), make("lookup", "float", _PAIR, "the bias")
# No two positions are this far apart, so a wider window is no limit.
_FARTHEST = 2**29


def reach_of(spec: Spec) -> int | None:
    right = 0 if spec.causal else spec.window and spec.window[1]
    return right if isinstance(right, int) and right < _FARTHEST else None


def band(spec: Spec) -> Node:
    """The pairs that `causal` and `window` show."""
    parts = [] if (reach := reach_of(spec)) is None else [KV_IDX <= Q_IDX + reach]
    if spec.window and (left := spec.window[0]) is not None and left < _FARTHEST:
        parts.append(KV_IDX >= Q_IDX - left)
    return chain("and", parts)


def shown_by(spec: Spec) -> Node:
    """The pairs that `causal`, `window` and `mask_mod` show, with lookups as users write them."""
    function = traced_functions(spec).get("mask_mod")
    return band(spec) & function.node if function else band(spec)


@lru_cache(maxsize=256)
def direct_indices_of(spec: Spec) -> tuple[DirectIndex, ...]:
    matters = {"mask_mod": band(spec), "score_mod": shown_by(spec)}
    found = direct_indices({f.node: matters[role] for role, f in traced_functions(spec).items()})
    return tuple(replace(x, matters=possibly(x.matters, lambda n: n is SCORE)) for x in found)


@lru_cache(maxsize=256)
def claimed_counts(function: Node) -> dict[str, int]:
    """For each variable, the most values that the function serves, where it says so."""
    claims = [n.args for n in walk(function) if n.op == "among" and n.args[0].op == "var"]
    return {x.value: count.value for x, count in sorted(claims, key=lambda c: -c[1].value)}
