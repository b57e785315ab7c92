"""The manual's tables and chart show the stored benchmark results."""

import re
import statistics

import pytest

from benchmarks import chart, publish, records
from benchmarks.compare import Result
from benchmarks.suites import SUITES


@pytest.mark.parametrize("path", publish.PAGES, ids=lambda path: path.name)
def test_tables_are_current(path):
    page = path.read_text("utf-8")
    assert "<!-- end -->" in page
    assert publish.with_current_tables(page) == page, "run `python -m benchmarks.publish`"


def test_the_chart_is_current():
    headlines = publish.headline_records()
    for image in (publish.CHART.read_text("utf-8"), chart.draw(headlines)):
        assert chart.fingerprint(headlines) in image, "run `python -m benchmarks.publish`"
        for record in headlines.values():
            assert f">{record['summary']['geometric_mean']:.2f}×<" in image


def test_summaries_follow_from_their_cases():
    for record in publish.headline_records().values():
        ratios, summary = [case["ratio"] for case in record["cases"]], record["summary"]
        mean = statistics.geometric_mean(ratios)
        assert summary == pytest.approx(dict(geometric_mean=mean, worst=min(ratios)), abs=0.006)


def test_a_stored_run_replaces_its_table(monkeypatch, tmp_path):
    monkeypatch.setattr(records, "FOLDER", tmp_path)
    results = [Result("long", 10**12, 0.004, 0.016), Result("short", 10**12, 0.03, 0.03)]
    records.store("cuda-dense", records.record_of("cuda-dense", "a GPU", results))
    page = publish.with_current_tables("a\n<!-- cuda-dense -->\nstale\n<!-- end -->\nb")
    assert page.splitlines()[4:] == [
        "| long | 250 | 62.5 | 4.00 |",
        "| short | 33.3 | 33.3 | 1.00 |",
        "",
        "Geometric mean 2.000, worst case 1.000. On a GPU.",
        "<!-- end -->",
        "b",
    ]


def test_figures_stay_under_the_peer_that_they_were_measured_against(monkeypatch):
    monkeypatch.setitem(SUITES, "cuda-dense", SUITES["cuda-dense"]._replace(peer="a newcomer"))
    table = publish.with_current_tables("<!-- cuda-dense -->\n<!-- end -->")
    assert "| cuDNN, TFLOP/s |" in table
    assert "A new run would be against a newcomer." in table
    assert "newcomer" not in publish.with_current_tables("<!-- headlines -->\n<!-- end -->")
    assert ">vs cuDNN<" in chart.draw({"cuda-dense": records.stored("cuda-dense")})


def test_the_manual_lists_the_suites_that_are_not_measured():
    peers = {path.stem: records.stored(path.stem)["peer"] for path in records.FOLDER.iterdir()}
    wanted = {name for name, suite in SUITES.items() if peers.get(name) != suite.peer}
    page = (publish.ROOT / "docs" / "performance.md").read_text("utf-8")
    section = page.partition("## Not yet measured")[2]
    assert set(re.findall(r"`((?:cuda|wgsl)-[\w-]+)`", section)) == wanted
