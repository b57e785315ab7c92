"""FlashInfer's wrappers as peers, on attngen's arguments. Each is planned before its call returns.

It builds a module with nvcc on first use. Run this file to build them all side by side.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import flashinfer
import torch
from flashinfer import jit
from torch import Tensor

Call = Callable[[], Tensor]


def prefill(
    back_end: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool,
    cu_seqlens_q: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
) -> Call:
    """Packed queries, and pools in "bshd"."""
    (_, heads, dim), (_, page, kv_heads, _) = q.shape, k.shape
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), "NHD", backend=back_end)
    pages = _listed_pages(page_table, kv_lens, page)
    wrapper.plan(cu_seqlens_q, *pages, heads, kv_heads, dim, page, causal=causal, **_types(q, k))
    # With no `out`, each call would first fill one with zeros.
    return partial(wrapper.run, q, (k, v), out=torch.zeros_like(q))


def decode(
    tensor_cores: bool, q: Tensor, k: Tensor, v: Tensor, *, page_table: Tensor, kv_lens: Tensor
) -> Call:
    """One query for each sequence, and pools, all in "bhsd"."""
    (_, heads, _, dim), (_, kv_heads, page, _) = q.shape, k.shape
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        _workspace(), "HND", use_tensor_cores=tensor_cores
    )
    pages = _listed_pages(page_table, kv_lens, page)
    wrapper.plan(*pages, heads, kv_heads, dim, page, **_types(q, k))
    return lambda: wrapper.run(q[:, :, 0], (k, v))[:, :, None]


def latent(q: Tensor, k: Tensor, *, v_head_dim: int, page_table: Tensor, kv_lens: Tensor) -> Call:
    """Like `decode`. FlashInfer keeps the values' columns and the others in separate arrays."""
    (batch, heads, _, dim), page = q.shape, k.shape[2]
    widths = [v_head_dim, dim - v_head_dim]
    parts = [part.contiguous() for x in (q[:, :, 0], k[:, 0]) for part in x.split(widths, -1)]
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace(), backend="fa3")
    q_starts = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    starts, pages, _ = _listed_pages(page_table, kv_lens, page)
    options = dict(page_size=page, causal=False, sm_scale=dim**-0.5, **_types(q, k))
    wrapper.plan(q_starts, starts, pages, kv_lens, heads, *widths, **options)
    return lambda: wrapper.run(*parts)[:, :, None]


def _listed_pages(page_table: Tensor, kv_lens: Tensor, page: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where each sequence starts in one list of pages, that list, and the keys in its last page."""
    counts = (kv_lens + page - 1) // page
    is_used = torch.arange(page_table.shape[1], device=counts.device) < counts[:, None]
    # The kernels read every index array as the type of this one, and a sum widens to int64.
    starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    return starts, page_table[is_used], (kv_lens - 1) % page + 1


def _types(q: Tensor, k: Tensor) -> dict[str, torch.dtype]:
    return dict(q_data_type=q.dtype, kv_data_type=k.dtype)


def _workspace() -> Tensor:
    """As its manual asks: 128 MiB, zeroed before the first use."""
    return torch.zeros(2**27, dtype=torch.uint8, device="cuda")


def _modules() -> list[jit.JitSpec]:
    """Those that the suites use. Decoding on tensor cores is done by fa2's prefill."""
    types = dict(dtype_q=torch.bfloat16, dtype_o=torch.bfloat16, dtype_idx=torch.int32)
    plain = dict(pos_encoding_mode=0, use_sliding_window=False, use_logits_soft_cap=False)
    plain |= dict(head_dim_qk=128, head_dim_vo=128, **types)
    prefill_module = partial(jit.gen_batch_prefill_module, use_fp16_qk_reduction=False, **plain)
    mla = dict(head_dim_ckv=512, head_dim_kpe=64, use_profiler=False, **types)
    return [
        prefill_module("fa2", dtype_kv=torch.bfloat16),
        prefill_module("fa3", dtype_kv=torch.bfloat16),
        prefill_module("fa2", dtype_kv=torch.float8_e4m3fn),
        jit.gen_batch_decode_module(dtype_kv=torch.float8_e4m3fn, **plain),
        jit.gen_batch_mla_module("fa3", dtype_kv=torch.bfloat16, **mla),
    ]


def _build(module: jit.JitSpec) -> str:
    # Not `build_jit_specs`: ninja would keep its log elsewhere, and build again on first use.
    module.build(verbose=False)
    return f"Built {module.name}"


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        print(*pool.map(_build, _modules()), sep="\n")
