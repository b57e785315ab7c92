"""A package that is upgraded under a running process leaves no stale kernel in the cache."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPT = """
import pathlib, sys
import attngen as ag

def upgrade():
    header = pathlib.Path("attngen/compiler/source/header.py")
    header.write_text(header.read_text().replace("Online softmax", "A newer softmax"))

def load():
    import attngen.dispatch.loading

def call(causal=True):
    from attngen.compiler.programs.attention import build_program
    from attngen.dispatch.stored import stored_program
    from attngen.program.arch import PORTABLE
    arguments = dict(spec=ag.Spec(causal=causal), arch=PORTABLE, wanted=ag.Schedule())
    source = stored_program(build_program, **arguments).source
    print("new" if "A newer" in source else "old")

exec(sys.argv[1])
"""


@pytest.fixture
def process(tmp_path):
    for folder in ("attngen", "templates"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    env = os.environ | {"PYTHONPATH": str(tmp_path), "ATTNGEN_CACHE_DIR": str(tmp_path / "cache")}

    def run(steps):
        """The release behind each call's kernel, and how many kernels are stored by the end."""
        command = [sys.executable, "-c", SCRIPT, steps]
        printed = subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
        return printed.split(), len(list(tmp_path.glob("cache/programs/*")))

    return run


def test_old_code_stores_nothing_for_the_new_release(process):
    assert process("load(); upgrade(); call()") == (["old"], 0)
    assert process("call()") == (["new"], 1)


def test_new_code_does_not_read_the_old_releases_kernel(process):
    assert process("call()") == (["old"], 1)
    assert process("upgrade(); call()") == (["new"], 1)


def test_nothing_is_stored_after_an_upgrade_between_calls(process):
    assert process("call(); upgrade(); call(False)") == (["old", "old"], 1)
