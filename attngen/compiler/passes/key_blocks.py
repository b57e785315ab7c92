"""What `key_blocks` adds to a kernel's launches."""

from attngen.compiler.families.base import Split, ceil_div
from attngen.compiler.key_marks import LIST_SIZES
from attngen.compiler.manifest.parts import kv_heads, product
from attngen.program.formula import Formula
from attngen.spec import Spec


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
