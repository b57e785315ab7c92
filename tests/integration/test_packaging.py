"""A checkout finds its templates beside the package, which would hide a broken wheel."""

import os
import subprocess
import sys
from pathlib import Path

import attngen as ag


def test_the_wheel_does_the_main_job_from_another_folder(tmp_path):
    project, site = Path(__file__).parents[2], tmp_path / "site"
    install = ["pip", "install", "-q", "--no-deps", "--target", site, project]
    subprocess.run([sys.executable, "-m", *install], check=True)

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, text=True
        )

    assert python("-c", "import attngen; print(attngen.__file__)").startswith(str(site))
    assert (
        python("-m", "attngen", "emit", "--arch", "sm_90")
        == ag.emit(ag.Spec(), arch="sm_90").source
    )
    assert "checks passed" in python("-m", "attngen", "verify", "--target", "wgsl", "--causal")
