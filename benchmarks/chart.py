"""Draw the headline suites: a dot for each case, and a bar for their geometric mean."""

import hashlib
import io
import json
from collections.abc import Mapping

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.records import Record
from benchmarks.suites import HEADLINES

_COLOURS = {"cuda": "#2e7d32", "wgsl": "#1565c0"}
_TICKS = (0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4, 5, 7, 10, 15, 20)
# Text stays text, and equal results give equal bytes.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "attngen", "font.size": 10}


def fingerprint(records: Mapping[str, Record]) -> str:
    """Kept in the image, so that a test can tell a stale one with any version of matplotlib."""
    return hashlib.sha256(json.dumps([HEADLINES, records]).encode()).hexdigest()[:16]


def draw(records: Mapping[str, Record]) -> str:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(8.5, 1.1 + 0.48 * len(records)), layout="constrained")
        axes = figure.subplots()
        for row, (suite, record) in enumerate(records.items()):
            _draw_suite(axes, row, record, _COLOURS[suite.partition("-")[0]])
        _label(axes, records)
        image = io.StringIO()
        metadata = dict(Date=None, Creator=None, Identifier=fingerprint(records))
        figure.savefig(image, format="svg", metadata=metadata)
    return image.getvalue()


def _draw_suite(axes: Axes, row: int, record: Record, colour: str) -> None:
    ratios, mean = [case["ratio"] for case in record["cases"]], record["summary"]["geometric_mean"]
    axes.barh(row, mean - 1, left=1, height=0.62, color=colour, alpha=0.25)
    # Staggered, so that cases with equal ratios do not hide each other.
    heights = [row + 0.4 * ((index + 0.5) / len(ratios) - 0.5) for index in range(len(ratios))]
    axes.scatter(ratios, heights, s=14, color=colour, linewidths=0, zorder=3)
    beside = axes.get_yaxis_transform()
    axes.text(1.015, row, f"{mean:.2f}×", transform=beside, va="center", weight="bold", c=colour)


def _label(axes: Axes, records: Mapping[str, Record]) -> None:
    devices = ", ".join(sorted({record["device"].split()[1] for record in records.values()}))
    axes.set_title(f"attngen's speed against its peers, on {devices}", loc="left", size=11)
    labels = [f"{HEADLINES[suite]}\nvs {record['peer']}" for suite, record in records.items()]
    axes.set_yticks(range(len(records)), labels)
    axes.invert_yaxis()
    axes.set_xscale("log")
    ratios = [1, *(case["ratio"] for record in records.values() for case in record["cases"])]
    axes.set_xticks(_TICKS, [f"{tick:g}×" for tick in _TICKS])
    axes.set_xlim(0.92 * min(ratios), 1.08 * max(ratios))
    axes.set_xlabel("Dots are cases; bars and figures are geometric means. Log scale.")
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(axis="x", color="#e4e4e4")
    axes.set_axisbelow(True)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
