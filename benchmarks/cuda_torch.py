"""`attngen.torch` on CUDA: whole models of transformers, and single calls, beside PyTorch's own.

Models have random weights in bfloat16. A forward pass is timed on the host, from its call until the
device has finished, so masks, host time and every other layer count.
"""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex
from torch.nn.functional import scaled_dot_product_attention

import attngen.torch
from benchmarks import cuda_variants
from benchmarks.compare import Result, Timer, compare, flops_of
from benchmarks.cuda_decode import check as check_decode
from benchmarks.cuda_decode import growing_timer, host_timer
from benchmarks.cuda_timing import check, normal, timer

DEVICE, LENGTH = "cuda", 8192
_PASSES, _STEPS, _NEW_TOKENS = 5, 10, 50

LLAMA_3_2_1B = dict(
    vocab_size=128_256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=64,
    max_position_embeddings=131_072,
    tie_word_embeddings=True,
    rope_parameters=dict(
        rope_type="llama3",
        rope_theta=500_000.0,
        factor=32.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=8192,
    ),
)
# The defaults are those of Gemma 2 2B. With 8 of its 26 layers it has 1.2 billion weights.
GEMMA_2 = dict(num_hidden_layers=8)


def llama_against_sdpa() -> Iterator[Result]:
    model = random_model(transformers.LlamaConfig(**LLAMA_3_2_1B))
    yield from _prefill(model, "sdpa")
    yield _decode(model, "sdpa", "decode step, 1 × 8,192", _tokens(LENGTH))
    yield _decode(model, "sdpa", "decode step, 4 left-padded", _left_padded())


def generation_against_sdpa() -> Iterator[Result]:
    """Each run has a longer prompt than the last one's end, so none of its lengths was seen."""
    model = random_model(transformers.LlamaConfig(**LLAMA_3_2_1B))
    settings = dict(min_new_tokens=_NEW_TOKENS, max_new_tokens=_NEW_TOKENS, do_sample=False)
    flash_first = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]

    def side(name: str, paddings: tuple[int, ...]) -> Timer:
        lengths = itertools.count(100, _NEW_TOKENS)

        def measure() -> float:
            model.set_attn_implementation(name)
            inputs = _tokens(*np.subtract(next(lengths), paddings).tolist())
            with sdpa_kernel(flash_first):
                return _seconds(partial(model.generate, **inputs, **settings, pad_token_id=0))

        measure()
        return measure

    for case, paddings in (("1 sequence", (0,)), ("4 left-padded", (0, 10, 30, 60))):
        yield compare(case, 0, side("attngen", paddings), side("sdpa", paddings))


def gemma_against_flex() -> Iterator[Result]:
    yield from _prefill(random_model(transformers.Gemma2Config(**GEMMA_2)), "flex_attention")


def block_masks_against_flex() -> Iterator[Result]:
    """The same functions and BlockMask go to both sides. Neither is timed building it."""
    batch, heads, length, dim = 2, cuda_variants.HEADS, cuda_variants.LENGTH, cuda_variants.DIM
    q, k, v = (normal(batch, heads, length, dim) for _ in "qkv")
    functions = (attngen.torch.flex_attention, torch.compile(flex.flex_attention, dynamic=False))
    cases, index = cuda_variants.cases(), torch.arange(length, device=DEVICE)
    for name in ("window of 1,024", "documents", "softcap 50"):
        options, mask_mod, score_mod = cases[name]
        block_mask = flex.create_block_mask(mask_mod, None, None, length, length)
        sides = [partial(function, q, k, v, score_mod, block_mask) for function in functions]
        for side in sides:
            check(side(), q, k, v, **options)
        pairs = batch * heads * int(mask_mod(0, 0, index[:, None], index).sum())
        yield compare(name, flops_of(pairs, dim), *map(timer, sides))


