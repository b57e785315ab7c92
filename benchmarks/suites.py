"""The suites, by name."""

from typing import NamedTuple


class Suite(NamedTuple):
    function: str
    """Under its module, which loads on use: each needs its own packages."""
    peer: str
    """What a run is measured against. A stored result keeps the name that held for its run."""
    unit: str = "TFLOP/s"
    has_mean: bool = True
    """False where the peer is only a point of reference, or the cases have little in common."""


SUITES = {
    "cuda-dense": Suite("cuda_dense.against_cudnn", "cuDNN"),
    "cuda-dense-mma": Suite("cuda_dense.mma_against_flash", "FlashAttention-2"),
    "cuda-dense-flash": Suite("cuda_dense.against_flash_4", "FlashAttention-4"),
    "cuda-models": Suite("cuda_models.models", "PyTorch or FlashAttention-4", "µs"),
    "cuda-drawn-calls": Suite("cuda_models.drawn_calls", "SDPA's best back end", "µs"),
    "cuda-few-rows": Suite("cuda_models.few_rows", "SDPA's best back end", "µs"),
    "cuda-short": Suite("cuda_models.short_sequences", "a device copy", "µs"),
    "cuda-head-sizes": Suite("cuda_dense.head_sizes", "cuDNN"),
    "cuda-options": Suite("cuda_dense.options", "plain attngen"),
    "cuda-variants": Suite("cuda_variants.against_flex", "compiled FlexAttention"),
    "cuda-causal-function": Suite("cuda_variants.causal_as_a_function", "causal=True"),
    "cuda-window-scaling": Suite("cuda_variants.window_scaling", "a tenth of the length"),
    "cuda-sparse": Suite("cuda_sparse.against_flex", "compiled FlexAttention", "µs"),
    "cuda-key-blocks": Suite(
        "cuda_sparse.key_blocks_against_dense", "dense attngen", has_mean=False
    ),
    "cuda-gathering": Suite("cuda_sparse.gathering_against_dense", "dense attngen", "µs"),
    "cuda-table-scaling": Suite(
        "cuda_sparse.window_with_a_table", "a tenth of the length", "µs", has_mean=False
    ),
    "cuda-sparse-scaling": Suite(
        "cuda_sparse.without_a_window", "a tenth of the length", "µs", has_mean=False
    ),
    "cuda-rope": Suite("cuda_rope.against_compiled_rope", "compiled RoPE, then cuDNN"),
    "cuda-decode": Suite("cuda_decode.against_cudnn", "cuDNN", "GB/s"),
    "cuda-decode-clean": Suite("cuda_decode.against_cudnn_on_a_clean_cache", "cuDNN", "GB/s"),
    "cuda-decode-pages": Suite("cuda_decode.with_pages", "contiguous", "GB/s"),
    "cuda-decode-options": Suite("cuda_decode.options", "plain attngen", "GB/s", has_mean=False),
    "cuda-fp8-cache": Suite("cuda_caches.e4m3_against_flashinfer", "FlashInfer", "µs"),
    "cuda-fp8-decode": Suite("cuda_caches.e4m3_decoding", "attngen on bfloat16", "µs"),
    "cuda-fp8-prefill": Suite("cuda_caches.e4m3_prefill", "attngen on bfloat16", "µs"),
    "cuda-fp8-serving": Suite("cuda_caches.e4m3_serving", "attngen on bfloat16", "µs"),
    "cuda-latent": Suite("cuda_caches.latent_against_flashinfer", "FlashInfer", "µs"),
    "cuda-serving": Suite("cuda_serving.serving", "FlashAttention-4 or FlashInfer", "µs"),
    "cuda-serving-mixes": Suite("cuda_serving.drawn_mixes", "FlashAttention-4", "µs"),
    "cuda-serving-mma": Suite("cuda_serving.on_mma", "unscheduled", "µs"),
    "cuda-invariance": Suite("cuda_serving.invariance", "plain attngen", "µs"),
    "cuda-packed": Suite("cuda_serving.packed", "FlashAttention-2 or 4", "µs"),
    "cuda-training": Suite("cuda_training.against_the_fastest", "cuDNN or FlashAttention-4"),
    "cuda-training-mma": Suite("cuda_training.mma_against_flash", "FlashAttention-2"),
    "cuda-training-groups": Suite("cuda_training.groups_against_flash", "FlashAttention-2"),
    "cuda-training-dropout": Suite("cuda_training.dropout_against_flash", "FlashAttention-2"),
    "cuda-variant-training": Suite("cuda_training.variants_against_flex", "compiled FlexAttention"),
    "cuda-learned-table": Suite("cuda_training.learned_table", "plain causal", has_mean=False),
    "cuda-deterministic": Suite("cuda_training.deterministic", "without it"),
    "cuda-host-time": Suite("cuda_decode.host_time", "SDPA", "µs"),
    "cuda-first-call": Suite("first_call.on_cuda", "nothing cached", "ms", has_mean=False),
    "cuda-defaults": Suite("tuner.defaults_against_tuned", "tuned"),
    "cuda-tuner": Suite("tuner.poor_start_against_exhaustive", "an exhaustive search"),
    "cuda-llama": Suite("cuda_torch.llama_against_sdpa", "sdpa", "ms"),
    "cuda-generate": Suite("cuda_torch.generation_against_sdpa", "sdpa", "ms"),
    "cuda-batching": Suite("cuda_batching.against_the_default", "transformers' default", "ms"),
    "cuda-gemma": Suite("cuda_torch.gemma_against_flex", "flex_attention", "ms"),
    "cuda-block-masks": Suite("cuda_torch.block_masks_against_flex", "FlexAttention"),
    "cuda-torch-host-time": Suite("cuda_torch.host_time", "PyTorch", "µs"),
    "wgsl-prefill": Suite("wgsl_prefill.against_onnx", "ONNX Runtime WebGPU"),
    "wgsl-prefill-portable": Suite("wgsl_prefill.portable_against_onnx", "ONNX Runtime WebGPU"),
    "wgsl-matrix": Suite("wgsl_prefill.matrix_against_onnx", "ONNX Runtime WebGPU"),
    "wgsl-small": Suite("wgsl_prefill.small_against_onnx", "ONNX Runtime WebGPU", "µs"),
    "wgsl-score-functions": Suite("wgsl_prefill.score_functions", "plain attngen"),
    "wgsl-rope": Suite("wgsl_prefill.with_rope", "plain attngen"),
    "wgsl-table-scaling": Suite("wgsl_sparse.window_with_a_table", "a tenth of the length", "µs"),
    "wgsl-sparse-scaling": Suite(
        "wgsl_sparse.without_a_window", "at the rate of a tenth", "µs", has_mean=False
    ),
    "wgsl-backward": Suite("wgsl_backward.against_forward", "the forward pass"),
    "wgsl-decode": Suite("wgsl_decode.against_copy", "a device copy", "GB/s"),
    "wgsl-serving": Suite("wgsl_serving.against_one_kernel", "unscheduled", "µs"),
    "wgsl-serving-padded": Suite("wgsl_serving.padded_against_one_kernel", "unscheduled", "µs"),
    "wgsl-caches": Suite("wgsl_caches.against_float16", "attngen on float16", "µs"),
    "wgsl-first-call": Suite("first_call.on_wgsl", "nothing cached", "ms", has_mean=False),
    "wgsl-js-prepared": Suite("js_host.prepared", "cached bind groups", "µs"),
    "wgsl-js-encode": Suite("js_host.unprepared", "fresh bind groups", "µs"),
}

# What the chart and the README show, and each suite's work.
HEADLINES = {
    "cuda-dense": "CUDA prefill",
    "cuda-dense-flash": "CUDA prefill",
    "cuda-dense-mma": "CUDA prefill by mma.sync",
    "cuda-variants": "CUDA custom variants",
    "cuda-rope": "CUDA prefill with RoPE",
    "cuda-decode": "CUDA decoding",
    "cuda-serving": "Serving batches",
    "cuda-serving-mixes": "Drawn serving batches",
    "cuda-invariance": "Batch-invariant serving",
    "cuda-packed": "Packed sequences",
    "cuda-models": "Models' SDPA calls",
    "cuda-drawn-calls": "Drawn SDPA calls",
    "cuda-sparse": "Sparse masks",
    "cuda-training": "Training",
    "cuda-training-mma": "Training by mma.sync",
    "cuda-variant-training": "Training variants",
    "cuda-fp8-cache": "Decoding from e4m3",
    "cuda-fp8-serving": "Serving from e4m3",
    "cuda-latent": "Latent decoding",
    "wgsl-prefill": "WGSL prefill",
    "wgsl-prefill-portable": "WGSL prefill, default limits",
    "wgsl-matrix": "WGSL on tensor cores, experimental",
}
