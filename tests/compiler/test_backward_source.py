"""Emitted backward kernels: lean, portable, and free of spills. None of this needs a device."""

import json
import re
from itertools import cycle
from pathlib import Path

import jsonschema
import pytest

import attngen as ag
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


def test_the_manifest_follows_its_schema():
    jsonschema.validate(program_of(UNPAGED["t5"], "portable", sliced=True).manifest, SCHEMA)


@pytest.mark.parametrize(
    "fields",
    [
        UNPAGED[RICHEST] | {"dropout": 0.1},
        *(
            pytest.param(dict(head_dim=n, dtype="bfloat16", causal=True), marks=pytest.mark.wide)
            for n in (128, 512)
        ),
    ],
)
def test_cuda_does_not_spill(fields):
    assert_no_spills(compiled(program_of(fields, "sm_80")))


@pytest.mark.wide
@pytest.mark.parametrize("decode", [False, True])
def test_forward_kernels_with_dropout(decode):
    spec, schedule = ag.Spec(dropout=0.1, q_heads_per_kv=2), ag.Schedule(decode=decode)
    wgsl, cuda = (ag.emit(spec, target=x, schedule=schedule) for x in ("wgsl", "cuda"))
    assert waste(wgsl) == waste(cuda) == complaints(wgsl.source) == []
    assert_no_spills(compiled(cuda))


def test_the_command_in_the_header_makes_it_again(in_a_folder):
    source = attngen(
        "emit --kernel backward --causal --sinks --takes bias,lse --wrt sinks,bias"
    ).stdout
    assert "grad_sinks" in source
    command = re.search(r"(?s)again:\n//   attngen (.*?)\n// Arrays", source)[1].replace("//", "")
    assert attngen(" ".join(command.split())).stdout == source
    attngen("emit -o kernels")
    for flags, message in (
        ("--kernel backward -o kernels --name attention", "holds the prefill kernel"),
        ("--kernel backward --tile-q 64", "No kernel family serves"),
        ("--deterministic", "--deterministic is for --kernel backward"),
        ("--wrt bias", "--wrt is for --kernel backward"),
    ):
        assert message in attngen(f"emit {flags}", status=2).stderr
