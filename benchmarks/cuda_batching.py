"""Continuous batching of a random Llama-3.2-1B in bfloat16, beside transformers' default for it.

The default is flash-attn where that is installed, and else SDPA. Each side has a model and a cache
of its own. Its manager is set up, and its CUDA graphs are captured, before the timing begins.
"""

import gc
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from benchmarks.compare import Result, Timer, compare
from benchmarks.cuda_torch import LLAMA_3_2_1B, random_model

# Requests, the shortest and the longest prompt, and new tokens.
CASES = {
    "8 prompts of 100, 64 new tokens": (8, 100, 100, 64),
    "64 prompts of 32 to 512, 64 new tokens": (64, 32, 512, 64),
    "8 prompts of 2,048 to 4,096, 32 new tokens": (8, 2048, 4096, 32),
}
# Room for every case. Left out, the first side's cache would take nearly all of the device.
_BLOCKS = 256


def against_the_default() -> Iterator[Result]:
    ours, peer, judge = (random_model(transformers.LlamaConfig(**LLAMA_3_2_1B)) for _ in range(3))
    ours.set_attn_implementation("attngen")
    for case, sizes in CASES.items():
        yield compare(case, 0, *(_timer(model, judge, *sizes) for model in (ours, peer)))
        for model in (ours, peer):
            model.destroy_cached_continuous_batching_manager()


def _timer(model: Any, judge: Any, count: int, shortest: int, longest: int, new: int) -> Timer:
    """Each run has new prompts, or it would find them in the cache."""
    lengths = torch.linspace(shortest, longest, count).int().tolist()
    generation = transformers.GenerationConfig(max_new_tokens=new, do_sample=False, eos_token_id=-1)
    settings = transformers.ContinuousBatchingConfig(num_blocks=_BLOCKS)
    generator = torch.Generator().manual_seed(0)

    def measure() -> float:
        prompts = [torch.randint(3, 100_000, (n,), generator=generator).tolist() for n in lengths]
        start = time.perf_counter()
        results = model.generate_batch(prompts, generation, settings, persistent_manager=True)
        seconds = time.perf_counter() - start
        tokens = [result.generated_tokens for result in results.values()]
        if [len(x) for x in tokens] != [new] * count:
            raise SystemExit(f"{model.config._attn_implementation} did not finish every request.")
        _check(judge, prompts[-1], tokens[-1])
        return seconds

    measure()
    # Each call ends with a collection, which would take as long as a small batch.
    gc.freeze()
    return measure


@torch.no_grad()
def _check(judge: Any, prompt: list[int], tokens: list[int]) -> None:
    """Rounding may swap the likeliest tokens, but no further than this, in standard deviations."""
    ids = torch.tensor([prompt + tokens], device=judge.device)
    logits = judge(ids[:, :-1], logits_to_keep=len(tokens)).logits[0].float()
    chosen = logits.gather(1, ids[0, len(prompt) :, None])[:, 0]
    if not (gap := float(((logits.amax(1) - chosen) / logits.std(1)).max())) < 0.5:
        raise SystemExit(f"A token's logit is {gap:.2g} below the best, so this is not timed.")
