"""An attention kernel compiler: describe a variant in Python, and get WGSL or CUDA."""

import contextlib
import importlib
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from attngen import scaling, variants
    from attngen.api import attention, attention_state, compile, emit, reference, to_device
    from attngen.arrays import DeviceArray
    from attngen.configs import from_config
    from attngen.errors import DeviceError, Error, InputError, UnsupportedError
    from attngen.kernel import Kernel
    from attngen.kv_cache import append_kv
    from attngen.merging import merge_states
    from attngen.program import Program
    from attngen.rope import Rope
    from attngen.schedule import Schedule
    from attngen.spec import Input, Spec
    from attngen.state import AttentionState
    from attngen.tuning import autotune
    from attngen.verification import Report, verify

__all__ = [
    "AttentionState",
    "DeviceArray",
    "DeviceError",
    "Error",
    "Input",
    "InputError",
    "Kernel",
    "Program",
    "Report",
    "Rope",
    "Schedule",
    "Spec",
    "UnsupportedError",
    "append_kv",
    "attention",
    "attention_state",
    "autotune",
    "compile",
    "emit",
    "from_config",
    "merge_states",
    "reference",
    "scaling",
    "to_device",
    "variants",
    "verify",
]

# A name's module is imported on first use, so that a command starts with only what it needs.
_HOMES = {
    **dict.fromkeys(("attention", "attention_state", "compile", "emit"), "api"),
    **dict.fromkeys(("reference", "to_device"), "api"),
    **dict.fromkeys(("DeviceError", "Error", "InputError", "UnsupportedError"), "errors"),
    **dict.fromkeys(("Input", "Spec"), "spec"),
    **dict.fromkeys(("Report", "verify"), "verification"),
    "AttentionState": "state",
    "DeviceArray": "arrays",
    "Kernel": "kernel",
    "Program": "program",
    "Rope": "rope",
    "Schedule": "schedule",
    "append_kv": "kv_cache",
    "autotune": "tuning",
    "from_config": "configs",
    "merge_states": "merging",
}


def _file_stamps() -> list[tuple[str, int, int, int]]:
    """Changes with any edit or upgrade. Some installers give every file one modification time."""
    package = os.path.dirname(__file__)
    roots, stamps = [package], []
    if not os.path.isdir(os.path.join(package, "_templates")):  # A checkout has them beside it.
        roots.append(os.path.join(os.path.dirname(package), "templates"))
    for root in roots:
        for folder, inner, names in os.walk(root):
            inner[:] = [name for name in inner if name != "__pycache__"]
            for name in names:
                with contextlib.suppress(OSError):  # An installer may be at work.
                    status = os.stat(path := os.path.join(folder, name))
                    stamps.append((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return sorted(stamps)


# Taken before any other module loads, so that emission/stored.py knows which code is running.
_STAMPS_AT_IMPORT = _file_stamps()

if not TYPE_CHECKING:  # Type checkers would take any name for valid.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'attngen' has no attribute {name!r}")
        module = importlib.import_module(f"attngen.{_HOMES.get(name, name)}")
        globals()[name] = getattr(module, name) if name in _HOMES else module
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
