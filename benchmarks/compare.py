"""Time two implementations of one problem in turns, and report their ratio."""

import statistics
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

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
    winner: str | None = None
    """The peer that was timed, where there was a choice."""
    refused: tuple[str, ...] = ()

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds


@dataclass(frozen=True)
class Fastest:
    """The timer of one among several peers."""

    winner: str
    timer: Timer
    refused: tuple[str, ...]

    def __call__(self) -> float:
        return self.timer()


def fastest(peers: Mapping[str, Callable[[], Timer]], *, may_refuse: bool = False) -> Fastest:
    """Each of `peers` checks its output and gives a timer, or raises to refuse the case."""
    refusals = (AssertionError, RuntimeError, ValueError) if may_refuse else ()
    timers = {}
    for name, make in peers.items():
        try:
            timers[name] = make()
        except refusals as refusal:
            print(f"{name} refuses: {str(refusal)[:200]}", file=sys.stderr)
    if not timers:
        raise SystemExit(f"No peer takes the case, of: {', '.join(peers)}.")
    winner = min(timers, key=lambda name: timers[name]())
    return Fastest(winner, timers[winner], tuple(name for name in peers if name not in timers))


def compare(case: str, work: int, ours: Timer, peer: Timer) -> Result:
    """A GPU's speed drifts with its temperature, so the two sides alternate, and swap places."""
    times: dict[Timer, list[float]] = {ours: [], peer: []}
    for round_number in range(ROUNDS):
        for side in (ours, peer) if round_number % 2 else (peer, ours):
            times[side].append(side())
    result = Result(case, work, statistics.median(times[ours]), statistics.median(times[peer]))
    if isinstance(peer, Fastest):
        return replace(result, winner=peer.winner, refused=peer.refused)
    return result


def flops_of(visible_pairs: int, head_dim: int, v_head_dim: int | None = None) -> int:
    return 2 * (head_dim + (v_head_dim or head_dim)) * visible_pairs


def dense_pairs(batch: int, heads: int, length: int, causal: bool) -> int:
    return batch * heads * (length * (length + 1) // 2 if causal else length * length)
