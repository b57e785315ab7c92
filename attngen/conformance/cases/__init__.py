"""The fixed cases. Each module is a group, and declares its cases as it is imported."""

from attngen.conformance.case import DECLARED as CASES
from attngen.conformance.cases import (  # noqa: F401
    block_lists,
    built_in,
    caches,
    custom,
    faults,
    gradients,
    key_blocks,
    known_jobs,
    kv_cache,
    memory,
    paged,
    rope,
    schedules,
    summaries,
    word_lists,
)

__all__ = ["CASES"]
