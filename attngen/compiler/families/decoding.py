"""Which calls the decode kernel takes, as a formula that every host evaluates."""

import contextlib
import operator

from attngen.base.errors import UnsupportedError
from attngen.compiler.families import choose
from attngen.compiler.families.base import Plan
from attngen.compiler.families.cuda.short_mma import SHORT, short_schedules
from attngen.program.arch import Arch
from attngen.program.formula import Formula
from attngen.program.schedule import Schedule
from attngen.spec import Spec, is_packed, value_dim

DECODE_QUERIES = 16
# Output elements. The partial results of more would not fit in WebGPU's default binding.
MOST_DECODED = 2**25 - 2**20
# So few rows leave most of a GPU idle in prefill, and that many keys are worth splitting.
_FEW_ROWS, _MANY_KEYS = 1024, 512
# A schedule pays for its own pass beyond so many streams of keys: about one to a multiprocessor
# where chunks may lie among the decodes, and a few where all sequences have equally few queries.
_FEW_PACKED_STREAMS, _FEW_STREAMS = 128, 512
# Beyond one for each sequence. A mean of few queries may hide a chunk as long as this.
_MOST_HIDDEN_QUERIES = 64
# Fewer leave most of even the smallest tile empty.
_LEAST_SHORT_QUERIES, _SMALLEST_TILE = 4, 16
# Most tiles would hold some smaller block of key_blocks, so its keys are gathered instead.
_LEAST_TILED_BLOCK = (64, 32)


def suits_decoding(spec: Spec, arch: Arch) -> Formula:
    def mean(size: str, is_total: bool) -> Formula:
        return ["ceil_div", size, ["max", "batch", 1]] if is_total else size

    if spec.block_size and any(map(operator.lt, spec.block_size, _LEAST_TILED_BLOCK)):
        return 1
    queries, keys = mean("q_len", is_packed(spec)), mean("kv_len", "cu_seqlens_kv" in spec.takes)
    rows, group = ["*", "batch", "heads", queries], spec.q_heads_per_kv
    suits: Formula = ["<=", queries, DECODE_QUERIES]
    # One with a schedule shares keys among heads and splits them, as decoding does.
    prefill = _prefill_plan(spec, arch)
    if not spec.block_size and prefill and prefill.ragged:
        streams = _FEW_PACKED_STREAMS if is_packed(spec) else _FEW_STREAMS
        suits = ["<=", queries, max(DECODE_QUERIES // group, 1)]
        # Rows of padding cost too much in float32.
        if spec.dtype != "float32" or is_packed(spec):
            suits = ["min", suits, ["<=", ["*", "batch", "heads"], streams * group]]
        if spec.dtype != "float32" and not choose(spec, arch, Schedule(decode=True))[1].features:
            return 0
    elif "wgmma" not in arch.features or spec.dtype == "float32":
        suits = ["max", suits, ["min", ["<=", rows, _FEW_ROWS], ["<=", _MANY_KEYS, keys]]]
    has_blocks = prefill and {"mma", "wgmma"} & set(prefill.features) and not prefill.ragged
    if has_blocks and any(short_schedules(spec)):
        suits = ["min", suits, _outdoes_small_blocks(queries, keys, group)]
    if prefill and prefill.stream and is_packed(spec):
        suits = ["min", suits, ["<=", ["*", "batch", ["-", queries, 1]], _MOST_HIDDEN_QUERIES]]
    return ["min", suits, ["<=", [*rows, value_dim(spec) + 8], MOST_DECODED]]


def _outdoes_small_blocks(queries: Formula, keys: Formula, group: int) -> Formula:
    """Many whole short sequences have no keys to split."""
    # With fewer queries, decoding wins by its wider steps, or by sharing keys among heads.
    has_few: Formula = ["<=", queries, _LEAST_SHORT_QUERIES - 1]
    most_keys: Formula = ["if", has_few, _SMALLEST_TILE * (group == 1), SHORT]
    is_long: Formula = ["<=", ["+", most_keys, 1], keys]
    return ["max", is_long, ["<=", ["*", "batch", "heads"], _FEW_STREAMS * group]]


def _prefill_plan(spec: Spec, arch: Arch) -> Plan | None:
    with contextlib.suppress(UnsupportedError):
        return choose(spec, arch, Schedule())[1]
    return None
