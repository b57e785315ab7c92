"""Run a Program on arrays, guided by its manifest and nothing else."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from attngen import dtypes, formula
from attngen.arrays import View, packed_strides, to_host
from attngen.errors import UnsupportedError
from attngen.program import Program, Record
from attngen.runtime.device import Device, Grid, Memory

_Layouts = tuple[tuple[str, tuple[int, ...], tuple[int, ...]], ...]


class Launcher:
    """A Program, loaded on a device."""

    def __init__(self, program: Program, device: Device) -> None:
        self.program, self.device = program, device
        self._executable = device.load(program)
        self._arrays = {entry["name"]: entry for entry in program.manifest["arrays"]}
        self._solve = lru_cache(maxsize=64)(self._solve_formulas)

    def run(self, memory: Memory, values: Mapping[str, Any], arrays: Mapping[str, View]) -> None:
        """`values` are the manifest's sizes and scalars; `arrays`, its inputs and outputs."""
        views: dict[str, View] = {}
        for name, entry in self._arrays.items():
            if entry["role"] == "input":
                views[name] = _readable(memory, arrays[name], entry)
        inputs = list(views.values())
        detours = []
        for name, entry in self._arrays.items():
            if entry["role"] == "output":
                view = views[name] = arrays[name]
                if not _fits(view, entry) or any(_overlap(view, other) for other in inputs):
                    views[name] = memory.empty(view.shape, view.dtype)
                    detours.append(name)

        layouts = tuple([(name, view.shape, view.strides) for name, view in views.items()])
        solved, grids, scratch = self._solve(tuple(values.items()), layouts)
        for name, shape in scratch:
            entry = self._arrays[name]
            allocate = memory.zeros if entry["role"] == "zeroed_scratch" else memory.empty
            views[name] = allocate(shape, entry["dtype"])
        self._executable.launch(memory, solved, grids, views)

        for name in detours:
            if arrays[name].home == "host":
                arrays[name].data[...] = to_host(views[name])
            else:
                memory.assign(arrays[name], views[name])

    def _solve_formulas(
        self, given: tuple[tuple[str, Any], ...], layouts: _Layouts
    ) -> tuple[dict[str, Any], list[Grid], list[tuple[str, tuple[int, ...]]]]:
        manifest = self.program.manifest
        values = {**self.device.values, **manifest["scalars"], **dict(given)}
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
        scratch = [(n, each(e["shape"])) for n, e in self._arrays.items() if "scratch" in e["role"]]
        return values, grids, scratch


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
    # A length is best clamped. A table may hold hashes or bit sets, which clamping would merge.
    return memory.packed_copy(view, entry["dtype"], clamp="strides" not in entry)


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


def _overlap(a: View, b: View) -> bool:
    if a.home == "wgsl":
        return a.data is b.data
    a_low, a_high = _extent(a.shape, a.strides, a.dtype)
    b_low, b_high = _extent(b.shape, b.strides, b.dtype)
    return a.address + a_low < b.address + b_high and b.address + b_low < a.address + a_high


@lru_cache(maxsize=1024)
def _extent(shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> tuple[int, int]:
    steps = [stride * (size - 1) for size, stride in zip(shape, strides, strict=True)]
    low, high = sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps)
    return low * dtypes.itemsize(dtype), (high + 1) * dtypes.itemsize(dtype)
