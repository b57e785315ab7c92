"""What `key_blocks` adds to a kernel's launches."""

from attngen.compiler.families.base import Split, ceil_div
from attngen.compiler.key_marks import LIST_SIZES, MARKS
from attngen.compiler.manifest.parts import Pass, kv_heads, product, scratch
from attngen.program.formula import Formula
from attngen.spec import Spec

LISTS: Formula = ["*", *LIST_SIZES[:3]]


def marking(spec: Spec, target: str) -> list[Pass]:
    """The pass that a mask's `is_marked` relies on. A workgroup takes one list."""
    if spec.block_size is None:
        return []
    words: Formula = ["max", ["ceil_div", "kv_len", 32 * spec.block_size[1]], 1]
    launch = Pass(
        entry="mark_key_blocks",
        count="mark_count",
        sizes={"mark_count": LISTS},
        whole_sizes={
            "mark_words": words,
            "mark_size": ["*", LISTS, "mark_words"],
        },
        indexed=("mark_size",),
        reads=("key_blocks",),
        writes=(MARKS.name,),
        scratch=(scratch(MARKS.name, "mark_size"),),
        template="cuda/lib/key_marks.cu.jinja"
        if target == "cuda"
        else "wgsl/lib/key_marks.wgsl.jinja",
    )
    return [launch]


def listed_keys(spec: Spec) -> Formula:
    """The most keys that a row can see."""
    return product(LIST_SIZES[3], spec.block_size[1]) if spec.block_size else "kv_len"


def sharing_heads(spec: Spec, split: Split) -> dict[str, Formula]:
    """How a group's heads lie over decode blocks. They share one only if they share a list."""
    if not spec.block_size or spec.q_heads_per_kv == 1:
        return {}
    shares: Formula = ["<=", LIST_SIZES[1], kv_heads(spec)]
    blocks = ceil_div(spec.q_heads_per_kv, split.block_heads)
    return {
        "block_heads": ["if", shares, split.block_heads, 1],
        "group_blocks": ["if", shares, blocks, spec.q_heads_per_kv],
    }
