"""The form whose arrays start inside their bindings. tests/integration launches it."""

import pytest

import attngen as ag
from attngen.conformance import specs
from attngen.hosts.arrays import callers_arrays
from attngen.hosts.bundles import program_for
from attngen.hosts.destinations import read_destination
from tests.compiler.test_lean_source import waste
from tests.hosts.test_hosts import VALIDATOR
from tests.support import hosts
from tests.support.commands import attngen


@pytest.mark.parametrize("sliced", [False, True])
@pytest.mark.parametrize(
    ("kernel", "spec"),
    [
        ("attention", ag.Spec(**specs.ALL["everything"])),
        ("attention", ag.Spec(**specs.ALL["packed queries on pages"])),
        ("append", hosts.APPEND),
        ("merge", hosts.MERGE),
    ],
)
def test_the_source_reads_every_arrays_base(kernel, spec, sliced):
    portable = read_destination("portable", None, spec)
    program = program_for(kernel, spec, portable, ag.Schedule(), offsets=True, sliced=sliced)
    VALIDATOR.validate(program.manifest)
    fields = {field["name"] for field in program.manifest["params"]["fields"]}
    assert {f"{array['name']}_base" for array in callers_arrays(program.manifest)} <= fields
    assert waste(program) == []


def test_the_flag():
    source = attngen("emit --offsets --causal").stdout
    assert source == ag.emit(ag.Spec(causal=True), offsets=True).source
    assert "--offsets" in source
    assert "Only WGSL needs offsets" in attngen("emit --offsets --target cuda", status=2).stderr
