"""Run a Program on arrays, guided by its manifest and nothing else."""

import math
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from typing import Any

from attngen.base import dtypes
from attngen.base.arrays import View, overlap, packed_strides
from attngen.base.errors import UnsupportedError
from attngen.program import Program, Record, formula
from attngen.runtime.device import Device, Launch, Memory, NeedsSlices, Overrides, Scratch

_Values = tuple[tuple[str, Any], ...]
_Layouts = tuple[tuple[str, tuple[int, ...], tuple[int, ...]], ...]


class Launcher:
    """A Program, loaded on a device. `sliced` builds the one that takes over large calls."""

    def __init__(
        self, program: Program, device: Device, sliced: Callable[[], Program] | None = None
    ) -> None:
        self._sliced = cache(lambda: Launcher(sliced(), device)) if sliced else None
        self.program, self.device = program, device
        self._executable = device.load(program)
        self._arrays = {entry["name"]: entry for entry in program.manifest["arrays"]}
        self._prepared = lru_cache(maxsize=64)(self._plan)

    def run(
        self, memory: Memory, values: Mapping[str, Any], arrays: Mapping[str, View]
    ) -> Launch | None:
        """`values` are the manifest's sizes and scalars; `arrays`, all but its scratch.

        Returns the launch if no array had to be copied, so that it can serve others like them.
        """
        views: dict[str, View] = {}
        for name, entry in self._arrays.items():
            if entry["role"] in ("input", "updated"):
                views[name] = _readable(memory, arrays[name], entry)
        inputs = list(views.values())
        for name, entry in self._arrays.items():
            if entry["role"] == "output":
                view = views[name] = arrays[name]
                if not _fits(view, entry) or any(overlap(view, other) for other in inputs):
                    views[name] = memory.empty(view.shape, view.dtype)

        layouts = tuple([(name, view.shape, view.strides) for name, view in views.items()])
        launch = self._prepared(tuple(values.items()), layouts)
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

    def _plan(self, given: _Values, layouts: _Layouts) -> Launch:
        return _for_any_overrides(partial(self._prepare, given, layouts))

    def _prepare(self, given: _Values, layouts: _Layouts, overrides: Overrides) -> Launch:
        manifest = self.program.manifest
        values = {**manifest["scalars"], **self.device.values, **dict(overrides + given)}
        for name, shape, strides in layouts:
            values |= _layout_values(self._arrays[name], shape, strides, values)
        for name, value in manifest["derived"].items():
            values[name] = formula.evaluate(value, values)
        for condition in manifest["preconditions"]:
            if not formula.evaluate(condition["holds"], values):
                sizes = ", ".join(f"{name} {values[name]}" for name in manifest["sizes"])
                raise UnsupportedError(f"For this kernel, {condition['message']}; found {sizes}.")

        def each(formulas: list[formula.Formula]) -> Any:
            return tuple(formula.evaluate(item, values) for item in formulas)

        grids = [each(launch["grid"]) for launch in manifest["passes"]]
        scratch = [
            Scratch(
                name,
                math.prod(each(e["shape"])) * dtypes.itemsize(e["dtype"]),
                e["role"],
            )
            for name, e in self._arrays.items()
            if e["role"] not in ("input", "output", "updated")
        ]
        try:
            return self._executable.prepare(values, grids, scratch)
        except NeedsSlices:
            if self._sliced is None:
                raise
        return self._sliced()._prepare(given, layouts, overrides)


def _for_any_overrides(prepare: Callable[[Overrides], Launch]) -> Launch:
    """A repeated call may come from a context that has fewer multiprocessors."""
    usual, prepared = prepare(()), cache(prepare)

    def launch(memory: Memory, handles: Mapping[str, Any]) -> None:
        (prepared(memory.overrides) if memory.overrides else usual)(memory, handles)

    return launch


def _layout_values(
    entry: Record, shape: tuple[int, ...], strides: tuple[int, ...], values: Mapping[str, Any]
) -> dict[str, int]:
    """The sizes and strides that an array defines. Missing leading axes have size 1."""
    if "strides" not in entry:
        return {}
    missing = len(entry["shape"]) - len(shape)
    shape, strides = (1,) * missing + shape, (0,) * missing + strides
    strides = tuple(
        0 if size == 1 or 0 in shape else s for size, s in zip(shape, strides, strict=True)
    )
    reach = sum(abs(stride) * (size - 1) for size, stride in zip(shape, strides, strict=True))
    if "alignment" not in entry and reach >= 2**31:
        raise UnsupportedError(
            f"{entry['name']} spans {reach + 1} elements, and tables are indexed in 32 bits. "
            "Broadcast it along more axes, or split the call."
        )
    pairs = zip(entry["shape"] + entry["strides"], shape + strides, strict=True)
    return {name: value for name, value in pairs if isinstance(name, str) and name not in values}


def _readable(memory: Memory, view: View, entry: Record) -> View:
    """`view` itself if the kernel can read it in place, else a packed copy."""
    if 0 in view.shape:
        # Kernels may form an address in an empty array, so it needs some memory behind it.
        blank = memory.zeros((16,), entry["dtype"])
        blank.shape, blank.strides = view.shape, (0,) * len(view.shape)
        return blank
    if view.home == "host":
        return memory.upload(view.data)
    if _fits(view, entry):
        return view
    return memory.packed_copy(view, entry["dtype"])


def _fits(view: View, entry: Record) -> bool:
    if view.home == "host" or view.dtype != entry["dtype"]:
        return False
    alignment = entry.get("alignment")
    if alignment is None and "strides" in entry:
        return True
    return view.address % (alignment or 1) == 0 and _strides_fit(
        view.shape, view.strides, alignment and alignment // dtypes.itemsize(view.dtype)
    )


@lru_cache(maxsize=1024)
def _strides_fit(shape: tuple[int, ...], strides: tuple[int, ...], multiple: int | None) -> bool:
    """Packed; or, given `multiple`, with contiguous rows that lie multiples of it apart."""
    moving = [axis for axis, size in enumerate(shape) if size > 1]
    if multiple is None:
        return all(strides[axis] == packed_strides(shape)[axis] for axis in moving)
    return all(
        strides[axis] == 1
        if axis == len(shape) - 1
        else strides[axis] >= 0 and strides[axis] % multiple == 0
        for axis in moving
    )
