"""Split per-score expressions into what a row decides, what a column decides, and the rest."""

from attngen.expr.node import KV_IDX, Q_IDX, Node, walk

_PER_SCORE = {"score", "dot"}


def level(node: Node) -> str:
    """How often `node` changes: "row", "column" or "pair". What a head decides counts as "row"."""
    if node.reads & _PER_SCORE or {"q_idx", "kv_idx"} <= node.reads:
        return "pair"
    return "column" if "kv_idx" in node.reads else "row"


def hoisted(roots: list[Node], wanted: str) -> list[Node]:
    """The largest parts of `roots` at level `wanted` that faster-changing parts use."""
    faster = {"row": ("column", "pair"), "column": ("pair",)}[wanted]
    used = [arg for node in walk(*roots) if level(node) in faster for arg in node.args]
    parts = [node for node in dict.fromkeys(used + roots) if level(node) == wanted]
    return [node for node in parts if node.args or node is Q_IDX or node is KV_IDX]
