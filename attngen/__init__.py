"""An attention kernel compiler: describe a variant in Python, and get WGSL or CUDA."""

import contextlib
import importlib
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # To a type checker, `as` marks a name as public.
    from attngen import scaling as scaling
    from attngen import variants as variants
    from attngen.api.append import append_kv as append_kv
    from attngen.api.attention import attention as attention
    from attngen.api.attention import attention_state as attention_state
    from attngen.api.attention import compile as compile
    from attngen.api.attention import emit as emit
    from attngen.api.attention import reference as reference
    from attngen.api.attention import to_device as to_device
    from attngen.api.backward import Gradients as Gradients
    from attngen.api.backward import attention_backward as attention_backward
    from attngen.api.backward import reference_backward as reference_backward
    from attngen.api.kernel import Kernel as Kernel
    from attngen.api.merge import merge_states as merge_states
    from attngen.api.verify import Report as Report
    from attngen.api.verify import verify as verify
    from attngen.base.arrays import DeviceArray as DeviceArray
    from attngen.base.errors import DeviceError as DeviceError
    from attngen.base.errors import Error as Error
    from attngen.base.errors import InputError as InputError
    from attngen.base.errors import UnsupportedError as UnsupportedError
    from attngen.dispatch.results import AttentionState as AttentionState
    from attngen.program import Program as Program
    from attngen.program.schedule import Schedule as Schedule
    from attngen.spec import Input as Input
    from attngen.spec import Spec as Spec
    from attngen.spec.configs import from_config as from_config
    from attngen.spec.rope import Rope as Rope
    from attngen.tuning import autotune as autotune

# A name's module is imported on first use, so that a command starts with only what it needs.
_HOMES = {
    **dict.fromkeys(("attention", "attention_state", "compile", "emit"), "api.attention"),
    **dict.fromkeys(("reference", "to_device"), "api.attention"),
    **dict.fromkeys(("Gradients", "attention_backward", "reference_backward"), "api.backward"),
    **dict.fromkeys(("DeviceError", "Error", "InputError", "UnsupportedError"), "base.errors"),
    **dict.fromkeys(("Input", "Spec"), "spec"),
    **dict.fromkeys(("Report", "verify"), "api.verify"),
    "AttentionState": "dispatch.results",
    "DeviceArray": "base.arrays",
    "Kernel": "api.kernel",
    "Program": "program",
    "Rope": "spec.rope",
    "Schedule": "program.schedule",
    "append_kv": "api.append",
    "autotune": "tuning",
    "from_config": "spec.configs",
    "merge_states": "api.merge",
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


# Taken before any other module loads, so that dispatch/stored.py knows which code is running.
_STAMPS_AT_IMPORT = _file_stamps()

if not TYPE_CHECKING:  # Type checkers would take any name for valid.
    __all__ = sorted([*_HOMES, "scaling", "variants"])

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'attngen' has no attribute {name!r}")
        module = importlib.import_module(f"attngen.{_HOMES.get(name, name)}")
        globals()[name] = getattr(module, name) if name in _HOMES else module
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
