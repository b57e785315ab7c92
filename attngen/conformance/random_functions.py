"""Seeded random mask and score functions that use the whole language."""

import random
from typing import Any

import numpy as np

from attngen.expr.lookups import direct_indices
from attngen.expr.node import KV_IDX, Q_IDX, TRUE, walk
from attngen.expr.ranges import fits, integer_ranges
from attngen.spec import Input, Spec, traced_functions
from attngen.spec.variants import Mod, erf

TABLES: dict[str, Any] = {
    "ids": np.array([-3, 0, 0, 0, 1, 1, 2, 5, 5, 5, 7, 9, 9], np.int32),
    "grid": np.arange(-6, 6, dtype=np.int32).reshape(3, 4),
    "flags": np.arange(7) % 3 != 1,
    "weights": np.linspace(-1, 1, 9, dtype=np.float32),
    "limit": np.int32(11),
}
INPUTS = {name: Input(table.dtype, table.ndim) for name, table in TABLES.items()}

# I: an integer. B: a boolean. F: a float of modest size. X: a float that float32 holds exactly,
# which alone may be compared or rounded, since rounding errors would there change the answer.
# C and P are constants, and P is positive.
LEAVES = {
    "I": ["q_idx", "kv_idx", "q_idx", "kv_idx", "(q_idx - kv_idx)", "(h + C)", "(b - h)"],
    "B": ["(kv_idx <= q_idx + C)", "(q_idx - kv_idx < P)", "(kv_idx // P == q_idx // P)"],
    "X": ["(kv_idx / 4)", "(q_idx * 0.5)", "(h - 1.25)"],
    "F": ["((q_idx - kv_idx) / 64)", "(h * 0.3)", "(kv_idx % 5 * 0.7)"],
}
ARITHMETIC = {
    "I": [
        *("(I + I)", "(I - I)", "(I * C)", "(C - I)", "(I * I)", "(-I)", "abs(I)", "(~I)"),
        *("(I // C)", "(I % C)", "(I // I)", "(I % I)", "(I // P)", "(I % P)", "(I // (h - 1))"),
        *("(I & I)", "(I | C)", "(I ^ I)", "(I >> (I % 5))", "(I << (h % 3))", "(I >> 2)"),
        *("np.minimum(I, I)", "np.maximum(I, C)", "np.clip(I, -P, P)", "np.where(B, I, I)"),
        *("B.astype(int)", "X.astype(int)", "((I % 4) ** (I % 6))", "((I % 9 - 4) ** 3)"),
    ],
    "B": [
        *("(I < I)", "(I <= C)", "(I > I)", "(I >= I)", "(I == I)", "(I != I)", "(abs(I) < P)"),
        *("(B & B)", "(B | B)", "(B & B)", "(B | B)", "(B ^ B)", "(~B)", "(B == B)", "(X < X)"),
        *(
            "np.where(B, B, B)",
            "np.where(B, I > I, I < I)",
            "I.astype(bool)",
            "(C * kv_idx + C * q_idx <= C)",
        ),
    ],
    "X": [
        *("((I % 64) / 8)", "(X + X)", "(X - 0.75)", "np.floor(X)", "np.ceil(X)", "(-X)"),
        *("(X // 1.5)", "(X % -2.5)", "(X % (h - 1.0))", "np.maximum(X, X)"),
    ],
    "F": [
        *("(F + F)", "(F - F)", "(F * np.tanh(F))", "(F / (1 + abs(F)))", "(F / 3)", "(X % 3)"),
        *("(1.5 ** (I % 7 - 3))", "((-1.25) ** (I % 5))", "np.maximum(F, F)"),
        *("np.exp(-abs(F))", "np.exp2(np.minimum(F, 2))", "np.log(1 + abs(F))", "erf(F)"),
        *("np.log2(2 + F ** 2)", "np.sqrt(1 + abs(F))", "((1 + abs(F)) ** np.tanh(F))"),
        *("np.where(B, F, F)", "np.clip(F, -1, 0.5)", "(F * B)", "(I % 7 - F)", "(0.5 ** abs(F))"),
    ],
}
LOOKUPS = {
    "I": ["ids[I]", "ids[ids[I]]", "grid[I, I]", "grid[h][I // P]", "(I + limit)"],
    "B": ["flags[I]", "(ids[q_idx // P] == ids[kv_idx // P])", "(kv_idx < limit * P)"],
    "X": [],
    "F": ["weights[I]", "(weights[h] * F)"],
}
# Wider than any index that the tests use.
_REACH = {"q_idx": (-700, 700), "kv_idx": (0, 700), "b": (0, 3), "h": (0, 7)}
_REACH |= {f"table {name}": (-12, 12) for name in TABLES}


def _text(rng: random.Random, kind: str, depth: int, tables: bool) -> str:
    if kind in "CP":
        return f"({rng.randint(-9, 9)})" if kind == "C" else str(rng.randint(1, 40))
    forms = ARITHMETIC[kind] + LOOKUPS[kind] * tables if depth else LEAVES[kind]
    return "".join(
        _text(rng, letter, rng.randint(depth // 2, max(depth - 1, 0)) * (depth > 1), tables)
        if letter in "IBXFCP"
        else letter
        for letter in rng.choice(forms)
    )


def random_function(seed: int, kind: str, *, tables: bool = True) -> Mod:
    """A mask_mod for kind "B", else a score_mod that adds an "I" or "F". Its doc is its text."""
    rng = random.Random(f"{seed} {kind}")
    while True:
        body = _text(rng, kind, rng.randint(1, 4), tables)
        parameters = "b, h, q_idx, kv_idx" + f", *, {', '.join(TABLES)}" * tables
        role, source = "mask_mod", f"lambda {parameters}: {body}"
        if kind != "B":
            role, source = "score_mod", f"lambda score, {parameters}: score + {body}"
        function: Mod = eval(source, {"np": np, "erf": erf})
        function.__doc__ = source
        fields: dict[str, Any] = {role: function, "inputs": INPUTS}
        node = traced_functions(Spec(**fields))[role].node
        ranges = integer_ranges(node, _REACH)
        # Casts from floats have no known range, so the size of products of them is kept down too.
        unknown = [n for n in walk(node) if n.type == "int" and n not in ranges and n.op == "mul"]
        # The tables are short, and a call that indexes one by position is refused.
        by_position = any(x.index in (Q_IDX, KV_IDX) for x in direct_indices({node: TRUE}))
        if all(map(fits, ranges.values())) and len(unknown) < 2 and not by_position:
            return function
