"""Run suites by name, and print a Markdown table for each."""

import importlib
import os
import sys
import tempfile
from typing import NamedTuple

import click

from benchmarks.compare import table


class Suite(NamedTuple):
    function: str
    """Under its module, which loads on use: each needs its own packages."""
    peer: str
    unit: str = "TFLOP/s"


SUITES = {
    "cuda-dense": Suite("cuda_dense.against_cudnn", "cuDNN"),
    "cuda-dense-mma": Suite("cuda_dense.mma_against_flash", "FlashAttention-2"),
    "cuda-head-sizes": Suite("cuda_dense.head_sizes", "cuDNN"),
    "cuda-options": Suite("cuda_dense.options", "plain attngen"),
    "cuda-variants": Suite("cuda_variants.against_flex", "FlexAttention"),
    "cuda-causal-function": Suite("cuda_variants.causal_as_a_function", "causal=True"),
    "cuda-window-scaling": Suite("cuda_variants.window_scaling", "a tenth of the length"),
    "cuda-rope": Suite("cuda_rope.against_compiled_rope", "compiled RoPE, then cuDNN"),
    "cuda-decode": Suite("cuda_decode.against_cudnn", "cuDNN", "GB/s"),
    "cuda-decode-clean": Suite("cuda_decode.against_cudnn_on_a_clean_cache", "cuDNN", "GB/s"),
    "cuda-decode-pages": Suite("cuda_decode.with_pages", "contiguous", "GB/s"),
    "cuda-decode-options": Suite("cuda_decode.options", "plain attngen", "GB/s"),
    "cuda-host-time": Suite("cuda_decode.host_time", "SDPA", "µs"),
    "cuda-defaults": Suite("tuner.defaults_against_tuned", "tuned"),
    "cuda-tuner": Suite("tuner.poor_start_against_exhaustive", "an exhaustive search"),
    "wgsl-prefill": Suite("wgsl_prefill.against_onnx", "ONNX Runtime"),
    "wgsl-prefill-portable": Suite("wgsl_prefill.portable_against_onnx", "ONNX Runtime"),
    "wgsl-score-functions": Suite("wgsl_prefill.score_functions", "plain attngen"),
    "wgsl-rope": Suite("wgsl_prefill.with_rope", "plain attngen"),
    "wgsl-decode": Suite("wgsl_decode.against_copy", "a device copy", "GB/s"),
}


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
def main(suites: tuple[str, ...]) -> None:
    """Measure SUITES, or all of them, beside their peers."""
    # An empty cache, so that no stored tuning result stands in for a default schedule.
    cache = tempfile.TemporaryDirectory()
    os.environ["ATTNGEN_CACHE_DIR"] = cache.name
    for name in suites or SUITES:
        path, peer, unit = SUITES[name]
        module, function = path.split(".")
        suite, results = getattr(importlib.import_module(f"benchmarks.{module}"), function), []
        for result in suite():
            print(f"{name}: {result.case}: {result.ratio:.2f}", file=sys.stderr)
            results.append(result)
        print(f"### {name}\n\n{table(peer, unit, results)}\n", flush=True)


main()
