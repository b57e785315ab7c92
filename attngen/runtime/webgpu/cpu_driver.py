"""Mesa's lavapipe, a Vulkan driver for the CPU, installed from conda-forge without root."""

import asyncio
import ctypes
import ctypes.util
import os
import sys
from functools import cache
from pathlib import Path

import platformdirs

from attngen.base.errors import DeviceError, UnsupportedError

_PACKAGES = ["mesa-lavapipe >=25", "libvulkan-loader"]
_LOADER = "libvulkan.so.1"


def prefix() -> Path:
    return Path(platformdirs.user_data_dir("attngen")) / "cpu-driver"


def _marker() -> Path:
    return prefix() / "installed"


@cache
def activate() -> None:
    """Add the installed driver, if any, to those that Vulkan finds. Must precede wgpu's start."""
    if not _marker().exists():
        return
    os.environ["XDG_DATA_DIRS"] = _data_folders()
    for loader in (_LOADER, str(prefix() / "lib" / _LOADER)):
        try:
            ctypes.CDLL(loader)
        except OSError:
            continue
        return


def child_environment() -> dict[str, str]:
    """What `activate` does, for a process that is to be started."""
    if not _marker().exists():
        return {}
    variables = {"XDG_DATA_DIRS": _data_folders()}
    # The installed loader's folder also holds libraries that would hide the system's.
    if not ctypes.util.find_library("vulkan"):
        searched = os.environ.get("LD_LIBRARY_PATH")
        variables["LD_LIBRARY_PATH"] = ":".join(filter(None, (searched, str(prefix() / "lib"))))
    return variables


def _data_folders() -> str:
    """Every release of the loader searches these, and the system's drivers stay in view.

    The installed driver comes first, since it cannot load after one of theirs has brought in an
    older libxcb.
    """
    searched = (os.environ.get("XDG_DATA_DIRS") or "/usr/local/share:/usr/share").split(":")
    return ":".join(dict.fromkeys([str(prefix() / "share"), *searched]))


def install() -> None:
    if sys.platform != "linux":
        raise UnsupportedError(f"The CPU driver is for Linux; this is {sys.platform}.")
    _marker().unlink(missing_ok=True)
    try:
        asyncio.run(_install())
        _marker().touch()
    except Exception as error:  # rattler's errors share no narrower base.
        raise DeviceError(f"Installing lavapipe from conda-forge failed: {error}") from error


async def _install() -> None:
    import rattler  # noqa: PLC0415

    system = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], _PACKAGES, virtual_packages=system)
    await rattler.install(records, prefix(), show_progress=False)
