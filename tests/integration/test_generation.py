"""The text generation example, against transformers' own logits."""

from examples import generate


def test_smollm2(capsys):
    assert generate.main(["What is the capital of France?", "Hello"], steps=10) < 1e-3
    assert "Paris" in capsys.readouterr().out
