"""The text generation example, against transformers' own logits."""

from examples import generate


def test_smollm2(capsys):
    assert generate.main(["What is the capital of France?", "Hello"], steps=10) < 1e-3
    assert "Paris" in capsys.readouterr().out


def test_smollm2_with_an_8_bit_cache(capsys):
    assert 1e-3 < generate.main(["What is the capital of France?"], steps=8, kv_dtype="int8") < 2
    assert "Paris" in capsys.readouterr().out
