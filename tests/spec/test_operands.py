"""What is declared once must reach everything that follows from it."""

import inspect
from dataclasses import dataclass

import pytest

import attngen as ag
from attngen.api.keywords import CallOptions
from attngen.program.arch import PRESETS
from attngen.spec.operands import APPEND_TAKES, PER_CALL


def test_the_typed_keywords_are_those_of_the_table():
    assert set(CallOptions.__annotations__) == set(PER_CALL)
    assert set(APPEND_TAKES) == set(inspect.signature(ag.append_kv).parameters) & set(PER_CALL)


@pytest.mark.parametrize("arch", PRESETS)
def test_a_new_field_of_the_spec_is_refused_until_a_family_takes_it(arch):
    @dataclass(frozen=True, kw_only=True)
    class Later(ag.Spec):
        temperature: float = 1.0

    with pytest.raises(ag.UnsupportedError, match="does not take temperature"):
        ag.emit(Later(temperature=2.0), arch=arch)
