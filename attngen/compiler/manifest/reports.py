"""Which wrong values a CUDA program can report. program/faults.py says how."""

from attngen.compiler.lowering import overrun
from attngen.expr.node import FALSE
from attngen.program import Record, faults
from attngen.spec import Spec
from attngen.spec.operands import LENGTH_ARRAYS


def reported_faults(spec: Spec, target: str, *, appends: bool = False) -> dict[str, int]:
    """Their numbers by name. WGSL has no memory that the host can watch."""
    has_lengths = not set(LENGTH_ARRAYS).isdisjoint(spec.takes)
    possible = {
        "BAD_LENGTH": has_lengths,
        "BAD_PAGE": "page_table" in spec.takes,
        "CACHE_FULL": appends,
        "SHORT_TABLE": has_lengths and overrun(spec) is not FALSE,
        "BAD_POSITION": "rope_tables" in spec.takes,
        "BAD_KEY_BLOCK": "key_blocks" in spec.takes,
    }
    return {name: faults.number_of(name) for name, x in possible.items() if x and target == "cuda"}


def fault_scalars(reported: dict[str, int]) -> Record:
    return {"fault_address": 0} if reported else {}
