"""Forward and backward together, through autograd. A step counts as 3.5 forward passes."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import attngen as ag
from benchmarks import cuda_variants
from benchmarks.compare import Result, Timer, compare, dense_pairs, fastest, flops_of
from benchmarks.cuda_dense import TOKENS, WIDTH
from benchmarks.cuda_timing import normal, timer
from benchmarks.cuda_variants import BATCH, DIM, HEADS, LENGTH, causal

LENGTHS, REACH = (1024, 4096, 16384), 128
Function = Callable[..., Any] | None


class Problem:
    """The functions are FlexAttention's, and say what each side should compute."""

    def __init__(
        self,
        batch: int,
        length: int,
        dim: int,
        mask_mod: Function = None,
        score_mod: Function = None,
        group: int = 1,
    ) -> None:
        heads = WIDTH // dim
        self.arrays = [
            normal(batch, count, length, dim).requires_grad_()
            for count in (heads, heads // group, heads // group)
        ]
        self.upstream = normal(batch, heads, length, dim)
        # The first KV head and its query heads, densely and in float32.
        q, k, v = (
            x[0, :count].detach().float().requires_grad_()
            for x, count in zip(self.arrays, (group, 1, 1), strict=True)
        )
        index = torch.arange(length, device="cuda")
        place = (0, index[:group, None, None], index[:, None], index)
        scores = q @ k.mT / dim**0.5
        scores = score_mod(scores, *place) if score_mod else scores
        shown = mask_mod(*place) if mask_mod else None
        scores = scores if shown is None else scores.masked_fill(~shown, -torch.inf)
        out = scores.softmax(-1) @ v
        self._wanted = torch.autograd.grad(out, (q, k, v), self.upstream[0, :group].float())
        pairs = length**2 if shown is None else int(shown.sum())
        self.flops = 7 * flops_of(batch * heads * pairs, dim) // 2

    def step(self, attend: Callable[..., Any], *learners: torch.Tensor) -> Timer:
        def call() -> Any:
            out = attend(*self.arrays)
            return torch.autograd.grad(out, (*self.arrays, *learners), self.upstream)

        return self.checked(call)

    def flash_4(self, is_causal: bool) -> Timer:
        """On copies in "bshd", its own layout, which are made beforehand."""
        from flash_attn.cute import flash_attn_func  # noqa: PLC0415

        *arrays, upstream = (
            x.detach().transpose(1, 2).contiguous() for x in (*self.arrays, self.upstream)
        )
        leaves = [x.requires_grad_() for x in arrays]

        def call() -> Any:
            out, _ = flash_attn_func(*leaves, causal=is_causal)
            return [x.transpose(1, 2) for x in torch.autograd.grad(out, leaves, upstream)]

        return self.checked(call)

    def sdpa(self, back_end: SDPBackend, **options: Any) -> Timer:
        """The back end is chosen around each measurement, and not within the timed calls."""
        with sdpa_kernel(back_end):
            measure = self.step(partial(scaled_dot_product_attention, **options))
        return sdpa_kernel(back_end)(measure)

    def checked(self, call: Callable[[], Any]) -> Timer:
        for found, wanted in zip(call(), self._wanted, strict=False):
            error = float((found[0, : len(wanted)] - wanted).norm() / wanted.norm())
            if not error < 0.02:
                raise SystemExit(
                    f"A side is wrong, so it is not timed: relative error {error:.2g}."
                )
        return timer(call)


def against_the_fastest() -> Iterator[Result]:
    for name, problem, is_causal in _dense_problems(LENGTHS):
        ours = problem.step(partial(ag.attention, causal=is_causal))
        peers = {
            "cuDNN": partial(problem.sdpa, SDPBackend.CUDNN_ATTENTION, is_causal=is_causal),
            "FlashAttention-4": partial(problem.flash_4, is_causal),
        }
        yield compare(name, problem.flops, ours, fastest(peers))


def mma_against_flash() -> Iterator[Result]:
    for name, problem, is_causal in _dense_problems(LENGTHS):
        ours = problem.step(partial(ag.attention, causal=is_causal, arch="sm_80"))
        peer = problem.sdpa(SDPBackend.FLASH_ATTENTION, is_causal=is_causal)
        yield compare(name, problem.flops, ours, peer)


def groups_against_flash() -> Iterator[Result]:
    for batch, length, group in ((4, 4096, 4), (1, 2048, 4), (2, 2048, 16)):
        problem = Problem(batch, length, DIM, causal, group=group)
        ours = problem.step(partial(ag.attention, causal=True, arch="sm_80"))
        peer = problem.sdpa(SDPBackend.FLASH_ATTENTION, is_causal=True, enable_gqa=True)
        yield compare(f"{batch} × {length:,}, groups of {group}", problem.flops, ours, peer)


def dropout_against_flash() -> Iterator[Result]:
    """The two sides drop different pairs, so only the conformance cases check this one."""
    for dim in (64, 128):
        q, k, v = (normal(4, WIDTH // dim, 4096, dim).requires_grad_() for _ in "qkv")
        sides = (
            partial(ag.attention, q, k, v, causal=True, dropout=0.1),
            partial(scaled_dot_product_attention, q, k, v, is_causal=True, dropout_p=0.1),
        )
        steps = [lambda f=f, x=(q, k, v): torch.autograd.grad(f(), x, x[0]) for f in sides]
        flops = 7 * flops_of(dense_pairs(4, WIDTH // dim, 4096, True), dim) // 2
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            for step in steps:
                step()
            yield compare(f"d{dim} causal, 4,096", flops, *map(timer, steps))


def deterministic() -> Iterator[Result]:
    for name, problem, is_causal in _dense_problems((4096,)):

        def step(fixed: bool, problem: Problem = problem, is_causal: bool = is_causal) -> Any:
            arrays = [x.detach() for x in problem.arrays]
            state = ag.attention_state(*arrays, causal=is_causal)
            found = ag.attention_backward(
                *arrays, state, problem.upstream, causal=is_causal, deterministic=fixed
            )
            return found.q, found.k, found.v

        yield compare(
            name, problem.flops, *(problem.checked(partial(step, x)) for x in (True, False))
        )


def variants_against_flex() -> Iterator[Result]:
    flex = torch.compile(flex_attention, dynamic=False)
    for name, (options, mask_mod, score_mod) in cuda_variants.cases().items():
        problem = Problem(BATCH, LENGTH, DIM, mask_mod, score_mod)
        block_mask = create_block_mask(mask_mod, None, None, LENGTH, LENGTH)
        ours = problem.step(partial(ag.attention, **options))
        peer = problem.step(partial(flex, score_mod=score_mod, block_mask=block_mask))
        yield compare(name, problem.flops, ours, peer)


def learned_table() -> Iterator[Result]:
    """A step that also learns a bias for each head and distance, against a plain causal one."""
    table = torch.randn(HEADS, 2 * REACH + 1, device="cuda", requires_grad=True)

    def biased(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, *, table: Any) -> Any:
        return score + table[h, (kv_idx - q_idx).clip(-REACH, REACH) + REACH]

    problem = Problem(BATCH, LENGTH, DIM, causal, partial(biased, table=table.detach()))
    attend = partial(ag.attention, causal=True, score_mod=biased, inputs={"table": table})
    plain = Problem(BATCH, LENGTH, DIM, causal).step(partial(ag.attention, causal=True))
    yield compare(f"{2 * REACH + 1} distances", problem.flops, problem.step(attend, table), plain)


def _dense_problems(lengths: tuple[int, ...]) -> Iterator[tuple[str, Problem, bool]]:
    for dim, is_causal, length in product((64, 128, 256), (False, True), lengths):
        problem = Problem(TOKENS // length, length, dim, causal if is_causal else None)
        yield f"d{dim}{' causal' * is_causal}, {length:,}", problem, is_causal
