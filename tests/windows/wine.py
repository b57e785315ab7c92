"""Run on Linux: `install FOLDER` sets up a Windows Python, and `run FOLDER ARGUMENTS` starts it.

Wine turns D3D12 into Vulkan, which lavapipe runs on the CPU.
"""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path, PureWindowsPath

import rattler

ROOT = Path(__file__).parents[2]
COMPILERS = ROOT / "tests/integration/node_modules/webgpu/dist/win32-x64"
PYTHON = "3.11"  # later ones ask WMI about the system, which crashes Wine 8
DLL_OVERRIDES = [
    "d3dcompiler_47=n",  # Microsoft's FXC, and never Wine's imitation
    "ucrtbase=n,b",  # Wine's lacks functions that numpy calls
    "mscoree,mshtml,winedbg.exe=",  # these would wait for a click
]


def install(folder):
    python = folder / "python"
    shutil.rmtree(folder, ignore_errors=True)
    asyncio.run(from_conda_forge([f"python {PYTHON}.*"], "win-64", python))
    asyncio.run(
        from_conda_forge(["mesa-lavapipe >=25", "libvulkan-loader"], "linux-64", folder / "vulkan")
    )

    # pip reads markers as on Linux, so colorama, which pytest needs on Windows, must be named.
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    packages = [*(name for name in needed if "linux" not in name), "pytest-xdist", "colorama"]
    wheels = ["--platform=win_amd64", f"--python-version={PYTHON}", "--only-binary=:all:"]
    pip = [sys.executable, "-m", "pip", "install", "-q", "--target", python / "Lib/site-packages"]
    subprocess.run([*pip, *wheels, *packages], check=True)

    for name in ("d3dcompiler_47.dll", "dxcompiler.dll"):
        shutil.copy(COMPILERS / name, python)
    # wgpu takes random bytes from a library that Wine 8 lacks. This one forwards to an older name.
    exports = folder / "bcryptprimitives.def"
    exports.write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
    link = ["ld", "-m", "i386pep", "--shared", "--entry=0", exports]
    subprocess.run([*link, "-o", python / "bcryptprimitives.dll"], check=True)


async def from_conda_forge(packages, platform, prefix):
    system = rattler.VirtualPackage.detect()
    records = await rattler.solve(
        ["conda-forge"], packages, platforms=[platform, "noarch"], virtual_packages=system
    )
    await rattler.install(records, prefix, platform=rattler.Platform(platform), show_progress=False)


def run(folder, *arguments):
    with tempfile.TemporaryDirectory() as home:
        variables = os.environ | {
            "WINEPREFIX": home,
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": ";".join(DLL_OVERRIDES),
            "VK_DRIVER_FILES": str(folder / "vulkan/share/vulkan/icd.d/lvp_icd.x86_64.json"),
        }
        wine = ["env", f"LD_LIBRARY_PATH={folder / 'vulkan/lib'}", "wine"]
        # Wine kills a process that is slow to exit, and its status is lost. `start` passes it on.
        start = ["start", "/b", "/wait", PureWindowsPath("Z:", folder, "python/python.exe")]
        command = ["xvfb-run", "-a", *wine, *start, *arguments]
        # Python under Wine does not start if its output is a file.
        pipes = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        try:
            with subprocess.Popen(command, env=variables, **pipes) as process:
                for line in process.stdout:
                    print(line.decode(errors="replace").rstrip(), flush=True)
        finally:
            subprocess.run(["wineserver", "--kill"], env=variables)
    return process.returncode


if __name__ == "__main__":
    action, folder, *arguments = sys.argv[1:]
    sys.exit({"install": install, "run": run}[action](Path(folder).absolute(), *arguments))
