"""The manual's line for diffusers, on small random models, against PyTorch's own attention."""

import pytest
import torch

import attngen.torch
from attngen.api.attending import ATTENTION
from tests.api.test_examples import blocks

diffusers = pytest.importorskip("diffusers")
WIDTHS = dict(block_out_channels=(16, 32), norm_num_groups=8, layers_per_block=1)


def unet(device):
    model = diffusers.UNet2DConditionModel(
        **WIDTHS,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=12,
        attention_head_dim=2,
    ).eval()
    latents, text = torch.randn(2, 4, 8, 8), torch.randn(2, 7, 12)
    shown = torch.arange(7) < torch.tensor([[7], [3]])
    latents, text, shown, model = (x.to(device) for x in (latents, text, shown, model))
    return lambda: model(latents, 10, text, encoder_attention_mask=shown).sample


def small_vae():
    blocks = dict(
        down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2
    )
    return diffusers.AutoencoderKL(**WIDTHS, **blocks).eval()


def vae(device):
    model, image = small_vae().to(device), torch.randn(2, 3, 12, 12, device=device)
    return lambda: model(image).sample


def dit_pipeline(device):
    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=16, num_layers=2, sample_size=8, out_channels=8
    )
    pipeline = diffusers.DiTPipeline(model.eval(), small_vae(), diffusers.DDIMScheduler())
    pipeline.to(device).set_progress_bar_config(disable=True)
    options = dict(num_inference_steps=2, output_type="np")
    return lambda: torch.tensor(pipeline([1], generator=torch.manual_seed(0), **options).images)


def flux(device):
    """Newer models go through the attention backends of diffusers."""
    sizes = dict(joint_attention_dim=12, pooled_projection_dim=12, axes_dims_rope=(4, 6, 6))
    sizes |= dict(in_channels=4, attention_head_dim=16, num_attention_heads=2)
    model = diffusers.FluxTransformer2DModel(**sizes, num_layers=1, num_single_layers=1)
    shapes = [(2, 20, 4), (2, 7, 12), (2, 12), (2,), (20, 3), (7, 3)]
    model, inputs = model.eval().to(device), [torch.rand(x, device=device) for x in shapes]
    return lambda: model(*inputs).sample


@pytest.mark.parametrize("make", [unet, vae, dit_pipeline, flux])
def test_the_line_in_the_manual(torch_device, monkeypatch, make):
    calls = []

    def count(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **kw: calls.append(name) or function(*a, **kw))

    count(torch.nn.functional, "scaled_dot_product_attention")
    count(ATTENTION, "run")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    run = make(torch_device)
    wanted = run()
    exec(*blocks("pytorch", "py"), dict(torch=torch, attngen=attngen))
    torch.testing.assert_close(run(), wanted, atol=2e-4, rtol=1e-4)
    assert calls.count("run") == calls.count("scaled_dot_product_attention") > 0