def host_time() -> Iterator[Result]:
    q, k, v = (normal(1, 8, 256, 64) for _ in "qkv")
    slopes = torch.rand(8, device=DEVICE)
    block_mask = flex.create_block_mask(cuda_variants.causal, None, None, 256, 256)

    def alibi(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return score + slopes[h] * (kv_idx - q_idx)

    sdpas = (attngen.torch.scaled_dot_product_attention, scaled_dot_product_attention)
    sides = [partial(function, q, k, v, is_causal=True) for function in sdpas]
    yield compare("SDPA, a repeated prefill", 0, *map(host_timer, sides))
    by_token = [normal(1, 256, 8, 64).transpose(1, 2) for _ in "qkv"]
    sides = [partial(function, *by_token, is_causal=True) for function in sdpas]
    yield compare("SDPA, the same on transposed tensors", 0, *map(host_timer, sides))
    yield from _at_new_lengths()
    flexes = (attngen.torch.flex_attention, torch.compile(flex.flex_attention, dynamic=False))
    sides = [partial(function, q, k, v, alibi, block_mask) for function in flexes]
    yield compare("flex_attention, with ALiBi and a BlockMask", 0, *map(host_timer, sides))


def _at_new_lengths() -> Iterator[Result]:
    """PyTorch is held to FlashAttention-2: cuDNN takes milliseconds to plan each new length."""
    heads, dim, room = 8, 128, normal(8 * 128 * 4096)

    def rows(length: int) -> torch.Tensor:
        return room[: heads * length * dim].view(1, heads, length, dim)

    def decode(keys: int) -> tuple[torch.Tensor, ...]:
        return rows(1), rows(keys), rows(keys)

    sdpas = (attngen.torch.scaled_dot_product_attention, scaled_dot_product_attention)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for function in sdpas:
            check_decode(function(*decode(999)), *decode(999))
        sides = [host_timer(partial(function, *decode(999))) for function in sdpas]
        results = [compare("SDPA, a repeated decode", 0, *sides)]
        for case, arrays_at in (("decode", decode), ("prefill", lambda n: [rows(n)] * 3)):
            sides = [growing_timer(function, arrays_at) for function in sdpas]
            results.append(compare(f"SDPA, a {case} at a new length", 0, *sides))
    yield from results


def random_model(config: Any) -> Any:
    attngen.torch.register_transformers()
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _tokens(*lengths: int) -> dict[str, Any]:
    """As a tokenizer gives them, with a mask even where nothing is padding."""
    longest = max(lengths)
    mask = torch.stack([torch.arange(longest) >= longest - length for length in lengths]).long()
    ids = torch.randint(3, 100, mask.shape)
    return {"input_ids": ids.to(DEVICE), "attention_mask": mask.to(DEVICE)}


def _left_padded() -> dict[str, Any]:
    return _tokens(*(LENGTH * eighths // 32 for eighths in (8, 7, 6, 4)))


def _prefill(model: Any, peer: str) -> Iterator[Result]:
    for case, inputs in (
        ("prefill, 1 × 8,192", _tokens(LENGTH)),
        ("prefill, 4 left-padded to 2,048", _left_padded()),
    ):
        forward = torch.no_grad()(partial(model, **inputs, logits_to_keep=1))
        yield _compare(case, model, peer, lambda forward=forward: forward, _PASSES)


def _decode(model: Any, peer: str, case: str, inputs: dict[str, Any]) -> Result:
    """Steps with a dynamic cache, uncompiled, so each has a length of its own."""

    @torch.no_grad()
    def after_prefill() -> Callable[[], Any]:
        state = model(**inputs, logits_to_keep=1)
        name = next(name for name, x in state.items() if isinstance(x, transformers.Cache))
        mask, token = inputs["attention_mask"], inputs["input_ids"][:, -1:]

        @torch.no_grad()
        def step() -> Any:
            nonlocal mask
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            return model(token, attention_mask=mask, **{name: state[name]})

        return step

    return _compare(case, model, peer, after_prefill, _STEPS)


def _compare(
    case: str, model: Any, peer: str, prepare: Callable[[], Callable[[], Any]], calls: int
) -> Result:
    """Both sides share one model, whose attention is switched."""

    def side(name: str) -> Timer:
        def measure() -> float:
            model.set_attn_implementation(name)
            call = prepare()
            return statistics.median(_seconds(call) for _ in range(calls))

        return measure

    logits = []
    for name in ("attngen", peer):
        model.set_attn_implementation(name)
        logits.append(prepare()().logits.float())
    # bfloat16 rounds in every layer, so two right results differ by a few percent.
    if not (error := float((logits[0] - logits[1]).norm() / logits[1].norm())) < 0.06:
        raise SystemExit(f"{case}: the logits differ by {error:.2g}, so they are not timed.")
    return compare(case, 0, side("attngen"), side(peer))


def _seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start
