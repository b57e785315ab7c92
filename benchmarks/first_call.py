"""The first call of a variant in a new process: with the disk cache filled, and with it empty.

The device is open and the arrays are on it. The time runs until the result is back on the host.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import attngen as ag
from attngen import variants
from benchmarks.compare import Result

HEADS, LENGTH, DIM, ROUNDS = 4, 256, 128, 3
CASES: dict[str, dict[str, Any]] = {
    "causal": dict(causal=True),
    "ALiBi": dict(causal=True, score_mod=variants.alibi(HEADS)),
    "RoPE": dict(causal=True, rope=ag.Rope(style="half")),
}


def on_cuda() -> Iterator[Result]:
    return _first_calls("cuda")


def on_wgsl() -> Iterator[Result]:
    return _first_calls("wgsl")


def _first_calls(target: str) -> Iterator[Result]:
    for case in CASES:
        cold, warm = zip(*(_cold_and_warm(target, case) for _ in range(ROUNDS)), strict=True)
        yield Result(case, 0, statistics.median(warm), statistics.median(cold))


def _cold_and_warm(target: str, case: str) -> list[float]:
    command = [sys.executable, "-m", "benchmarks.first_call", target, case]
    with tempfile.TemporaryDirectory() as folder:
        # The drivers keep compiled code too.
        caches = ("ATTNGEN_CACHE_DIR", "CUDA_CACHE_PATH")
        caches += ("__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR")
        environment = os.environ | dict.fromkeys(caches, folder)
        return [float(subprocess.check_output(command, env=environment)) for _ in range(2)]


def _seconds(target: str, case: str) -> float:
    arrays = np.random.default_rng(0).standard_normal((3, 1, HEADS, LENGTH, DIM)).astype("float16")
    resident = [ag.to_device(array, target=target) for array in arrays]
    start = time.perf_counter()
    out = ag.attention(*resident, **CASES[case]).numpy()
    seconds = time.perf_counter() - start
    wanted = ag.reference(*arrays, **CASES[case])
    if not np.linalg.norm(out - wanted) < 0.01 * np.linalg.norm(wanted):
        raise SystemExit(f"The result of {case} is wrong, so its time does not count.")
    return seconds


if __name__ == "__main__":
    print(_seconds(*sys.argv[1:]))
