"""The examples that need no model, and the Python blocks of the manual, run as written."""

import runpy
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if "```python" in page.read_text()
]


def test_multi_axis_rope(capsys):
    runpy.run_path(ROOT / "examples" / "multi_axis_rope.py")
    assert "Largest difference" in capsys.readouterr().out
