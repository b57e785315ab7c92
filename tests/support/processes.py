"""Run part of a test in a fresh interpreter."""

import subprocess
import sys
from pathlib import Path


def run_alone(function, *arguments):
    """Calls a module's function there, and fails if that fails or hangs. Returns its stderr."""
    code = f"from {function.__module__} import {function.__name__} as f; f(*{arguments!r})"
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=False,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stderr
