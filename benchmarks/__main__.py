"""Run suites by name, and print a Markdown table for each."""

import importlib
import sys

import click

from benchmarks.compare import table

# name: (module, function, its arguments, the peer). Each module needs its own packages.
SUITES = {
    "cuda-dense": ("cuda_dense", "against_cudnn", (), "cuDNN"),
    "cuda-dense-mma": ("cuda_dense", "mma_against_flash", (), "FlashAttention-2"),
    "cuda-head-sizes": ("cuda_dense", "head_sizes", (), "cuDNN"),
    "cuda-options": ("cuda_dense", "options", (), "plain attngen"),
    "cuda-variants": ("cuda_variants", "against_flex", (), "FlexAttention"),
    "cuda-causal-function": ("cuda_variants", "causal_as_a_function", (), "causal=True"),
    "cuda-window-scaling": ("cuda_variants", "window_scaling", (), "a tenth of the length"),
    "cuda-rope": ("cuda_rope", "against_compiled_rope", (), "compiled RoPE, then cuDNN"),
    "wgsl-rope": ("wgsl_prefill", "with_rope", (), "plain attngen"),
    "wgsl-score-functions": ("wgsl_prefill", "score_functions", (), "plain attngen"),
    "wgsl-prefill": ("wgsl_prefill", "against_onnx", (), "ONNX Runtime"),
    "wgsl-prefill-portable": ("wgsl_prefill", "against_onnx", ("portable",), "ONNX Runtime"),
}


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
def main(suites: tuple[str, ...]) -> None:
    """Measure SUITES, or all of them, beside their peers."""
    for name in suites or SUITES:
        module, function, arguments, peer = SUITES[name]
        suite, results = getattr(importlib.import_module(f"benchmarks.{module}"), function), []
        for result in suite(*arguments):
            print(f"{name}: {result.case}: {result.ratio:.2f}", file=sys.stderr)
            results.append(result)
        print(f"### {name}\n\n{table(peer, results)}\n", flush=True)


main()
