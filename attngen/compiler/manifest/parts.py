"""The parts from which manifests are put together."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from attngen.program import Record
from attngen.program.formula import Formula
from attngen.spec import Spec, is_packed

SMALL_PASS_THREADS = 128
QUERIES_END: Formula = ["if", "align_end", "kv_len", ["+", "q_shift", "q_len"]]


@dataclass(frozen=True, kw_only=True)
class Pass:
    entry: str
    threads: int = SMALL_PASS_THREADS
    count: str
    """The derived size that counts its blocks."""
    sizes: dict[str, Formula]
    whole_sizes: dict[str, Formula] = field(default_factory=dict)
    """Those of the whole call, even if it runs in slices."""
    indexed: tuple[str, ...] = ()
    """The further sizes that it counts through in 32 bits."""
    reads: tuple[str, ...] = ()
    """Beside the tables, which every pass may read."""
    writes: tuple[str, ...]
    scratch: tuple[Record, ...] = ()
    dynamic_shared: int = 0
    persistent: bool = False
    tensor_map_boxes: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each array that is read through a tensor map, the rows and columns of one copy."""
    template: str | None = None
    """That of its code, if the family's template lacks it."""


@dataclass(frozen=True, kw_only=True)
class Survey:
    """Passes that a host may run first, to learn that longer slices are safe."""

    when: Formula
    passes: tuple[Pass, ...]
    array: Record
    findings: dict[str, Formula]
    """The name of each word of `array`, with its value for a call that is not surveyed."""
    holds: Formula
    """Whether the findings may be used, given the cuts that they lead to."""


@dataclass(frozen=True, kw_only=True)
class Slicing:
    """How a WGSL call that is too large runs in slices. docs/manifest.md explains the terms."""

    whole: dict[str, Formula]
    """Parameters of the whole call, and those that place a slice as they are if it is the call."""
    renames: list[tuple[Formula, Formula]]
    """Each size of the call, and that of a slice, from which grids and scratch then derive."""
    work: Formula = 0
    derived: dict[str, Formula]
    count: Formula
    each: dict[str, Formula]
    windows: dict[str, Record]
    redirects: tuple[Record, ...] = ()
    passes: tuple[Pass, ...] = ()
    conditions: tuple[tuple[Formula, str], ...] = ()
    survey: Survey | None = None
    waives: bool = False
    """Whether the survey's `holds` stands in for the `conditions`."""

    def further_passes(self, *, sliced: bool) -> list[Pass]:
        """Those that only the sliced program has."""
        return [*self.passes, *(self.survey.passes if self.survey else ())] * sliced


def array_record(name: str, role: str, dtype: str, shape: Iterable[Formula]) -> Record:
    return {"name": name, "role": role, "dtype": dtype, "shape": list(shape)}


def scratch(name: str, *shape: Formula, role: str = "scratch", dtype: str = "int32") -> Record:
    return array_record(name, role, dtype, shape)


def product(*factors: Formula) -> Formula:
    needed = [factor for factor in factors if factor != 1] or [1]
    return needed[0] if len(needed) == 1 else ["*", *needed]


def array_batch(spec: Spec) -> Formula:
    return 1 if is_packed(spec) else "batch"


def kv_heads(spec: Spec) -> Formula:
    return "heads" if spec.q_heads_per_kv == 1 else ["//", "heads", spec.q_heads_per_kv]


def tile_count(spec: Spec, length: str, tile: int) -> Formula:
    # Packed sequences start anywhere, so each may need one tile more. So may the padding.
    return (
        ["+", ["//", length, tile], "batch", 1] if is_packed(spec) else ["ceil_div", length, tile]
    )


def results(spec: Spec) -> tuple[str, ...]:
    return ("out", "lse") if "lse" in spec.takes else ("out",)
