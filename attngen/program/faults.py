"""What a CUDA kernel reports when values that only the device could see were wrong.

It stores the fault's number at the address in its parameter `fault_address`, unless that is 0.
"""

# Numbered from 1 in this order, which emitted source relies on: add to the end.
FAULTS = {
    "BAD_LENGTH": (
        "q_lens, kv_lens or q_offset held a value that is negative or beyond the arrays' size, or "
        "cu_seqlens did not rise from 0 to at most the count of tokens"
    ),
    "BAD_PAGE": "page_table named a page outside the pool for a key in use",
    "CACHE_FULL": "append_kv had no room for a token after kv_lens, and dropped it",
    "SHORT_TABLE": "a mask, a bias or a table in inputs was too short for a sequence",
    "BAD_POSITION": "a position lay outside rope_tables",
    "NARROWED_TABLE": "a 64-bit table in inputs held values that 32 bits cannot",
    "BAD_KEY_BLOCK": "key_blocks held an entry that is repeated, below -1, or past the last key",
}


def number_of(fault: str) -> int:
    return 1 + list(FAULTS).index(fault)
