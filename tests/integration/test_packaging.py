"""Installs, used from another folder: a checkout's own templates would hide a broken wheel.

The wheel goes to the oldest supported Python with each dependency at its lower bound, and a git
URL goes to the newest with the latest of each. A missing Python comes from conda-forge.
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

import attngen as ag
from tests.support.backends import assert_close, qkv

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
OLDEST, NEWEST = PROJECT["requires-python"].removeprefix(">="), "3.15"
PACKED_AS = {"attngen": "attngen", "templates": "attngen/_templates"}
MAIN_JOB = """
import attngen as ag
print(ag.__file__)
assert ag.verify(ag.compile(ag.Spec(head_dim=8, dtype="bfloat16", causal=True), target="wgsl")).ok
"""


def run(*command, cwd):
    # These variables could lead back to the checkout, or to its repository.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "GIT_"))}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def checkout_files(*folders):
    listing = ("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *folders)
    return [name for name in run(*listing, cwd=ROOT).split("\0") if (ROOT / name).is_file()]


def python_of(version, folder):
    if version == "{}.{}".format(*sys.version_info):
        return sys.executable
    rattler = pytest.importorskip("rattler", reason=f"py-rattler supplies Python {version}")

    async def install():
        system = rattler.VirtualPackage.detect()
        wanted = [f"python {version}.* *_cp{version.replace('.', '')}"]
        records = await rattler.solve(["conda-forge"], wanted, virtual_packages=system)
        await rattler.install(records, folder, show_progress=False)

    asyncio.run(install())
    return folder / "bin" / "python"


def installed(version, requirements, folder):
    """The bin folder of a new environment."""
    run(python_of(version, folder / "python"), "-m", "venv", "venv", cwd=folder)
    run(folder / "venv/bin/pip", "install", "--no-compile", *requirements, cwd=folder)
    assert run(folder / "venv/bin/python", "-V", cwd=folder).startswith(f"Python {version}.")
    return folder / "venv/bin"


def lower_bounds():
    for requirement in map(Requirement, PROJECT["dependencies"]):
        (bound,) = (rule.version for rule in requirement.specifier if rule.operator in (">=", "=="))
        if not requirement.marker or requirement.marker.evaluate():
            yield f"{requirement.name}=={bound}"


def assert_does_the_main_job(tools, folder):
    def attngen(command):
        return run(tools / "attngen", *command.split(), cwd=folder)

    assert run(tools / "python", "-c", MAIN_JOB, cwd=folder).startswith(str(tools.parent))
    spec = ag.Spec(dtype="float16", causal=True, rope=ag.Rope(style="half"))
    for arch in ("portable", "sm_90"):
        emitted = attngen(f"emit --dtype float16 --causal --rope half --arch {arch}")
        assert emitted == ag.emit(spec, arch=arch).source

    q, k, v = qkv(2, 40, 8)
    np.savez(folder / "in.npz", q=q, k=k, v=v)
    attngen("run in.npz -o out.npz --target wgsl --causal")
    with np.load(folder / "out.npz") as written:
        assert written.files == ["out"]
        assert_close(written["out"], q, k, v, causal=True)

    # These reach the other dependencies: rich and pillow.
    assert "wgsl" in attngen("devices --target wgsl")
    assert json.loads(attngen("mask --causal --q-len 4 -o mask.png --json"))["visible_pairs"] == 10
    assert PROJECT["version"] in attngen("--version")


def built_wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_the_wheel_holds_the_package_and_its_templates_and_no_more(tmp_path):
    parts = (name.split("/", 1) for name in checkout_files(*PACKED_AS))
    with zipfile.ZipFile(built_wheel(tmp_path)) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packed == {f"{PACKED_AS[top]}/{rest}" for top, rest in parts}


def test_the_wheel_on_the_oldest_python_and_dependencies(tmp_path):
    tools = installed(OLDEST, [built_wheel(tmp_path), *lower_bounds()], tmp_path)
    assert_does_the_main_job(tools, tmp_path)


def test_a_git_url_on_the_newest_python(tmp_path):
    repository = tmp_path / "repository"
    for name in checkout_files():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for step in (("init",), ("add", "."), ("commit", "-m", "The working tree")):
        run(*git, *step, cwd=repository)
    tools = installed(NEWEST, [f"git+{repository.as_uri()}"], tmp_path)
    shutil.rmtree(repository)
    assert_does_the_main_job(tools, tmp_path)
