"""Attention over some of the keys."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class AttentionState:
    """An output, with what `merge_states` needs to join it with others. Unpacks as `out, lse`.

    Attributes:
        out: The output.
        lse: Each row's log-sum-exp of scores: float32 [batch, heads, q_len], natural logarithm.
        layout: That of `out`. If None, `merge_states` reads it off the shapes.
    """

    out: Any
    lse: Any
    layout: str | None = field(default=None, kw_only=True)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.out, self.lse))
