"""Time two implementations of one problem in turns, and report their ratio."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

ROUNDS = 5

# Measures once, and returns the seconds of one call.
Timer = Callable[[], float]


@dataclass(frozen=True)
class Result:
    case: str
    work: int
    """Floating-point operations, or for decoding, the bytes of K and V."""
    seconds: float
    peer_seconds: float

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds


def compare(case: str, work: int, ours: Timer, peer: Timer) -> Result:
    """A GPU's speed drifts with its temperature, so the two sides alternate, and swap places."""
    times: dict[Timer, list[float]] = {ours: [], peer: []}
    for round_number in range(ROUNDS):
        for side in (ours, peer) if round_number % 2 else (peer, ours):
            times[side].append(side())
    return Result(case, work, statistics.median(times[ours]), statistics.median(times[peer]))


def flops_of(visible_pairs: int, head_dim: int, v_head_dim: int | None = None) -> int:
    return 2 * (head_dim + (v_head_dim or head_dim)) * visible_pairs


def dense_pairs(batch: int, heads: int, length: int, causal: bool) -> int:
    return batch * heads * (length * (length + 1) // 2 if causal else length * length)
