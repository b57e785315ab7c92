"""Models of transformers that never ask for an attention function."""

import pytest
import torch
import transformers

import attngen as ag
from attngen.torch import register_transformers, unserved_models

SIZES = dict(hidden_size=32, num_attention_heads=2, num_hidden_layers=2, vocab_size=16)


@pytest.fixture
def told(monkeypatch):
    register_transformers()
    messages = []
    monkeypatch.setattr(unserved_models._logger, "warning_once", messages.append)
    return messages


def load(model_type, implementation="attngen", **keys):
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **keys)
    return transformers.AutoModel.from_config(config, attn_implementation=implementation)


@pytest.mark.parametrize("model_type", ["mpnet", "deberta-v2", "bloom"])
def test_a_model_that_keeps_its_attention_says_so(model_type, told):
    load(model_type, "eager")
    assert not told
    assert load(model_type)(torch.tensor([[3, 4]]))[0].shape == (1, 2, 32)
    (message,) = told
    assert f"no effect on the attention layers of {model_type}" in message


def test_a_users_subclass_is_judged_by_its_parents(told):
    class Served(transformers.BertModel):
        pass

    class Unserved(transformers.MPNetModel):
        pass

    for kind, count in ((Served, 0), (Unserved, 1)):
        kind(kind.config_class(**SIZES, attn_implementation="attngen"))
        assert len(told) == count


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [("gpt_neo", dict(attention_types=[[["global"], 2]])), ("git", dict(vision_config=SIZES))],
)
def test_a_model_with_a_table_of_classes_is_refused(model_type, keys, told):
    with pytest.raises(ag.UnsupportedError, match=f'{model_type}.* do not use.*"eager"'):
        load(model_type, **keys)
    assert not told


def test_a_served_model_is_left_alone(told):
    load("llama", intermediate_size=16)
    assert not told
