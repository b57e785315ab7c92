"""The constants of a rotation, as templates print them."""

import math
from dataclasses import dataclass

import numpy as np

from attngen.spec import Spec
from attngen.spec.rope import frequency_lists, magnitude, rotated_width, switch_position


@dataclass(frozen=True)
class RopeCode:
    interleaved: bool
    offset: int
    pairs: int
    run: int
    """Elements that one access may move: rotated and other columns both come in whole runs."""
    magnitude: str
    steps: list[int]
    """Turns a position in 64-bit fixed point, for each list and pair. Empty with tables."""
    switch_position: int | None

    @property
    def split_steps(self) -> list[tuple[int, str]]:
        """For WGSL, which has no 64-bit integers: the high word, and the rest as a fraction."""
        return [(step >> 32, _literal(step % 2**32 / 2**32)) for step in self.steps]


def rope_code(spec: Spec, longest_run: int) -> RopeCode | None:
    if (rope := spec.rope) is None:
        return None
    pairs, from_tables = rotated_width(rope, spec.head_dim) // 2, "rope_tables" in spec.takes
    frequencies = np.concatenate(frequency_lists(rope, spec.head_dim))
    return RopeCode(
        interleaved=rope.style == "interleaved",
        offset=rope.dim_offset,
        pairs=pairs,
        run=math.gcd(longest_run, rope.dim_offset, pairs, spec.head_dim),
        magnitude=_literal(magnitude(rope)),
        steps=[] if from_tables else [round(f / math.tau * 2**64) % 2**64 for f in frequencies],
        switch_position=switch_position(rope),
    )


def _literal(value: float) -> str:
    return f"{np.float32(value)!s}f"
