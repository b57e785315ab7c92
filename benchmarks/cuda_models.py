"""SDPA as models call it, against the fastest peer that takes each call."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attngen.torch
from benchmarks.compare import Result, Timer, compare, fastest
from benchmarks.cuda_timing import normal, timer

_BACK_ENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FlashAttention-2": SDPBackend.FLASH_ATTENTION,
    "SDPA efficient": SDPBackend.EFFICIENT_ATTENTION,
}


@dataclass(frozen=True)
class Layer:
    batch: int
    heads: int
    length: int
    dim: int
    mask: str | None = None
    keys: int | None = None
    group: int = 1
    causal: bool = False
    dtype: torch.dtype = torch.bfloat16


MODELS = {
    "BERT: 64 × 12 × 128, d64, padding": Layer(64, 12, 128, 64, "padding"),
    "ViT: 64 × 12 × 197, d64": Layer(64, 12, 197, 64),
    "Swin: 2,048 × 4 × 49, d32, bias": Layer(2048, 4, 49, 32, "bias"),
    "T5: 16 × 12 × 512, d64, bias": Layer(16, 12, 512, 64, "bias"),
    "pair bias: 384 × 4 × 384, d32": Layer(384, 4, 384, 32, "bias"),
    "Whisper: 8 × 20 × 1,500, d64": Layer(8, 20, 1500, 64),
    "cross-attention: 2 × 10 × 4,096 on 77, d64": Layer(2, 10, 4096, 64, keys=77),
    "U-Net: 2 × 8 × 4,096, d40": Layer(2, 8, 4096, 40),
    "VAE: 1 × 1 × 16,384, d512": Layer(1, 1, 16384, 512),
    "DiT: 1 × 24 × 4,608, d128": Layer(1, 24, 4608, 128),
    "time axis: 8,192 × 8 × 16, d64": Layer(8192, 8, 16, 64),
    "4 × 32 × 2,048, d128, boolean causal mask": Layer(4, 32, 2048, 128, "boolean"),
    "the same, additive": Layer(4, 32, 2048, 128, "additive"),
    "float32: 32 × 12 × 197, d64": Layer(32, 12, 197, 64, dtype=torch.float32),
    "float32: 2 × 16 × 4,096, d128": Layer(2, 16, 4096, 128, dtype=torch.float32),
}


class Inputs:
    """Transposed from [batch, length, heads, dim], as projections give them."""

    def __init__(self, layer: Layer) -> None:
        self.layer, keys = layer, layer.keys or layer.length
        sizes = [(layer.length, layer.heads), *[(keys, layer.heads // layer.group)] * 2]
        self.arrays = [
            normal(layer.batch, *size, layer.dim, dtype=layer.dtype).transpose(1, 2)
            for size in sizes
        ]
        self.options = dict(attn_mask=_mask(layer, keys), is_causal=layer.causal)
        self.options["enable_gqa"] = layer.group > 1
        # The first rows of the first head, in float64.
        q, k, v = (x[:1, :1].double() for x in self.arrays)
        mask = self.options["attn_mask"]
        if mask is not None:
            mask = mask[:1, :1, :64].to(torch.bool if mask.dtype == torch.bool else torch.float64)
        self.wanted = scaled_dot_product_attention(q[:, :, :64], k, v, mask, is_causal=layer.causal)

    def ours(self) -> Timer:
        function = attngen.torch.scaled_dot_product_attention
        return self.checked(partial(function, *self.arrays, **self.options))

    def sdpa(self, back_end: SDPBackend) -> Timer:
        """Choosing the back end costs host time, which the timer keeps out."""

        def call() -> torch.Tensor:
            with sdpa_kernel(back_end):
                return scaled_dot_product_attention(*self.arrays, **self.options)

        return self.checked(call)

    def back_ends(self) -> dict[str, Callable[[], Timer]]:
        return {name: partial(self.sdpa, back_end) for name, back_end in _BACK_ENDS.items()}

    def flash_4(self) -> Timer:
        from flash_attn.cute import flash_attn_func  # noqa: PLC0415

        if self.layer.mask:
            raise NotImplementedError("FlashAttention-4 takes no mask array")
        rows = [x.transpose(1, 2) for x in self.arrays]
        return self.checked(lambda: flash_attn_func(*rows)[0].transpose(1, 2))

    def checked(self, call: Callable[[], torch.Tensor]) -> Timer:
        if not (call()[:1, :1, :64] - self.wanted).norm() < 0.01 * self.wanted.norm():
            raise SystemExit(f"A side is wrong on {self.layer}, so it is not timed.")
        return timer(call)


def _mask(layer: Layer, keys: int) -> torch.Tensor | None:
    """Padding hides up to half of each sequence."""
    if layer.mask is None:
        return None
    if layer.mask == "bias":
        return normal(1, layer.heads, layer.length, keys, dtype=layer.dtype)
    seeded = torch.Generator().manual_seed(0)
    lengths = torch.randint(keys // 2 + 1, keys + 1, (layer.batch, 1, 1, 1), generator=seeded)
    shown = (torch.arange(keys) < lengths).cuda()
    if layer.mask != "padding":
        shown = shown.expand(-1, 1, layer.length, -1).tril()
    if layer.mask == "additive":
        return (~shown).to(layer.dtype) * torch.finfo(layer.dtype).min
    return shown


def models() -> Iterator[Result]:
    for name, layer in MODELS.items():
        inputs = Inputs(layer)
        peers = inputs.back_ends() | {"FlashAttention-4": inputs.flash_4}
        yield compare(name, 0, inputs.ours(), fastest(peers, may_refuse=True))


def short_sequences() -> Iterator[Result]:
    """About 200 MB a call, against a copy that moves as many bytes as q, k, v and out hold."""
    lengths = (16, 25, 36, 49, 64, 77, 100, 128, 144, 197)
    biased = [(49, 32, "bias"), (144, 32, "bias"), (128, 64, "padding"), (197, 64, "padding")]
    for length, dim, mask in [*product(lengths, (32, 64), [None]), *biased]:
        inputs = Inputs(Layer(2**22 // (length * dim), 6, length, dim, mask))
        source = normal(2 * inputs.arrays[0].numel())
        name = f"{inputs.layer.batch:,} × 6 × {length}, d{dim}" + f", {mask}" * bool(mask)
        yield compare(
            name, 0, inputs.ours(), timer(partial(torch.empty_like(source).copy_, source))
        )


def drawn_calls() -> Iterator[Result]:
    """No rule was fitted to these."""
    rng = random.Random(0)
    for _ in range(50):
        keys, dim = round(2 ** rng.uniform(0, 15)), rng.choice((32, 64, 64, 80, 128, 128, 256, 512))
        length = rng.choice((keys, keys, 1, min(keys, 64)))
        group, mask = rng.choice((1, 1, 4)), rng.choice((None, None, "padding"))
        heads = rng.choice((4, 16))
        batch = max(rng.choice((2**19, 2**24)) // (keys * heads * dim), 1)
        causal = length == keys and not mask and rng.random() < 0.5
        yield _against_sdpa(Layer(batch, heads, length, dim, mask, keys, group, causal))


def few_rows() -> Iterator[Result]:
    """No rule was fitted to these either."""
    rng = random.Random(0)
    for decodes in [True] * 16 + [False] * 16:
        heads, group = rng.choice(((32, 4), (28, 7), (16, 2), (12, 1), (8, 4)))
        keys, dim = round(2 ** rng.uniform(10, 15)), rng.choice((64, 128, 128, 256))
        batch, length = (rng.randint(1, 24), 1) if decodes else (1, round(2 ** rng.uniform(4, 8)))
        yield _against_sdpa(Layer(batch, heads, length, dim, keys=keys, group=group))


def _against_sdpa(x: Layer) -> Result:
    name = f"{x.batch:,} × {x.heads}/{x.heads // x.group} × {x.length:,} on {x.keys:,}, d{x.dim}"
    name += ", causal" * x.causal + ", padding" * bool(x.mask)
    inputs = Inputs(x)
    peers = inputs.back_ends()
    # No fused back end takes groups of the widest heads, and only cuDNN may take them masked.
    if x.group > 1 and (x.dim > 256 or x.mask):
        peers["SDPA math"] = partial(inputs.sdpa, SDPBackend.MATH)
    return compare(name, 0, inputs.ours(), fastest(peers, may_refuse=True))
