"""A choice among peers names its winner, and never hides one that failed."""

from functools import partial

import pytest

from benchmarks import records
from benchmarks.compare import compare, fastest


def taking(seconds):
    return lambda: lambda: seconds


def raising(error):
    raise error


def result_against(**peers):
    return compare("a case", 0, lambda: 1e-6, fastest(peers, may_refuse=True))


def test_the_record_names_the_winner_and_those_that_refused():
    results = [
        result_against(slow=taking(3e-6), quick=taking(2e-6)),
        result_against(slow=taking(3e-6), quick=partial(raising, RuntimeError())),
    ]
    record = records.record_of("cuda-models", "a GPU", results)
    assert [case.get("refused") for case in record["cases"]] == [None, ["quick"]]
    assert records.table("cuda-models", record).splitlines()[1:4] == [
        "|---|--:|--:|--:|---|",
        "| a case | 1.0 | 2.0 | 2.00 | quick |",
        "| a case | 1.0 | 3.0 | 3.00 | slow |",
    ]


@pytest.mark.parametrize(
    ("error", "may_refuse"),
    [(RuntimeError, False), (ModuleNotFoundError, True), (SystemExit, True)],
    ids=["fails to build", "is not installed", "is wrong"],
)
def test_a_broken_peer_ends_the_suite(error, may_refuse):
    with pytest.raises(error):
        fastest({"whole": taking(1), "broken": partial(raising, error)}, may_refuse=may_refuse)


def test_a_case_needs_a_peer():
    with pytest.raises(SystemExit, match="No peer takes the case"):
        result_against(broken=partial(raising, ValueError))


def test_a_peer_that_refuses_every_case_leaves_no_record():
    results = [result_against(whole=taking(1), broken=partial(raising, RuntimeError))] * 2
    with pytest.raises(SystemExit, match="broken took no case"):
        records.record_of("cuda-models", "a GPU", results)
