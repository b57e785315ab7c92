"""Run a Program on arrays, guided by its manifest and nothing else."""

import math
from collections.abc import Callable, Mapping
from functools import cache, cached_property, lru_cache, partial
from typing import Any

from attngen.base import dtypes
from attngen.base.arrays import View, overlap, packed_strides
from attngen.base.errors import UnsupportedError
from attngen.program import Program, Record, formula
from attngen.runtime.device import Device, Launch, Memory, NeedsSlices, Overrides, scratch_arrays

Layout = tuple[str, tuple[int, ...], tuple[int, ...]]


class Launcher:
    """A Program, loaded on a device. `sliced` builds the one that takes over large calls."""

    def __init__(
        self, program: Program, device: Device, sliced: Callable[[], Program] | None = None
    ) -> None:
        self.program, self.device, manifest = program, device, program.manifest
        self._sliced = cache(lambda: Launcher(sliced(), device)) if sliced else None
        self._executable = device.load(program)
        self._defaults = {**manifest["scalars"], **device.values}
        self._scratch = scratch_arrays(manifest)
        self._arrays = {x["name"]: x for x in manifest["arrays"] if x not in self._scratch}
        self._layouts = {
            name: lru_cache(maxsize=16)(partial(_layout_values, entry))
            for name, entry in self._arrays.items()
        }

    def run(
        self, memory: Memory, values: Mapping[str, Any], arrays: Mapping[str, View]
    ) -> Launch | None:
        """`values` are the manifest's sizes and scalars; `arrays`, all but its scratch.

        Returns the launch if no array had to be copied, so that it can serve others like them.
        """
        outputs = [name for name, entry in self._arrays.items() if entry["role"] == "output"]
        views = {x: self._readable(memory, x, arrays[x]) for x in self._arrays if x not in outputs}
        inputs = list(views.values())
        for name in outputs:
            view = views[name] = arrays[name]
            if not self._fits(name, view) or any(overlap(view, other) for other in inputs):
                views[name] = memory.empty(view.shape, view.dtype)

        layouts = [(name, view.shape, view.strides) for name, view in views.items()]
        launch = self.prepare(values, layouts, memory.overrides)
        assert launch is not None, "what does not fit has been copied"
        launch(memory, {name: view.handle for name, view in views.items()})

        copies = [name for name, view in views.items() if view is not arrays[name]]
        for name in copies:
            if self._arrays[name]["role"] == "input":
                continue
            if arrays[name].home == "host":
                arrays[name].data[...] = memory.download(views[name])
            else:
                memory.assign(arrays[name], views[name])
        return None if copies else launch

    def prepare(
        self, given: Mapping[str, Any], layouts: list[Layout], overrides: Overrides = ()
    ) -> Launch | None:
        """All that does not depend on where the arrays lie. None if one would need a copy."""
        values = {**self._defaults, **given}
        values.update(overrides)
        for name, shape, strides in layouts:
            # A table that the functions never read is no array of the program.
            if read := self._layouts.get(name):
                if (defined := read(shape, strides)) is None:
                    return None
                values.update(defined)
        holds, scratch_bytes, *grids = self._formulas(values)
        if not all(holds):
            manifest = self.program.manifest
            failed = manifest["preconditions"][[bool(x) for x in holds].index(False)]
            sizes = ", ".join(f"{name} {values[name]}" for name in manifest["sizes"])
            raise UnsupportedError(f"For this kernel, {failed['message']}; found {sizes}.")
        try:
            return self._executable.prepare(values, grids, scratch_bytes)
        except NeedsSlices:
            if self._sliced is None:
                raise
        return self._sliced().prepare(given, layouts, overrides)

    @cached_property
    def _formulas(self) -> Callable[[dict[str, Any]], Any]:
        manifest = self.program.manifest
        return formula.compiled(
            manifest["derived"],
            [condition["holds"] for condition in manifest["preconditions"]],
            [["*", *x["shape"], dtypes.itemsize(x["dtype"])] for x in self._scratch],
            *(launch["grid"] for launch in manifest["passes"]),
        )

    def _readable(self, memory: Memory, name: str, view: View) -> View:
        """`view` itself if the kernel can read it in place, else a packed copy."""
        dtype = self._arrays[name]["dtype"]
        if 0 in view.shape:
            # Kernels may form an address in an empty array, so it needs some memory behind it.
            blank = memory.zeros((16,), dtype)
            blank.shape, blank.strides = view.shape, (0,) * len(view.shape)
            return blank
        if view.home == "host":
            return memory.upload(view.data)
        return view if self._fits(name, view) else memory.packed_copy(view, dtype)

    def _fits(self, name: str, view: View) -> bool:
        entry = self._arrays[name]
        if view.home == "host" or view.dtype != entry["dtype"]:
            return False
        is_aligned = view.address % entry.get("alignment", 1) == 0
        return is_aligned and self._layouts[name](view.shape, view.strides) is not None


def _layout_values(
    entry: Record, shape: tuple[int, ...], strides: tuple[int, ...]
) -> list[tuple[str, int]] | None:
    """The sizes and strides that an array defines; None if the kernel cannot follow them."""
    is_empty, names = 0 in shape, entry.get("strides")
    steps = [0 if size == 1 or is_empty else x for size, x in zip(shape, strides, strict=True)]
    if names is None:
        packed = [
            x if size > 1 else 0 for size, x in zip(shape, packed_strides(shape), strict=True)
        ]
        return [] if is_empty or steps == packed else None
    # Missing leading axes have size 1.
    missing = len(names) - len(shape)
    if alignment := entry.get("alignment"):
        if not is_empty and (
            steps.pop() != (shape[-1] > 1)
            or min(steps) < 0
            or math.gcd(*steps) * dtypes.itemsize(entry["dtype"]) % alignment
            or (entry["role"] != "input" and steps.count(0) > shape[:-1].count(1))
        ):
            return None
        return list(zip(names[:-1], [0] * missing + steps, strict=False))
    if (reach := sum(abs(x) * (size - 1) for size, x in zip(shape, steps, strict=True))) >= 2**31:
        raise UnsupportedError(
            f"{entry['name']} spans {reach + 1} elements, and tables are indexed in 32 bits. "
            "Broadcast it along more axes, or split the call."
        )
    found = [*(1,) * missing, *shape, *(0,) * missing, *steps]
    return list(zip(entry["shape"] + names, found, strict=True))
