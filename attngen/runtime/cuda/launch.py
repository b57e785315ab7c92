"""Launch CUDA programs. All that lengths decide is a tuple of numbers, worked out beforehand."""

import ctypes
import struct
from collections.abc import Iterable
from types import MethodType
from typing import Any

import cupy

from attngen.program import Record
from attngen.program.formula import Formula
from attngen.runtime.cuda.memory import launching
from attngen.runtime.cuda.module import Module
from attngen.runtime.cuda.tensor_maps import TensorMaps
from attngen.runtime.device import Launch, bytes_of, scratch_arrays

_FORMATS = {"i64": "q", "i32": "i", "f32": "f", "pointer": "Q"}
_SCRATCH_ALIGNMENT = 256
# Each program gets its own function, since loops over its manifest would take twice as long.
# Entering a context that is current takes time too, and serves only to translate errors.
_LAUNCH = """
def launch(numbers, memory, handles):
    [{numbers}] = numbers
    if memory.is_capturing:
        module.keep_for_good()
    try:
        with launching, launching if memory.context.is_current else memory.context:
            is_awaited = memory.is_shared and memory.wait_for_others()
            {steps}
            if is_awaited:
                memory.make_others_wait()
    except Exception:
        with memory.context:
            raise
"""


class CudaExecutable:
    """Launches go one at a time, so all of them fill in this one set of arguments."""

    def __init__(self, module: Module, manifest: Record) -> None:
        self._formulas: list[Formula] = []
        places = {x["name"]: f"handles[{x['name']!r}]" for x in manifest["arrays"]}
        # Scratch of one role is one block, which a variable keeps until the passes are queued.
        blocks: dict[str, Formula] = {}
        for array in scratch_arrays(manifest):
            start = blocks.get(role := array["role"], 0)
            places[array["name"]] = f"{role}[1] + {self._code(start)}"
            lines = ["ceil_div", bytes_of(array), _SCRATCH_ALIGNMENT]
            blocks[role] = ["+", start, ["*", lines, _SCRATCH_ALIGNMENT]]
        steps = [f"{x} = memory.scratch({x!r}, {self._code(size)})" for x, size in blocks.items()]

        layout, values = "<", []
        for field in manifest["params"]["fields"]:
            name, kind = field["name"], field["type"]
            layout += f"{field['offset'] - struct.calcsize(layout)}x{_FORMATS[kind]}"
            values.append(places[name] if kind == "pointer" else self._code(name))
        steps.append(f"pack(params, 0, {', '.join(values)})")
        params = (ctypes.c_uint64 * (manifest["params"]["bytes"] // 8))()

        mapped = [x for p in manifest["passes"] for x in p["bindings"] if x["kind"] != "params"]
        maps = TensorMaps(mapped)
        if mapped:
            starts = ", ".join(places[x["array"]] for x in mapped)
            steps.append(f"point_at(({starts}, {self._code(*maps.extents)}))")

        scope = {"module": module, "launching": launching, "params": params}
        scope |= {"pack": struct.Struct(layout).pack_into, "point_at": maps.point_at}
        scope |= {"launch_kernel": cupy.cuda.driver.launchKernel, "held": (held := [])}
        here, addresses = ctypes.addressof(params), iter(maps.addresses)
        for p in manifest["passes"]:
            arguments = [here if x["kind"] == "params" else next(addresses) for x in p["bindings"]]
            held.append((ctypes.c_void_p * len(arguments))(*arguments))
            kernel = module.kernel(p["entry"], p["dynamic_shared"])
            shape = self._code(kernel, *p["grid"], *p["block"], p["dynamic_shared"])
            call = f"launch_kernel({shape}, memory.stream, {ctypes.addressof(held[-1])}, 0)"
            steps.append(f"if {self._code(p['grid'][0])}: {call}")
        numbers = self._code(*self._formulas)
        exec(_LAUNCH.format(numbers=numbers, steps=("\n" + 12 * " ").join(steps)), scope)
        # Out of its own globals, so that dropping it unloads the module at once.
        self._launch = scope.pop("launch")

    def _code(self, *formulas: Formula) -> str:
        """For their values. Each that is no constant becomes one of a launch's numbers."""
        known = self._formulas
        known.extend(x for x in formulas if not isinstance(x, int) and x not in known)
        return ", ".join(str(x) if isinstance(x, int) else f"n{known.index(x)}" for x in formulas)

    def wants(self, names: Iterable[str]) -> Any:
        return tuple(self._formulas)

    def prepare(self, numbers: Any) -> Launch:
        # Python calls a method sooner than a partial.
        return MethodType(self._launch, numbers)
