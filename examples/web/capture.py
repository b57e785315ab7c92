"""Build a page that replays SmolLM2's attention through its model module.

    python examples/web/capture.py build/smollm2
    python -m http.server -d build/smollm2

transformers reads a prompt and generates 20 tokens. What each layer's attention was given, and
what it gave, go into the folder beside the module. engine.js is the part to copy.
"""

import json
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, QUESTION, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", "Name three rivers.", 20


def captured(model, prompt):
    """Unrotated q, k and v side by side, and the output: each [layers, tokens, width]."""
    rows = defaultdict(list)
    blocks = [layer.self_attn for layer in model.model.layers]
    for block in blocks:
        for projection in (block.q_proj, block.k_proj, block.v_proj):
            projection.register_forward_hook(lambda module, _, y: rows[module].append(y[0]))
        block.o_proj.register_forward_pre_hook(lambda module, x: rows[module].append(x[0][0]))
    model.generate(**prompt, min_new_tokens=STEPS + 1, max_new_tokens=STEPS + 1, do_sample=False)

    def of(name):
        return torch.stack([torch.cat(rows[getattr(block, f"{name}_proj")]) for block in blocks])

    return torch.cat([of(name) for name in "qkv"], -1).numpy(), of("o").numpy()


def main(folder):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    model.config.save_pretrained(folder)
    command = ["attngen", "model", "--config", folder / "config.json", "-o", folder]
    subprocess.run([sys.executable, "-m", *command], check=True)
    qkv, out = captured(model, prompt)
    qkv.tofile(folder / "qkv.bin")
    out.tofile(folder / "out.bin")
    lengths = {"prompt": prompt["input_ids"].shape[1], "total": out.shape[1]}
    (folder / "lengths.json").write_text(json.dumps(lengths))
    for name in ("index.html", "engine.js"):
        shutil.copy(Path(__file__).with_name(name), folder)
    return qkv, out


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "build/smollm2"))
