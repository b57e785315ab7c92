"""`attngen.torch.scaled_dot_product_attention` against PyTorch's."""

import subprocess
import sys

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as pytorch

import attngen as ag
from attngen.torch import scaled_dot_product_attention as sdpa
from tests.integration.dense_attention import assert_near, on_cuda_only, qkv


def assert_as_pytorch(q, k, v, attn_mask=None, **options):
    out = sdpa(q, k, v, attn_mask, **options)
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.double()
    assert (out.dtype, out.device) == (q.dtype, q.device)
    assert_near(out, pytorch(q.double(), k.double(), v.double(), attn_mask, **options))
    return out


@pytest.mark.parametrize("lengths", [(70, 70), (40, 150), (150, 40), (1, 90)], ids=str)
def test_causal_is_aligned_to_the_start(torch_device, lengths):
    assert_as_pytorch(*qkv(torch_device, *lengths), is_causal=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_grouped_heads_and_scale(torch_device, dtype):
    q, k, v = qkv(torch_device, 150, heads=4, kv_heads=2, dtype=dtype)
    assert_as_pytorch(q, k, v, is_causal=True, enable_gqa=True, scale=0.1)


@pytest.mark.parametrize("shape", [(70, 90), (2, 1, 1, 90), (2, 70, 90), (2, 2, 70, 90)], ids=str)
def test_masks_broadcast(torch_device, shape):
    q, k, v = qkv(torch_device, 70, 90)
    shown = torch.rand(shape, device=torch_device) < 0.7
    assert_as_pytorch(q, k, v, shown)
    assert_as_pytorch(q, k, v, torch.randn_like(shown, dtype=q.dtype).where(shown, -torch.inf))


def test_an_expanded_mask_of_sixteen_bits(torch_device):
    q, k, v = qkv(torch_device, dtype=torch.bfloat16)
    assert_as_pytorch(q, k, v, torch.randn(70).to(q).expand(2, 2, 70, 70))


def test_a_row_with_no_key_gives_zeros(torch_device):
    shown = torch.ones(70, 70, dtype=torch.bool, device=torch_device).tril(-1)
    assert not assert_as_pytorch(*qkv(torch_device), shown)[:, :, 0].any()


def test_causal_bias_objects(torch_device):
    q, k, v = qkv(torch_device, 40, 70)
    for bias, diagonal in ((causal_upper_left, 0), (causal_lower_right, 30)):
        shown = torch.ones(40, 70, dtype=torch.bool, device=torch_device).tril(diagonal)
        assert_near(sdpa(q, k, v, bias(40, 70)), pytorch(q.double(), k.double(), v.double(), shown))
    with pytest.raises(ag.InputError, match=r"causal_lower_right\(40, 40\), but .* 70 keys"):
        sdpa(q, k, v, causal_lower_right(40, 40))


@pytest.mark.parametrize("scale", [0, -0.5, torch.tensor(0.3)], ids=str)
def test_odd_scales(torch_device, scale):
    assert_as_pytorch(*qkv(torch_device), scale=scale)


def test_the_lowest_float_hides_a_key_only_beside_a_higher_one(torch_device):
    q, k, v = qkv(torch_device)
    shown = torch.ones(70, 70, dtype=torch.bool, device=torch_device).tril(-1)
    assert_as_pytorch(q, k, v, torch.where(shown, 0, torch.finfo().min))


def test_vmap(torch_device):
    q, k, v = qkv(torch_device)
    masks = torch.randn(70, 3, 70, device=torch_device)
    out = torch.vmap(sdpa, in_dims=(None, None, None, 1))(q, k, v, masks)
    assert torch.equal(out, torch.stack([sdpa(q, k, v, mask) for mask in masks.unbind(1)]))
    assert_near(torch.vmap(sdpa)(q, k, v), sdpa(q, k, v))
    with torch.enable_grad():
        losses = [f(q.requires_grad_(), k, v).square().sum() for f in (torch.vmap(sdpa), sdpa)]
        assert_near(*(torch.autograd.grad(loss, q)[0] for loss in losses))


@pytest.mark.parametrize(
    ("q_axes", "k_axes", "v_axes", "mask_axes"),
    [
        ((), (), (), ()),
        ((3,), (3,), (3,), (3,)),
        ((2, 3, 2), (2, 3, 2), (2, 3, 2), (2, 1, 1)),
        ((2, 3, 2), (3, 2), (3, 2), (3, 1)),
        ((1, 2), (3, 2), (3, 2), (3, 1)),
        ((3, 1), (1, 2), (3, 1), ()),
        ((2, 2), (), (), (2,)),
    ],
    ids=str,
)
def test_leading_axes_broadcast(torch_device, q_axes, k_axes, v_axes, mask_axes):
    q, k, v = (
        torch.randn(*axes, length, 16, device=torch_device)
        for axes, length in ((q_axes, 20), (k_axes, 33), (v_axes, 33))
    )
    assert_as_pytorch(q, k, v, torch.rand(*mask_axes, 20, 33, device=torch_device) < 0.7)


def test_key_and_value_may_differ_in_heads_and_size(torch_device):
    q, k, _ = qkv(torch_device, heads=4, kv_heads=2)
    assert_as_pytorch(q, k, torch.randn(2, 1, 70, 8, device=torch_device), enable_gqa=True)


def test_the_output_lies_in_memory_as_the_query_does(torch_device):
    q, k, v = qkv(torch_device)
    assert assert_as_pytorch(q, k, v, is_causal=True).is_contiguous()
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
    assert assert_as_pytorch(q, k, v, is_causal=True).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("dim", [64, 6])
def test_transposed_tensors_again_and_at_new_lengths(torch_device, dim):
    for batch, length in ((2, 40), (2, 40), (2, 41), (3, 23), (2, 0)):
        rows = torch.randn(3, batch, length, 4, dim, device=torch_device, dtype=torch.float16)
        out = assert_as_pytorch(*rows.transpose(2, 3), is_causal=True)
        assert out.transpose(1, 2).is_contiguous()


def test_nothing_to_do(torch_device):
    q, k, v = qkv(torch_device)
    assert sdpa(q[:, :, :0], k, v, is_causal=True).shape == (2, 2, 0, 16)
    assert not sdpa(q, k[:, :, :0], v[:, :, :0], is_causal=True).any()


def test_autocast(torch_device):
    q, k, v = qkv(torch_device, 150, heads=4, kv_heads=2)
    options = dict(is_causal=True, enable_gqa=True)
    with torch.autocast(torch_device, torch.bfloat16):
        out = sdpa(q, k, v.bfloat16(), **options)
    assert torch.equal(out, sdpa(q.bfloat16(), k.bfloat16(), v.bfloat16(), **options))


def test_what_cannot_be_done_is_refused(torch_device):
    q, k, v = qkv(torch_device, heads=4, kv_heads=2)
    with pytest.raises(ag.InputError, match="dropout must be at least 0, and below 1"):
        sdpa(q, q, q, dropout_p=1.0)
    with pytest.raises(ag.InputError, match="enable_gqa"):
        sdpa(q, k, v)
    with pytest.raises(ag.InputError, match="booleans or floats"):
        sdpa(q, q, q, torch.ones(70, 70, dtype=torch.int64, device=torch_device))
    with pytest.raises(ag.InputError, match="float64"):
        sdpa(*[q.double()] * 3)


def test_a_learned_scale_and_tangents_are_refused(torch_device):
    q, k, v = qkv(torch_device)
    learned = torch.nn.Parameter(torch.randn(70, 70, device=torch_device))
    with torch.enable_grad(), pytest.raises(ag.InputError, match="one number that needs no grad"):
        sdpa(q, k, v, scale=learned[0, 0])
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ag.Error, match="tangent"):
        sdpa(torch.autograd.forward_ad.make_dual(q, q), k, v)


@on_cuda_only
def test_only_the_output_is_allocated_and_nothing_waits(torch_device):
    q, k, v = torch.randn(2, 512, 3, 4, 64).to(torch_device, torch.bfloat16).permute(2, 0, 3, 1, 4)
    sdpa(q, k, v, is_causal=True)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        sdpa(q, k, v, is_causal=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1


def test_torch_stays_optional():
    script = (
        "import sys, attngen; assert 'torch' not in sys.modules; sys.modules['torch'] = None\n"
        "import attngen.torch"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'needs PyTorch. Install it with `pip install "attngen[torch]"`' in result.stderr
