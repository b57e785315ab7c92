"""A model's module under Dawn, against the oracle on each sequence's whole history."""

import json
import os
import subprocess
from dataclasses import replace

import numpy as np

import attngen as ag
from attngen.base import dtypes
from attngen.oracle.caches import dequantized, quantized, token_scales
from attngen.runtime.webgpu import cpu_driver
from attngen.spec.caches import CACHE_TYPES
from tests.integration.test_js_host import HERE, check_types, device_file
from tests.support.models import GEMMA3_1B, share_used, write_model

TINY = dict(num_hidden_layers=2, hidden_size=64, num_attention_heads=4, num_key_value_heads=2)
GPT_OSS = TINY | dict(model_type="gpt_oss", head_dim=16, sliding_window=8)


def as_stored(rows, kv_dtype):
    scales = token_scales(rows, kv_dtype) if CACHE_TYPES[kv_dtype].full_scale else np.float32(1)
    return dequantized(quantized(rows / scales, kv_dtype), kv_dtype).astype(np.float32) * scales


class Engine:
    """Lists actions on a cache, with random arrays in one arena, and then runs them all."""

    def __init__(self, folder, config, *flags, dtype="float32", kv_dtype=None):
        write_model(folder, config, "--dtype", dtype, "--kv-dtype", kv_dtype or dtype, *flags)
        self.kv_dtype = kv_dtype
        self.folder, self.heads = folder, config["num_attention_heads"]
        self.specs = [
            ag.from_config(config, layer=layer, dtype=dtype, layout="bshd")
            for layer in range(config["num_hidden_layers"])
        ]
        self.dtype, self.rng = dtypes.numpy_dtype(dtype), np.random.default_rng(0)
        self.arena, self.actions, self.wanted, self.checks = bytearray(), [], [], []

    def act(self, name, argument, refusal):
        self.actions.append((name, argument))
        self.wanted.append(refusal or [len(own) for own in self.history])

    def create(self, refusal=None, **options):
        if not refusal:
            # For each token of each sequence: every layer's key and value.
            self.history = [[] for _ in range(options.get("batch", 1))]
        self.act("create", options, refusal)

    def truncate(self, lengths, refusal=None):
        if not refusal:
            self.history = [own[:n] for own, n in zip(self.history, lengths, strict=True)]
        self.act("truncate", lengths, refusal)

    def step(self, tokens, refusal=None, **changes):
        counts = np.broadcast_to(tokens, len(self.history))
        layers = [self.arrays(spec, len(counts), counts.max()) for spec in self.specs]
        offsets = [{name: self.place(x) for name, x in arrays.items()} for arrays in layers]
        for b, count in enumerate(counts if not refusal and not changes else []):
            self.history[b] += [
                [(x["k"][b, i], x["v"][b, i]) for x in layers] for i in range(count)
            ]
            self.checks += [(b, count, layers, offsets, [*self.history[b]])] * bool(count)
        self.act("step", dict(tokens=tokens, offsets=offsets) | changes, refusal)

    def arrays(self, spec, batch, tokens):
        kv_heads, wide = self.heads // spec.q_heads_per_kv, spec.v_head_dim
        rows = dict(q=(self.heads, spec.head_dim), k=(kv_heads, spec.head_dim), v=(kv_heads, wide))
        found = {x: self.rng.normal(size=(batch, tokens, *row)) for x, row in rows.items()}
        found["out"] = np.full((batch, tokens, self.heads, wide), np.nan)
        sinks = {"sinks": self.rng.standard_normal(self.heads, np.float32)} if spec.sinks else {}
        return {name: x.astype(self.dtype) for name, x in found.items()} | sinks

    def place(self, array):
        offset = len(self.arena)
        self.arena += array.tobytes() + b"\xff" * (16 - array.nbytes % 16)
        return offset

    def assert_right(self):
        (self.folder / "package.json").write_text('{"type": "module"}')
        (arena := self.folder / "arena").write_bytes(self.arena)
        order = dict(module=str(self.folder / "model.js"), arena=str(arena), actions=self.actions)
        command, env = ["node", HERE / "run_model.js"], os.environ | cpu_driver.child_environment()
        report = json.loads(
            subprocess.check_output(command, input=json.dumps(order).encode(), env=env)
        )
        assert "error" not in report, report["error"]
        for wanted, found in zip(self.wanted, report["outcomes"], strict=True):
            assert wanted in found if isinstance(wanted, str) else wanted == found
        content = arena.read_bytes()
        for b, count, layers, offsets, history in self.checks:
            for layer, (spec, given) in enumerate(zip(self.specs, layers, strict=True)):
                out = np.ndarray(given["out"].shape, self.dtype, content, offsets[layer]["out"])[b]
                k, v = map(np.stack, zip(*(token[layer] for token in history), strict=True))
                k, v = (as_stored(x, self.kv_dtype) if self.kv_dtype else x for x in (k, v))
                sinks = {"sinks": given["sinks"]} if spec.sinks else {}
                share = share_used(
                    spec, out[:count], given["q"][b, :count], k, v, tight=True, **sinks
                )
                assert share <= 1, f"layer {layer} of sequence {b}, at {len(history)} tokens"
                assert (out[count:] == 0).all()
        return report


