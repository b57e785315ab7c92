"""A suite's results as they are stored and printed, rounded to what the method can resolve."""

import json
import statistics
from pathlib import Path
from typing import Any

from attngen.base import files
from benchmarks.compare import Result
from benchmarks.suites import SUITES

FOLDER = Path(__file__).parent / "results"
_UNITS = {
    "TFLOP/s": lambda work, seconds: work / seconds / 1e12,
    "GB/s": lambda work, seconds: work / seconds / 1e9,
    "ms": lambda work, seconds: seconds * 1e3,
    "µs": lambda work, seconds: seconds * 1e6,
}

Record = dict[str, Any]


def record_of(suite: str, device: str, results: list[Result]) -> Record:
    def figure(work: int, seconds: float) -> float:
        value = _UNITS[SUITES[suite].unit](work, seconds)
        return round(value, 1) if value < 100 else round(value)

    if absent := set.intersection(*(set(result.refused) for result in results)):
        raise SystemExit(f"{', '.join(sorted(absent))} took no case, so this is no comparison.")
    ratios = [result.ratio for result in results]
    return {
        "device": device,
        "peer": SUITES[suite].peer,
        "unit": SUITES[suite].unit,
        "cases": [
            {
                "case": result.case,
                "attngen": figure(result.work, result.seconds),
                "peer": figure(result.work, result.peer_seconds),
                "ratio": round(result.ratio, 2),
                **({"winner": result.winner} if result.winner else {}),
                **({"refused": list(result.refused)} if result.refused else {}),
            }
            for result in results
        ],
        "summary": {
            "geometric_mean": round(statistics.geometric_mean(ratios), 3),
            "worst": round(min(ratios), 3),
        },
    }


def store(suite: str, record: Record) -> None:
    files.write_whole(FOLDER / f"{suite}.json", f"{files.format_json(record)}\n".encode())


def stored(suite: str) -> Record:
    record: Record = json.loads((FOLDER / f"{suite}.json").read_bytes())
    return record


def table(suite: str, record: Record) -> str:
    has_choice = any("winner" in case for case in record["cases"])
    heading = "| Case | attngen, {unit} | {peer}, {unit} | Ratio |" + " Fastest peer |" * has_choice
    row = "| {case} | {attngen} | {peer} | {ratio:.2f} |" + " {winner} |" * has_choice
    lines = [heading.format(**record), "|---|--:|--:|--:|" + "---|" * has_choice]
    lines += [row.format(**case) for case in record["cases"]]
    summary = "Geometric mean {geometric_mean:.3f}, worst case {worst:.3f}. "
    note = summary.format(**record["summary"]) * SUITES[suite].has_mean + f"On {record['device']}."
    if record["peer"] != SUITES[suite].peer:
        note += f"\nA new run would be against {SUITES[suite].peer}."
    return "\n".join([*lines, "", note])
