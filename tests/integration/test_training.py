"""Models of transformers learn with `attn_implementation="attngen"` as with eager attention."""

import re
from functools import partial

import pytest
import torch
import transformers
from click.testing import CliRunner

from examples import finetune
from tests.integration.test_torch_models import CONFIGS, batch, pair_of


def with_windows(name):
    """In every layer, since each kind of layer compiles kernels of its own."""
    config = CONFIGS[name]()
    config.layer_types = ["sliding_attention"] * 2
    return config


SIZES = dict(vocab_size=99, pad_token_id=0)
MODELS = {
    **{
        name: (transformers.AutoModelForCausalLM, partial(with_windows, name))
        for name in ("gemma2", "gpt_oss")
    },
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        lambda: transformers.T5Config(
            **SIZES,
            d_model=32,
            d_kv=16,
            d_ff=32,
            num_layers=1,
            num_heads=2,
            decoder_start_token_id=0,
        ),
    ),
    "bert": (
        transformers.AutoModelForMaskedLM,
        lambda: transformers.BertConfig(
            **SIZES,
            **dict(hidden_size=32, intermediate_size=32, num_hidden_layers=2),
            **dict(num_attention_heads=2, initializer_range=0.3),
        ),
    ),
}


def assert_same_gradients(ours, eager):
    for (name, x), y in zip(ours.named_parameters(), eager.parameters(), strict=True):
        if y.grad is not None:
            atol = 1e-4 * float(y.grad.abs().max()) + 1e-6
            torch.testing.assert_close(x.grad, y.grad, atol=atol, rtol=0, msg=name)


@pytest.mark.parametrize("name", MODELS)
def test_parameter_gradients(torch_device, name):
    kind, config = MODELS[name]
    models = pair_of(lambda **options: kind.from_config(config(), **options).to(torch_device))
    inputs = batch(torch_device, "1" * 21, "1" * 11 + "0" * 10)
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    with torch.enable_grad():
        for model in models:
            model(**inputs, labels=labels).loss.backward()
    assert_same_gradients(*models)


def test_packed_documents_learn_apart(torch_device):
    make = transformers.AutoModelForCausalLM.from_config
    ours, eager = pair_of(lambda **options: make(CONFIGS["llama"](), **options).to(torch_device))
    documents = [torch.randint(1, 99, (1, n), device=torch_device) for n in (37, 20)]
    positions = torch.cat([torch.arange(x.shape[1], device=torch_device) for x in documents])
    with torch.enable_grad():
        packed = dict(input_ids=torch.cat(documents, 1), position_ids=positions[None])
        ours(**packed, use_cache=False).logits.square().sum().backward()
        sum(eager(x).logits.square().sum() for x in documents).backward()
    assert_same_gradients(ours, eager)


def test_a_model_drops_weights_only_while_it_trains(torch_device):
    config = CONFIGS["llama"]()
    config.attention_dropout = 0.25
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="attngen")
    inputs = batch(torch_device, "1" * 21)
    for trains in (False, True):
        first, second = (model.to(torch_device).train(trains)(**inputs).logits for _ in range(2))
        assert torch.equal(first, second) != trains


def test_the_fine_tuning_example(tmp_path):
    (text := tmp_path / "text").write_text("Attention is computed anew in the backward pass.")
    arguments = [str(text), "--steps", "2", "--length", "20"]
    printed = CliRunner().invoke(finetune.main, arguments, catch_exceptions=False).stdout
    first, second = map(float, re.findall(r"(?m)^ +\d +(\S+)", printed))
    assert second < first
    assert float(re.search(r"difference: (\S+)", printed)[1]) < 1e-3
