"""The examples that need no model, and the code in the manual, run as written."""

import json
import re
import runpy
import shlex
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from attngen.cli import main
from tests.support.backends import qkv

ROOT = Path(__file__).parents[2]
PAGES = {
    path.stem: path.read_text("utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
}
CONFIG = dict(model_type="llama", hidden_size=32, num_attention_heads=2, num_hidden_layers=6)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def commands(page):
    """The words of each, and the file that takes its output, if any."""
    lines = [line.partition(" > ") for line in "".join(blocks(page, "sh")).splitlines()]
    split = [(shlex.split(line, comments=True), file.split()[:1]) for line, _, file in lines]
    return [(words[1:], file) for words, file in split if words[:1] == ["attngen"]]


@pytest.fixture(autouse=True)
def _a_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ATTNGEN_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "examples").symlink_to(ROOT / "examples")


@pytest.mark.parametrize("name", ["multi_axis_rope", "block_selection"])
def test_examples_that_check_themselves(capsys, name):
    runpy.run_path(ROOT / "examples" / f"{name}.py")
    assert "Largest difference" in capsys.readouterr().out


# The tests of the PyTorch integration run their pages.
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.wide] * (page in ("training", "tuning", "tutorial")))
        for page in sorted(PAGES)
        if blocks(page, "python") and page not in ("pytorch", "flash-attn")
    ],
)
def test_python_in_the_manual(page):
    names = dict(zip("qkv", qkv(1, 2, 20, 16, dtype="float16"), strict=True), padding=[3])
    exec("\n".join(blocks(page, "python")), names)
    assert names.keys() & {"out", "program"}


@pytest.mark.wide
@pytest.mark.parametrize("page", [page for page in sorted(PAGES) if commands(page)])
def test_commands_in_the_manual(page):
    """Those that need a fast device are only parsed."""
    assert CliRunner().invoke(main, ["emit", "-o", "kernels"]).exit_code == 0
    for (name, *flags), file in commands(page):
        if name in ("emit", "model") and "--tuned" not in flags:
            result = CliRunner().invoke(main, [name, *flags])
            assert result.exit_code == 0, result.output
            if file:
                Path(*file).write_text(result.stdout, "utf-8")
        else:
            main.get_command(click.Context(main), name).make_context(name, flags)


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_in_the_manual(page):
    folder = ROOT if page == "README" else ROOT / "docs"
    prose = re.sub(r"```.*?```|`[^`\n]*`(?!\])", "", PAGES[page], flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        assert (folder / file).exists(), file
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", PAGES[Path(file).stem or page])
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
