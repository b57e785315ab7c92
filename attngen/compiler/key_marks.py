"""`key_blocks` as a term of the mask, for kernels that go through the keys in order.

A first pass turns each list into one bit for each block of keys.
"""

from attngen.expr.node import BATCH, HEAD, KV_IDX, Q_IDX, Node, apply, clamp, minimum, var, where
from attngen.spec import Spec, is_packed
from attngen.spec.operands import OPERANDS, Operand
from attngen.spec.pairs import ROW_OFFSET

MARKS = Operand("key_marks", "int32", ("words",), strided=False)
LIST_SIZES = tuple(map(OPERANDS["key_blocks"].size, range(4)))
_WORDS = var("mark_words")


def is_marked(spec: Spec, block_size: tuple[int, int]) -> Node:
    (rows, keys), (batch, heads, lists, _) = block_size, map(var, LIST_SIZES)
    head, row = minimum(HEAD // spec.q_heads_per_kv, heads - 1), Q_IDX - ROW_OFFSET
    if spec.q_heads_per_kv > 1:
        head = where(apply("eq", heads, var("heads")), HEAD, head)
    if is_packed(spec):
        start = clamp(OPERANDS["cu_seqlens_q"].load(BATCH), 0, var("q_len"))
        row += where(BATCH > 0, start, 0)
    own = (minimum(BATCH, batch - 1) * heads + head) * lists + minimum(row // rows, lists - 1)
    word = MARKS.load(own * _WORDS + minimum(KV_IDX // (32 * keys), _WORDS - 1))
    # The first test is for bounds, which then pass over 32 blocks at a time.
    return apply("ne", word, 0) & apply("ne", apply("shr", word, KV_IDX // keys % 32) & 1, 0)
