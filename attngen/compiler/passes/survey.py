"""The passes that find how much any tile can visit, so that a sparse call needs few slices.

They search by the bounds that the kernel itself skips tiles by. So what they find covers the tiles
whose pairs it tries, and not only those that show one. See templates/wgsl/lib/survey.
"""

from collections.abc import Sequence

from attngen.compiler.lowering import lower
from attngen.compiler.manifest.parts import SMALL_PASS_THREADS, Pass, Survey, product, scratch
from attngen.program.formula import Formula
from attngen.spec import Spec

# For each side that is visited: what the survey finds of it, its pass, and the side that visits.
FINDINGS = {"kv": "surveyed_keys", "q": "surveyed_rows"}
_ENTRIES = {"kv": "survey_keys", "q": "survey_rows"}
_VISITORS = {"kv": "q", "q": "kv"}
# So many slices cost less than a wait for the device.
_FEW_SLICES = 8
# Those of one step of the search, or of measuring one row or key.
_STEP_OPERATIONS = 64
# Fewer threads leave even a small GPU partly idle, and so take as long as this many.
_LEAST_THREADS = 2**12
# A thread waits for memory at each, however fast the GPU.
_MOST_STEPS = 2**14


def survey_of(
    spec: Spec, sides: Sequence[str], measuring: list[Pass], work: Formula, holds: Formula
) -> Survey:
    """`work` is that of the call if every pair were visible."""
    heads: Formula = "heads" if "h" in lower(spec).mask.reads else 1
    measured = product("batch", heads, ["+", "q_len", "kv_len"], _STEP_OPERATIONS)
    tiles = {x: product("batch", "survey_heads", f"{_VISITORS[x]}_tiles") for x in sides}
    threads: Formula = ["max", ["+", *tiles.values()], _LEAST_THREADS]
    steps: Formula = ["min", ["//", "max_work", ["*", threads, _STEP_OPERATIONS]], _MOST_STEPS]
    searches = [
        Pass(
            entry=(entry := _ENTRIES[side]),
            count=f"{entry}_count",
            sizes={
                "survey_heads": heads,
                "survey_steps": steps,
                f"{entry}_tiles": tiles[side],
                f"{entry}_count": ["ceil_div", f"{entry}_tiles", SMALL_PASS_THREADS],
            },
            reads=tuple(dict.fromkeys(name for x in measuring for name in x.writes)),
            writes=("findings",),
            template="wgsl/lib/survey.wgsl.jinja",
        )
        for side in sides
    ]
    return Survey(
        when=["if", ["<=", work, ["*", _FEW_SLICES, "max_work"]], 0, ["<=", measured, "max_work"]],
        passes=(*measuring, *searches),
        array=scratch("findings", len(sides), role="zeroed_scratch"),
        findings={FINDINGS[side]: f"{side}_len" for side in sides},
        holds=holds,
    )
