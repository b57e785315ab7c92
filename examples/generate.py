"""Generate text with SmolLM2, with all attention done by attngen: fused RoPE and a paged cache.

    python examples/generate.py "What is a GPU?" "Name three rivers."
    python examples/generate.py --kv-dtype q8_0

transformers supplies the weights and the other layers. With a CUDA device everything stays on it;
otherwise attention runs on WebGPU, where the caches stay.
"""

import argparse
from dataclasses import replace

import ml_dtypes
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attngen as ag

MODEL, PAGE_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 16
# For each type of cache: that of its array, and the array's elements for every 32 of a row.
CACHES = {
    "float32": (np.float32, 32),
    "float16": (np.float16, 32),
    "bfloat16": (ml_dtypes.bfloat16, 32),
    "q8_0": (np.uint8, 34),
    "int8": (np.int8, 32),
    "float8_e4m3fn": (ml_dtypes.float8_e4m3fn, 32),
    "q4_0": (np.uint8, 18),
}


class Engine:
    """Feeds any number of new tokens for each of `batch` sequences, packed into one array."""

    def __init__(self, model, batch, capacity, kv_dtype):
        self.model, self.lengths = model, np.zeros(batch, np.int32)
        self.target = "cuda" if model.device.type == "cuda" else "wgsl"
        self.storage = dict(kv_dtype=kv_dtype, compute_scales=kv_dtype in ("int8", "float8_e4m3fn"))
        scales = ("k_scale", "v_scale") if self.storage["compute_scales"] else ()
        takes = ("kv_lens", "page_table", "cu_seqlens_q", *scales)
        spec = ag.from_config(model.config, layout="bshd", takes=takes)
        # Keys are rotated once, on their way into the cache.
        self.rope = replace(spec.rope, rotate="q")
        self.kernel = ag.compile(
            replace(spec, rope=self.rope, kv_dtype=kv_dtype), target=self.target
        )

        # A real engine hands pages out as sequences grow. Any order will do.
        pages = batch * -(-capacity // PAGE_SIZE)
        self.page_table = self.resident(
            np.random.default_rng(0).permutation(pages).reshape(batch, -1)
        )
        rows, (dtype, width) = (
            (pages, PAGE_SIZE, model.config.num_key_value_heads),
            CACHES[kv_dtype],
        )
        pool, ones = np.zeros((*rows, spec.head_dim // 32 * width), dtype), np.ones((*rows, 1))
        self.caches = [(self.resident(pool), self.resident(pool)) for _ in model.model.layers]
        self.scales = [{name: self.resident(ones) for name in scales} for _ in self.caches]

    def resident(self, array):
        return ag.to_device(array, target=self.target)

    def feed(self, tokens):
        """`tokens` has a list for each sequence. Returns the logits after each one's last token."""
        counts = [len(new) for new in tokens]
        ends = np.cumsum([0, *counts])
        step = dict(page_table=self.page_table, cu_seqlens_q=self.resident(ends))
        before, after = self.resident(self.lengths), self.resident(self.lengths + counts)
        self.lengths += counts

        body = self.model.model
        x = body.embed_tokens(torch.tensor(np.concatenate(tokens), device=self.model.device))
        for layer, caches, scales in zip(body.layers, self.caches, self.scales, strict=True):
            block, normed = layer.self_attn, layer.input_layernorm(x)
            q, k, v = (
                project(normed).unflatten(1, (-1, block.head_dim))
                for project in (block.q_proj, block.k_proj, block.v_proj)
            )
            writing = dict(self.storage, rope=self.rope, layout="bshd")
            ag.append_kv(*caches, k, v, kv_lens=before, **writing, **step, **scales)
            out = self.kernel(q, *caches, kv_lens=after, out=torch.empty_like(q), **step, **scales)
            x = x + block.o_proj(out.flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.model.lm_head(body.norm(x[ends[1:] - 1]))


@torch.no_grad()
def generate(model, prompts, steps, kv_dtype="float32"):
    """Greedy decoding. Returns the logits of every step: [batch, steps, vocabulary]."""
    engine = Engine(model, len(prompts), max(map(len, prompts)) + steps, kv_dtype)
    history = [engine.feed(prompts)]
    while len(history) < steps:
        history.append(engine.feed(history[-1].argmax(-1, keepdim=True).tolist()))
    return torch.stack(history, 1)


@torch.no_grad()
def difference_from_transformers(model, prompts, logits):
    """That of every logit, for the same tokens."""
    differences = []
    for prompt, ours in zip(prompts, logits, strict=True):
        tokens = torch.tensor([prompt + ours.argmax(-1).tolist()[:-1]], device=model.device)
        differences.append((model(tokens).logits[0, -len(ours) :] - ours).abs())
    return torch.stack(differences)


def main(questions, steps=32, kv_dtype="float32"):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    logits = generate(model, prompts, steps, kv_dtype)
    for question, tokens in zip(questions, logits.argmax(-1), strict=True):
        print(f"> {question}\n{tokenizer.decode(tokens).partition(tokenizer.eos_token)[0]}\n")
    difference = difference_from_transformers(model, prompts, logits)
    mean, largest = difference.mean().item(), difference.max().item()
    print(f"Difference from transformers' logits: mean {mean:.2g}, largest {largest:.2g}")
    return largest


if __name__ == "__main__":
    usual = ["What is the capital of France?", "In one sentence, what is a GPU for?"]
    parser = argparse.ArgumentParser()
    parser.add_argument("questions", nargs="*", default=usual)
    parser.add_argument("--kv-dtype", choices=CACHES, default="float32")
    main(**vars(parser.parse_args()))