def test_gemma3_past_its_window(tmp_path):
    """Two sliding layers and a full one. The fifth chunk wraps around their rings."""
    config = GEMMA3_1B | dict(num_hidden_layers=3, sliding_window_pattern=3)
    engine = Engine(tmp_path, config, "--arch", device_file(tmp_path), dtype="float16")
    engine.create(capacity=2048, chunk=128)
    for tokens in [128] * 5 + [20] + [1] * 20:
        engine.step(tokens)
    report = engine.assert_right()
    assert [layer["window"] for layer in report["layers"]] == [512, 512, None]
    assert report["bytes"] == (2 * (511 + 128) + 2048) * 2 * 256 * 2


def test_ragged_sequences_that_go_back_and_start_again(tmp_path):
    engine = Engine(tmp_path, GPT_OSS)
    engine.create(capacity=70, batch=3, chunk=20)
    for tokens in ([20, 3, 0], [20, 20, 1], 1, [20, 0, 17]):
        engine.step(tokens)
    engine.truncate([40, 24, 19], "Sequence 0 can go back to 41 tokens, or to 0; found 40")
    engine.truncate([41, 2, 0])
    engine.truncate([40, 2, 0], "Sequence 0 can go back to 41 tokens")
    for tokens in (1, [20, 20, 5], [8, 1, 1]):
        engine.step(tokens)
    engine.step(1, "Sequence 0 holds 70 tokens, and 1 more would pass the capacity of 70")
    engine.step([0, 1, 1])
    engine.assert_right()


def test_a_quantized_cache_and_ring(tmp_path):
    engine = Engine(tmp_path, GPT_OSS | dict(head_dim=32), "--no-rope", kv_dtype="int8")
    engine.specs = [replace(spec, rope=None) for spec in engine.specs]
    engine.create(capacity=50, batch=2, chunk=20)
    for tokens in ([20, 3], [20, 1], 1):
        engine.step(tokens)
    assert engine.assert_right()["bytes"] == (7 + 20 + 50) * 2 * 2 * 2 * (32 + 4)


def test_bad_use_is_refused_and_leaves_the_cache_right(tmp_path):
    engine = Engine(tmp_path, TINY | dict(model_type="llama"), "--no-rope")
    engine.specs = [replace(spec, rope=None) for spec in engine.specs]
    engine.create("InputError: capacity must be an integer from 1")
    engine.create('takes no option "chunks"', capacity=8, chunks=4)
    engine.create("UnsupportedError: k_cache of layer 0 would need a binding", capacity=10**8)
    engine.create(capacity=40, chunk=8)
    engine.step(5)
    engine.step(9, "tokens must be an integer from 0 to 8, the cache's chunk; found 9")
    engine.step(1, "Layer 0 comes next; found layer 1", only=[1])
    engine.step(1, "for each of 2 layers, or one set for all; found 1", offsets=[{}])
    engine.step(1, "In layer 0: This kernel takes k, which", offsets=[dict(q=0, v=0, out=0)] * 2)
    engine.step(1, 'This model takes no array "sinks"', offsets=[dict(sinks=0)] * 2)
    engine.step(2, only=[0])
    engine.step(1, "Layer 1 comes next; found layer 1 of another step", only=[1])
    engine.truncate([6], "The length of sequence 0 must be an integer from 0 to 5")
    engine.truncate([5, 5], "one for each of 1 sequences; found 2")
    engine.truncate([5])
    engine.step(3)
    engine.create(capacity=1)
    engine.act("destroy", None, None)
    engine.step(1, "This cache was destroyed")
    engine.assert_right()


def test_longrope_changes_its_list_in_mid_sequence(tmp_path):
    lists = dict(type="longrope", short_factor=[1] * 8, long_factor=[3] * 8)
    lengths = dict(original_max_position_embeddings=24, max_position_embeddings=96)
    engine = Engine(tmp_path, TINY | dict(model_type="phi3", rope_scaling=lists, **lengths))
    engine.create(capacity=64)
    for tokens in (22, 1, 1, 1, 20):
        engine.step(tokens)
    engine.assert_right()


def test_a_ring_at_the_limit_of_dynamic_rope(tmp_path):
    limited = dict(max_position_embeddings=32, rope_scaling=dict(rope_type="dynamic", factor=2.0))
    engine = Engine(tmp_path, TINY | dict(model_type="mistral", sliding_window=8, **limited))
    engine.create("capacity must be an integer from 1 to 32", capacity=33)
    engine.create(capacity=32, chunk=5)
    for tokens in [5] * 6 + [2]:
        engine.step(tokens)
    engine.assert_right()


def test_the_declarations(tmp_path):
    write_model(tmp_path, GPT_OSS)
    check_types(
        tmp_path,
        """
        import { layers, load } from "./model.js";
        declare const device: GPUDevice, b: GPUBuffer, pass: GPUComputePassEncoder;
        const cache = (await load(device, { arch: "portable" })).createCache({ capacity: 9 });
        const arrays = { q: b, k: b, v: { buffer: b, offset: layers[0].head_dim }, out: b };
        cache.prepare([1], layers.map(() => ({ ...arrays, sinks: b }))).encode(pass, 0);
        // @ts-expect-error: this model has sinks
        cache.prepare(1, arrays);
        """,
    )
