"""The examples that need no model, and the Python blocks of the manual, run as written."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_multi_axis_rope(capsys):
    runpy.run_path(ROOT / "examples" / "multi_axis_rope.py")
    assert "Largest difference" in capsys.readouterr().out


@pytest.mark.parametrize(
    "page", ["README", "docs/api", "docs/variants", "docs/rope", "docs/decoding"]
)
def test_manual(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"{page}.md").read_text(), re.DOTALL)
    names = {}
    exec("\n".join(blocks), names)
    assert "out" in names
