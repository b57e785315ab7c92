"""Write the stored results into the manual: the chart, and each table between its markers."""

import re
from pathlib import Path

from benchmarks import chart, records
from benchmarks.suites import HEADLINES

ROOT = Path(__file__).parent.parent
PAGES = (ROOT / "README.md", ROOT / "docs" / "performance.md", ROOT / "docs" / "shipping.md")
CHART = ROOT / "docs" / "speed.svg"
_MARKED = re.compile(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", re.DOTALL)


def headline_records() -> dict[str, records.Record]:
    return {suite: records.stored(suite) for suite in HEADLINES}


def with_current_tables(page: str) -> str:
    return _MARKED.sub(lambda m: f"<!-- {m[1]} -->\n{_table(m[1])}\n<!-- end -->", page)


def _table(name: str) -> str:
    if name != "headlines":
        return records.table(name, records.stored(name))
    lines = ["| Work | Peer | Mean | Worst | Card |", "|---|---|--:|--:|---|"]
    for suite, record in headline_records().items():
        work, peer, card = HEADLINES[suite], record["peer"], record["device"].split()[1]
        ratios = "{geometric_mean:.2f}× | {worst:.2f}×".format(**record["summary"])
        lines.append(f"| {work} | {peer} | {ratios} | {card} |")
    return "\n".join(lines)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_current_tables(path.read_text("utf-8")), "utf-8")
    CHART.write_text(chart.draw(headline_records()), "utf-8")
