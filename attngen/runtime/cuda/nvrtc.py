"""Compile CUDA source to a cubin, and keep cubins on disk. Needs no driver."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from attngen.base.disk_cache import Slot
from attngen.base.errors import DeviceError

INSTALL_HINT = (
    "Install attngen's extra for your driver: `cuda13` for CUDA 13, or `cuda12` for CUDA 12."
)
# A few spilled values are usually outside the inner loop.
_HARMLESS_SPILL = 32


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    """Or PTX, for a chip whose name starts with "compute"."""
    log: str
    """With ptxas's report of registers, spills and serialised wgmma."""

    @property
    def flaw(self) -> str | None:
        # ptxas reports serialised wgmma only as information, under a code from C7500 on.
        if re.search(r"\bC75\d\d\b", self.log):
            return "serialised wgmma"
        spilled = max(map(int, re.findall(r"(\d+) bytes spill stores", self.log)), default=0)
        return f"{spilled} bytes of spills" if spilled > _HARMLESS_SPILL else None


def chip_name(capability: int, features: list[str]) -> str:
    """What to compile for, so that the result runs on a chip of this capability."""
    known = _known_chips()
    if capability in known:
        return f"sm_{capability}{'a' if 'wgmma' in features else ''}"
    # A cubin runs on the later chips of its generation. The driver compiles PTX for any later one.
    if (generation := capability // 10 * 10) in known:
        return f"sm_{generation}"
    if earlier := [chip for chip in known if chip < capability]:
        return f"compute_{max(earlier)}"
    raise DeviceError(
        f"This GPU is sm_{capability}, and NVRTC {'.'.join(map(str, version()))} compiles only for "
        f'sm_{min(known)} and later. Install the extra `cuda12` instead, or use target="wgsl".'
    )


@cache
def _known_chips() -> list[int]:
    version()
    return list(_nvrtc().nvrtcGetSupportedArchs()[1])


@cache
def version() -> tuple[int, int]:
    try:
        _, major, minor = _nvrtc().nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise DeviceError(f"NVRTC cannot be loaded: {error}. {INSTALL_HINT}") from error
    return major, minor


def compile_source(source: str, chip: str) -> Compiled:
    version()
    nvrtc = _nvrtc()
    options = [option.encode() for option in _options(chip)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"attention.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise DeviceError(f"NVRTC failed to compile for {chip} ({status.name}):\n{text}")
        kind = "PTX" if chip.startswith("compute") else "CUBIN"
        cubin = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{kind}")(program, cubin)
        return Compiled(bytes(cubin), text)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(source: str, chip: str) -> bytes:
    return _slot(source, chip).read() or compile_into_cache(source, chip).cubin


def compile_into_cache(source: str, chip: str) -> Compiled:
    compiled = compile_source(source, chip)
    _slot(source, chip).write(compiled.cubin)
    return compiled


def _slot(source: str, chip: str) -> Slot:
    return Slot("cubins", source, _options(chip), version())


def _options(chip: str) -> list[str]:
    return [
        f"--gpu-architecture={chip}",
        "--std=c++17",
        "--ptxas-options=-v",
    ]


def _nvrtc() -> Any:
    from cuda.bindings import nvrtc  # noqa: PLC0415

    return nvrtc
