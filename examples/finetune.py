"""Fine-tune SmolLM2 on a text file, once with attngen and once with eager attention.

    python examples/finetune.py README.md --steps 20

The two should have the same losses. Without a CUDA device, attention runs on WebGPU.
"""

from pathlib import Path

import click
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attngen.torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def losses(attention, batches):
    """Each step's, before its update."""
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, attn_implementation=attention, dtype=torch.float32
    )
    model.to(batches.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    for tokens in batches:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


@click.command()
@click.argument("text", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--steps", type=click.IntRange(1), default=20, show_default=True)
@click.option("--length", type=click.IntRange(2), default=128, help="Tokens in a step.")
def main(text, steps, length):
    attngen.torch.register_transformers()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text.read_text("utf-8")).input_ids)
    if not len(tokens):
        raise click.UsageError(f"{text} is empty.")
    # A short text repeats.
    batches = tokens[torch.arange(steps * length) % len(tokens)].view(steps, 1, length)
    batches = batches.to("cuda" if torch.cuda.is_available() else "cpu")
    ours, eager = (list(losses(name, batches)) for name in ("attngen", "eager"))
    print("step  attngen    eager")
    for step, pair in enumerate(zip(ours, eager, strict=True), 1):
        print("{:4}  {:7.4f}  {:7.4f}".format(step, *pair))
    print(f"Largest difference: {max(abs(a - b) for a, b in zip(ours, eager, strict=True)):.1e}")


if __name__ == "__main__":
    main()
