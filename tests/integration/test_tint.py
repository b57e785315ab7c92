"""Emitted WGSL through Tint, Chromium's compiler, which rejects much that wgpu's accepts."""

import json
import subprocess
from itertools import product
from pathlib import Path

import numpy as np

import attngen as ag
from tests import specs
from tests.random_functions import INPUTS, random_function


def complaints(sources):
    script = Path(__file__).with_name("tint.js")
    result = subprocess.run(
        ["node", script], input=json.dumps(sources), stdout=subprocess.PIPE, text=True, check=True
    )
    messages = json.loads(result.stdout)
    assert messages.keys() == sources.keys()
    return {name: lines for name, lines in messages.items() if lines}


def test_tint_can_refuse():
    assert "mixing" in complaints({"bad": "fn f(a: bool) { _ = a && a || a; }"})["bad"][0]


def test_variants():
    forms = [("float32", 64), ("float16", 128), ("float16", 6), ("bfloat16", 10)]
    sources = {
        f"{name}, {arch}, {dtype}, {dim}": ag.emit(
            ag.Spec(**{"head_dim": dim} | fields | {"dtype": dtype}), arch=arch
        ).source
        for (name, fields), arch, (dtype, dim) in product(
            specs.ALL.items(), ("portable", "desktop"), forms
        )
    }
    assert complaints(sources) == {}


def test_random_functions():
    sources = {}
    for seed in range(200):
        mask_mod = random_function(seed, "B", tables=seed % 2)
        score_mod = random_function(seed, "FI"[seed % 3 == 0])
        spec = ag.Spec(head_dim=8, mask_mod=mask_mod, score_mod=score_mod, inputs=INPUTS)
        sources[f"{mask_mod.__doc__}; {score_mod.__doc__}"] = ag.emit(spec).source
    assert complaints(sources) == {}


def test_extreme_constants():
    largest = float(np.finfo(np.float32).max)
    functions = [
        lambda s, b, h, q, kv: np.where(q > kv, -np.inf, np.clip(s, -largest, largest)),
        lambda s, b, h, q, kv: s + kv % 0 + kv // 0 + (kv << 40) + np.maximum(kv, -(2**31)),
        lambda s, b, h, q, kv: s / 0.0 + np.where(q > kv, np.nan, 1e-45) + np.log(h * 0),
    ]
    sources = {str(i): ag.emit(ag.Spec(score_mod=f)).source for i, f in enumerate(functions)}
    assert complaints(sources) == {}
