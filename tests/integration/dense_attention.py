"""Attention as PyTorch evaluates it densely, to compare `attngen.torch` with."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

from attngen.dispatch import loading

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
on_cuda_only = pytest.mark.parametrize("torch_device", ["cuda"], indirect=True)
on_cpu_only = pytest.mark.parametrize("torch_device", ["cpu"], indirect=True)


def qkv(device, q_len=70, kv_len=None, *, batch=2, heads=2, kv_heads=None, dim=16, dtype=None):
    kv_shape = (batch, kv_heads or heads, kv_len or q_len, dim)
    shapes = ((batch, heads, q_len, dim), kv_shape, kv_shape)
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def over_pairs(score_mod, scores):
    """`score_mod` of each score, which FlexAttention would map it over in the same way."""

    def pair(b, h, q_idx, kv_idx):
        return score_mod(scores[b, h, q_idx, kv_idx], b, h, q_idx, kv_idx)

    return create_mask(pair, *scores.shape, device=scores.device)


def dense(q, k, v, score_mod=None, mask_mod=None, *, mask=None):
    """The output and the log-sum-exp."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * q.shape[-1] ** -0.5
    if score_mod:
        scores = over_pairs(score_mod, scores.float()).double()
    if mask_mod:
        mask = create_mask(mask_mod, *scores.shape, device=q.device)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    return scores.softmax(-1).nan_to_num() @ v, scores.logsumexp(-1)


def assert_near(out, wanted):
    tolerance = TOLERANCES[out.dtype]
    torch.testing.assert_close(out.double(), wanted.double(), atol=tolerance, rtol=tolerance)


def assert_dense(out, *args, **kwargs):
    assert_near(out, dense(*args, **kwargs)[0])


def kernels_compiled():
    return loading.load.cache_info().misses
