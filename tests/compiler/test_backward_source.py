"""Emitted backward kernels: lean, portable, and free of spills. None of this needs a device."""

import json
import re
from dataclasses import replace
from itertools import cycle, product
from pathlib import Path

import jsonschema
import pytest

import attngen as ag
from attngen import variants
from attngen.compiler.families import BACKWARD_FAMILIES, choose
from attngen.compiler.programs.backward import build_backward_program
from attngen.conformance import specs
from attngen.conformance.gradient_checks import everything_in
from attngen.program.arch import PRESETS
from tests.compiler.test_cuda_compiles import assert_no_spills, compiled
from tests.compiler.test_lean_source import waste
from tests.support.commands import attngen
from tests.support.wgsl_lint import complaints

SCHEMA = json.loads((Path(__file__).parents[2] / "docs" / "manifest.schema.json").read_text())
UNPAGED = {name: fields for name, fields in specs.ALL.items() if name not in specs.PAGED}
RICHEST = "packed rope with everything"


def program_of(fields, arch, **form):
    spec = ag.Spec(**fields)
    return build_backward_program(spec, PRESETS[arch], everything_in(spec), **form)


def sampled(*names):
    return [pytest.param(x, marks=[pytest.mark.wide] * (x not in names)) for x in UNPAGED]


@pytest.mark.parametrize("name", sampled("plain", "t5", RICHEST))
def test_source_is_lean_and_within_the_default_limits(name):
    forms = dict(zip(UNPAGED, cycle([{}, {"contiguous": True}, {"sliced": True}]), strict=False))
    program = program_of(UNPAGED[name], "portable", **forms[name])
    assert waste(program) == complaints(program.source) == []
    assert max(len(x["bindings"]) for x in program.manifest["passes"]) <= 1 + 8
    assert waste(program_of(UNPAGED[name], "sm_80")) == []
    with_shuffles = program_of(UNPAGED[name], "desktop")
    assert waste(with_shuffles) == complaints(with_shuffles.source) == []


@pytest.mark.parametrize("arch", ["portable", "mobile", "desktop"])
def test_wgsl_takes_every_head_size(arch):
    for dims in product((1, 5, 24, 64, 80, 128, 131, 256, 512), repeat=2):
        spec = ag.Spec(head_dim=dims[0], v_head_dim=dims[1])
        family, plan = choose(spec, PRESETS[arch], ag.Schedule(), BACKWARD_FAMILIES)
        assert plan.subgroup_size <= PRESETS[arch].subgroup_size, dims
        assert family.needs or arch != "desktop", dims


def test_the_manifest_follows_its_schema():
    jsonschema.validate(program_of(UNPAGED["t5"], "portable", sliced=True).manifest, SCHEMA)


def test_programs_with_a_survey_are_lean_and_follow_the_schema():
    spec = ag.Spec(mask_mod=variants.documents(), inputs={"document_ids": ag.Input("int32", 1)})
    roomy = replace(PRESETS["portable"], storage_buffers=9)
    for program in (ag.emit(spec, sliced=True), build_backward_program(spec, roomy, sliced=True)):
        assert "survey" in program.manifest["slices"]
        assert waste(program) == complaints(program.source) == []
        jsonschema.validate(program.manifest, SCHEMA)


def halves(head_dim, **fields):
    return dict(head_dim=head_dim, dtype="bfloat16", causal=True) | fields


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


@pytest.mark.parametrize(
    ("family", "arch", "fields", "deterministic"),
    [
        ("general", "sm_80", UNPAGED[RICHEST] | {"dropout": 0.1}, False),
        ("wgmma", "sm_90", halves(128, q_heads_per_kv=4), False),
        ("mma", "sm_80", halves(64), False),
        wide("general", "sm_80", halves(512), False),
        wide("wgmma", "sm_90", halves(64), True),
        wide("wgmma", "sm_90", halves(256), False),
        wide("wgmma", "sm_90", halves(256), True),
        wide("wgmma", "sm_90", UNPAGED["listed tokens"] | halves(64), False),
        wide("wgmma", "sm_90", halves(80, dropout=0.1), False),
        wide("mma", "sm_80", halves(128, q_heads_per_kv=4), True),
        wide("mma", "sm_86", halves(256), False),
        wide("mma", "sm_90", UNPAGED[RICHEST] | halves(16), False),
    ],
)
def test_cuda_is_lean_and_does_not_spill(family, arch, fields, deterministic):
    program = program_of(fields, arch, deterministic=deterministic)
    assert program.manifest["schedule"]["family"] == f"backward_{family}"
    assert waste(program) == []
    jsonschema.validate(program.manifest, SCHEMA)
    assert_no_spills(compiled(program, int(arch[3:])))


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_90"])
def test_tensor_cores_take_every_head_size(arch):
    for dims in product(range(8, 257, 8), (8, 64, 72, 128, 136, 256)):
        spec = ag.Spec(head_dim=dims[0], v_head_dim=dims[1], dtype="float16")
        assert choose(spec, PRESETS[arch], ag.Schedule(), BACKWARD_FAMILIES)[0].needs, dims


@pytest.mark.wide
@pytest.mark.parametrize("decode", [False, True])
def test_forward_kernels_with_dropout(decode):
    spec, schedule = ag.Spec(dropout=0.1, q_heads_per_kv=2), ag.Schedule(decode=decode)
    wgsl, cuda = (ag.emit(spec, target=x, schedule=schedule) for x in ("wgsl", "cuda"))
    assert waste(wgsl) == waste(cuda) == complaints(wgsl.source) == []
    assert_no_spills(compiled(cuda))


@pytest.mark.parametrize("more", ["", "--arch sm_80 --dtype float16 --tile-q 32 --deterministic"])
def test_the_command_in_the_header_makes_it_again(in_a_folder, more):
    source = attngen(
        f"emit --kernel backward --causal --sinks --takes bias,lse --wrt sinks,bias {more}"
    ).stdout
    assert "grad_sinks" in source
    command = re.search(r"(?s)again:\n//   attngen (.*?)\n// Arrays", source)[1].replace("//", "")
    assert attngen(" ".join(command.split())).stdout == source
    attngen("emit -o kernels")
    for flags, message in (
        ("--kernel backward -o kernels --name attention", "holds the prefill kernel"),
        ("--deterministic", "--deterministic is for --kernel backward"),
        ("--wrt bias", "--wrt is for --kernel backward"),
    ):
        assert message in attngen(f"emit {flags}", status=2).stderr
    assert "must be 1, 2 or 4" in attngen("emit --kernel backward --tile-kv 48", status=3).stderr
