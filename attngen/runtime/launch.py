"""Run a Program on arrays, guided by its manifest and nothing else."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

from attngen.base import dtypes
from attngen.base.arrays import View, overlap
from attngen.base.errors import UnsupportedError
from attngen.program import Program, Record
from attngen.program.formula import Formula, evaluate
from attngen.program.sheet import Sheet, result_of
from attngen.runtime.device import (
    Device,
    Launch,
    Memory,
    NeedsSlices,
    Overrides,
    check_preconditions,
    scratch_arrays,
)

# An array's name, shape and strides.
Layout = tuple[str, Sequence[Any], Sequence[Any]]


class Launcher:
    """A Program, loaded on a device. `sliced` builds the one that takes over large calls."""

    def __init__(
        self, program: Program, device: Device, sliced: Callable[[], Program] | None = None
    ) -> None:
        self.program, self.device, manifest = program, device, program.manifest
        self._sliced = cache(lambda: Launcher(sliced(), device)) if sliced else None
        self.executable = device.load(program)
        self._defaults = {**manifest["scalars"], **device.values}
        self._arrays = {
            x["name"]: x for x in manifest["arrays"] if x not in scratch_arrays(manifest)
        }
        self._fits_layout = lru_cache(maxsize=64)(self._follows)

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
        self, given: Mapping[str, Any], layouts: Sequence[Layout], overrides: Overrides = ()
    ) -> Launch:
        """All that does not depend on where the arrays lie, given that none needs a copy."""
        values = self.sheet(given, layouts, overrides).values()
        check_preconditions(self.program.manifest, values, may_survey=True)
        try:
            return self.executable.prepare(result_of(self.executable.wants(values), values))
        except NeedsSlices:
            if self._sliced is None:
                raise
        return self._sliced().prepare(given, layouts, overrides)

    def sheet(
        self, given: Mapping[str, Formula], layouts: Sequence[Layout], overrides: Overrides
    ) -> Sheet:
        """Every name of the manifest. Sizes, shapes and strides may be formulas themselves."""
        sheet = Sheet({**self._defaults, **dict(overrides), **given})
        manifest = self.program.manifest
        for name, shape, strides in layouts:
            # A table that the functions never read is no array of the program.
            if entry := self._arrays.get(name):
                _add_layout(sheet, entry, shape, strides)
        sheet.definitions |= manifest["derived"]
        sheet.guards += [condition["holds"] for condition in manifest["preconditions"]]
        return sheet

    def _readable(self, memory: Memory, name: str, view: View) -> View:
        """`view` itself if the kernel can read it in place, else a packed copy."""
        dtype = self._arrays[name]["dtype"]
        if 0 in view.shape:
            # Kernels may form an address in an empty array, so it needs some memory behind it.
            blank = memory.zeros((16,), dtype)
            blank.shape, blank.strides = view.shape, (0,) * len(view.shape)
            return blank
        if not self._fits(name, view):
            if view.home == "host":
                view = memory.upload(view.data.astype(dtypes.numpy_dtype(dtype), copy=False))
            else:
                view = memory.packed_copy(view, dtype)
            self._fits(name, view)  # Refuses a table that is too large even so.
        return view

    def _fits(self, name: str, view: View) -> bool:
        entry = self._arrays[name]
        if view.home == "host" or view.dtype != entry["dtype"]:
            return False
        is_aligned = view.address % entry.get("alignment", 1) == 0
        return is_aligned and self._fits_layout(name, view.shape, view.strides)

    def _follows(self, name: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
        _add_layout(sheet := Sheet(), entry := self._arrays[name], shape, strides)
        fits = all(evaluate(guard, {}) for guard in sheet.guards)
        if not fits and "strides" in entry and "alignment" not in entry:
            raise UnsupportedError(
                f"{name} spans 2**31 elements or more, and tables are indexed in 32 bits. "
                "Broadcast it along more axes, or split the call."
            )
        return fits


def _add_layout(sheet: Sheet, entry: Record, shape: Sequence[Any], strides: Sequence[Any]) -> None:
    """Defines the sizes and strides of an array, with guards that the kernel can follow them."""
    # Missing leading axes have size 1.
    missing, names = len(entry["shape"]) - len(shape), entry.get("strides")
    axes = [(1, 0)] * missing + list(zip(shape, strides, strict=True))
    steps: list[Formula] = [["if", ["<=", size, 1], 0, stride] for size, stride in axes]
    rules: list[Formula] = []
    if names is None:
        rules = [["==", x, ["*", 1, *shape[i + 1 :]]] for i, x in enumerate(strides)]
    elif alignment := entry.get("alignment"):
        # Rows that are written may not repeat.
        least = int(entry["role"] != "input")
        multiple = alignment // dtypes.itemsize(entry["dtype"])
        rules = [["if", ["%", x, multiple], 0, ["<=", least, x]] for x in strides[:-1]]
        rules.append(["==", strides[-1], 1])
        sheet.definitions |= dict(zip(names[:-1], steps, strict=False))
    else:
        reach = (["*", ["-", size, 1], ["max", x, ["-", 0, x]]] for size, x in axes)
        sheet.guards.append(["<=", ["+", 0, *reach], 2**31 - 1])
        sheet.definitions |= dict(
            zip(entry["shape"] + names, [x for x, _ in axes] + steps, strict=True)
        )
    sheet.guards += [["if", ["<=", n, 1], 1, rule] for n, rule in zip(shape, rules, strict=False)]
