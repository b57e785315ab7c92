"""The arrays of a call."""

# Lengths and offsets stay within this, which leaves room for their sums in 32 bits.
MAX_LENGTH = 2**28 - 2**13
LENGTH_ARRAYS = ("q_lens", "kv_lens", "q_offset", "cu_seqlens_q", "cu_seqlens_kv")
SIDE_ARRAYS = (
    *("q_lens", "kv_lens", "mask", "bias", "sinks", "cu_seqlens_q", "cu_seqlens_kv"),
    *("q_positions", "kv_positions", "page_table"),
)
PER_CALL = (*SIDE_ARRAYS, "rope_tables", "q_offset", "scale", "inputs", "out")


def user_table_name(name: str) -> str:
    """The prefix keeps users' names clear of ours and of both languages' reserved words."""
    return f"in_{name}"
