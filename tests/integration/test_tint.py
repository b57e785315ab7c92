"""Emitted WGSL through Tint, Chromium's compiler, which rejects much that wgpu's accepts."""

import json
import subprocess
from dataclasses import replace
from itertools import cycle, product
from pathlib import Path

import numpy as np

import attngen as ag
from attngen.base.dtypes import KERNEL_DTYPES
from attngen.compiler.programs.append import build_append_program
from attngen.compiler.programs.backward import build_backward_program
from attngen.compiler.programs.merge import build_merge_program
from attngen.conformance import specs
from attngen.conformance.gradient_checks import everything_in
from attngen.conformance.random_functions import INPUTS, random_function
from attngen.program.arch import PRESETS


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
        f"{name}, {arch}, {dtype}, {dim}, {decode=}": ag.emit(
            ag.Spec(**{"head_dim": dim} | fields | {"dtype": dtype}),
            arch=arch,
            schedule=ag.Schedule(decode=decode),
        ).source
        for (name, fields), arch, (dtype, dim), decode in product(
            specs.ALL.items(), ("portable", "desktop"), forms, (False, True)
        )
    }
    assert complaints(sources) == {}


def test_surveys():
    roomy, sources = replace(PRESETS["desktop"], storage_buffers=9), {}
    for name in ("documents", "documents by sequence", "combined masks"):
        spec = ag.Spec(**specs.ALL[name])
        sources[name] = ag.emit(spec, sliced=True).source
        sources[f"{name}, backward"] = build_backward_program(spec, roomy, sliced=True).source
    assert all("fn survey_keys" in source for source in sources.values())
    assert complaints(sources) == {}


def test_variants_on_matrices_of_16():
    programs = {
        f"{name}, {dim}": ag.emit(
            ag.Spec(**{"head_dim": dim} | fields | {"dtype": "float16"}), arch="dawn-matrix"
        )
        for (name, fields), dim in product(specs.ALL.items(), (64, 200))
    }
    assert {program.manifest["schedule"]["family"] for program in programs.values()} == {"matrix"}
    assert complaints({name: program.source for name, program in programs.items()}) == {}


def test_variants_on_matrices_of_float32_and_on_narrow_subgroups():
    sources, forms = {}, cycle(product(KERNEL_DTYPES, (128, 22)))
    for (name, fields), (dtype, dim) in zip(specs.ALL.items(), forms, strict=False):
        spec = ag.Spec(**{"head_dim": dim} | fields | {"dtype": dtype})
        for arch, family in (("apple-matrix", "matrix"), ("mobile", "subgroup")):
            program = ag.emit(spec, arch=arch, schedule=ag.Schedule(family=family))
            sources[f"{name}, {arch}, {dtype}, {dim}"] = program.source
    assert complaints(sources) == {}


def test_append_and_merge():
    sources, takes = {}, ("kv_lens", "page_table", "cu_seqlens_q", "q_lens", "q_positions")
    for name, dtype, dim in product(("portable", "desktop"), KERNEL_DTYPES, (64, 6)):
        fields, arch = dict(dtype=dtype, head_dim=dim, layout="bshd"), PRESETS[name]
        programs = [
            build_append_program(ag.Spec(**fields, takes=takes[:1]), arch, aligned=True),
            build_append_program(
                ag.Spec(**fields, takes=takes, rope=specs.HALF), arch, aligned=True
            ),
            build_merge_program(arch, "float32", dtype, dtype),
            build_merge_program(arch, dtype, dtype, "float32"),
        ]
        sources |= {f"{name}, {dtype}, {dim}, {i}": p.source for i, p in enumerate(programs)}
    assert complaints(sources) == {}


def test_backward_and_dropout():
    archs, sources = cycle(("portable", "desktop")), {}
    for (name, fields), arch in zip(specs.ALL.items(), archs, strict=False):
        if name not in specs.PAGED:
            spec, sliced = ag.Spec(**fields), len(sources) % 3 == 0
            program = build_backward_program(
                spec, PRESETS[arch], everything_in(spec), sliced=sliced
            )
            sources[f"{name}, {arch}"] = program.source
    spec = ag.Spec(dropout=0.1)
    sources["dropout"] = build_backward_program(spec, PRESETS["portable"]).source
    sources |= {str(x): ag.emit(spec, schedule=ag.Schedule(decode=x)).source for x in (False, True)}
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
