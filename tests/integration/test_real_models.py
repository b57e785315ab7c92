"""q, k and v from real forward passes, through `attngen run`."""

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from skimage import data, transform
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from attngen.cli import main


def captured(name, make_inputs):
    """For each layer: what the model passes to its attention, and what PyTorch makes of it."""
    layers = []

    def record(module, q, k, v, *args, **kwargs):
        out, _ = sdpa_attention_forward(module, q, k, v, *args, **kwargs)
        layers.append(dict(q=q.numpy(), k=k.numpy(), v=v.numpy(), out=out.transpose(1, 2).numpy()))
        return out, None

    transformers.AttentionInterface.register("record", record)
    model = transformers.AutoModel.from_pretrained(
        name, attn_implementation="record", dtype=torch.float32
    )
    with torch.no_grad():
        model(**make_inputs(name))
    return layers


def text(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return {"input_ids": tokenizer(np.einsum.__doc__, return_tensors="pt").input_ids[:, :700]}


def photograph(name):
    pixels = transform.resize(data.astronaut(), (224, 224)) * 2 - 1
    return {"pixel_values": torch.tensor(pixels).float().permute(2, 0, 1)[None]}


MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (text, ["--causal"]),
    "google/vit-base-patch16-224": (photograph, []),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    make_inputs, flags = MODELS[request.param]
    layers = captured(request.param, make_inputs)
    return [layers[0], layers[len(layers) // 2], layers[-1]], flags


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_first_middle_and_last_layer(model, target, dtype, tmp_path):
    layers, flags = model
    source, output = str(tmp_path / "in.npz"), str(tmp_path / "out.npz")
    for layer in layers:
        np.savez(source, **{name: layer[name] for name in "qkv"})
        command = ["run", source, "-o", output, "--check", "--target", target, "--dtype", dtype]
        result = CliRunner().invoke(main, command + flags)
        assert (result.exit_code, result.stdout[:3]) == (0, "ok:"), result.output
        if dtype == "float32":
            np.testing.assert_allclose(np.load(output)["out"], layer["out"], 1e-4, 1e-4)
