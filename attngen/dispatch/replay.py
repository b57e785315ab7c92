"""Repeat a call without checking and planning it again, at its own lengths or at others."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain, combinations
from typing import Any, NamedTuple

from attngen.base import dtypes
from attngen.base.arrays import DeviceArray, View
from attngen.base.errors import UnsupportedError
from attngen.dispatch.signature import Handles, Signature
from attngen.program.formula import Formula
from attngen.program.sheet import result_of
from attngen.runtime.device import Device, Launch, Memory
from attngen.runtime.launch import Launcher, Layout
from attngen.spec.operands import PAIR_AXES, ROWS, Axes

# From a call's batch, heads, q_len and kv_len to the program that suits them.
Chooser = Callable[[int, int, int, int], Launcher]
# The sizes on which no program depends. A user's table has only such axes, which have no name.
_FREE_AXES = (
    "batch",
    "q_len",
    "kv_len",
    "pages",
    "page_size",
    "max_pages",
    "boundaries",
    "positions",
    "entries",
    "",
)
# Compiling pays only for a pattern whose lengths keep changing.
_MISSES_TO_COMPILE = 16


class Job(NamedTuple):
    """A checked call of any operation."""

    variant: Any
    """What its program is built from."""
    arrays: dict[str, View]
    """The caller's, under the names that a manifest gives them."""
    results: dict[str, tuple[tuple[int, ...], str]]
    """The shape and type of each array to allocate."""
    values: dict[str, Any]
    """The manifest's sizes and scalars."""
    axes: Mapping[str, Axes]
    """Those of each array, the results included."""
    is_plain: bool = True
    """Whether a call at other lengths has nothing to check but that its shapes agree."""
    is_checked_each_time: bool = False
    views: tuple[tuple[str, str], ...] = ()
    """Pairs of arrays that the program takes to have one start, and the same strides."""
    swaps_out: bool = False
    """Whether the program sees the result `out` with its axes 1 and 2 `swapped`."""


class Route(NamedTuple):
    """How a checked call ran."""

    device: Device
    library: str
    choose: Chooser
    launcher: Launcher
    supplied: dict[str, View]
    wraps: bool
    """Whether results become DeviceArrays."""


# A launch, the shape of each result, and the bytes that each array spans if `out` is one of them.
Replay = tuple[Launch, dict[str, tuple[int, ...]], dict[str, int]]


class Pattern:
    """The shapes of a checked call as formulas, which is all that another call must match."""

    def __init__(
        self,
        job: Job,
        route: Route,
        memory: Memory,
        signature: Signature,
        updates: Sequence[str],
        written: Sequence[str],
    ) -> None:
        # Nothing here may hold on to the caller's arrays.
        self.is_plain, self._route, self._values = job.is_plain, route, job.values
        self._overrides, self._axes, self._results = memory.overrides, job.axes, job.results
        self._dtypes = [(name, dtype) for name, (_, dtype) in job.results.items()]
        self._geometry, names = signature[1], list(signature[2])
        self._inputs = tuple(
            tuple(f"{index}.{axis}" for axis in range(len(part)))
            for index, part in enumerate(self._geometry)
        )
        self._fixed = dict(zip(chain(*self._inputs), chain(*self._geometry), strict=True))
        self._narrow: Callable[[Any], Any] = lambda geometry: False
        self._misses = 0
        self._supplied = {name: view.handle for name, view in route.supplied.items()}
        self._has_addresses = route.device.arch.target == "cuda"
        # Few are kept where they are quick to make again, so that the garbage collector sleeps.
        self.most_kept = 16 if self.is_plain and self._has_addresses else 256
        # Each array's bytes to an element, and whether its strides count bytes, as CuPy's do.
        self._units = {
            name: (dtypes.itemsize(x.dtype), x.home == "cupy" and not x.owner)
            for name, x in zip(names, map(job.arrays.__getitem__, names), strict=True)
        }
        # Caches may be views that interleave, so only an equal start shows a clash.
        pairs = combinations([name for name in names if name in ROWS or name in updates], 2)
        self._apart = [(a, b) for a, b in pairs if a in updates or b in updates]
        self._written = [name for name in names if name in written]
        self._views, self._has_pairs = job.views, bool(job.views or self._apart)
        self._swaps_out = job.swaps_out

    def launch(self, replay: Replay, handles: Handles) -> list[Any] | None:
        """The results that it made, or None if these arrays need the long way."""
        (launch, shapes, spans), route = replay, self._route
        if (spans or self._has_pairs) and self._clash(handles, spans):
            return None
        memory, results = route.device.memory(route.library), []
        if memory.overrides != self._overrides:
            return None
        if self._supplied:
            handles |= self._supplied
        for name, dtype in self._dtypes:
            data, handles[name] = memory.allocate(shapes[name], dtype)
            if route.wraps:
                data = DeviceArray(memory.view_of(data, shapes[name], dtype), route.device)
            results.append(data)
        launch(memory, handles)
        return results

    def _clash(self, handles: Handles, spans: dict[str, int]) -> bool:
        for a, b in self._apart:
            if handles[a] == handles[b]:
                return True
        for a, b in self._views:
            if handles[a] != handles[b]:
                return True
        for name, span in spans.items():
            x, out = handles[name], handles["out"]
            if name != "out" and (
                -span < x - out < spans["out"] if self._has_addresses else x is out
            ):
                return True
        return False

    def first_replay(self, launch: Launch) -> Replay | None:
        """For the call that this was made from. Backward strides would hide an overlap."""
        layouts = self._layouts(self._geometry)
        if "out" in self._units and any(x < 0 for strides in self._geometry[1::2] for x in strides):
            return None
        shapes = {name: shape for name, (shape, _) in self._results.items()}
        return launch, shapes, result_of(self._spans(layouts), {})

    def replay_at(self, geometry: tuple[Any, ...]) -> Replay | None:
        """None unless these shapes match, get the same program, and can be read in place."""
        if (found := self._narrow(geometry)) is False:
            found = self._widen(geometry)
        if found is None:
            return None
        numbers, shapes, spans = found
        try:
            return self._route.launcher.executable.prepare(numbers), shapes, spans
        except UnsupportedError:  # The long way has slices to offer, or else the reason.
            return None

    def _widen(self, geometry: tuple[Any, ...]) -> Any:
        """Most sizes and strides never change, and formulas for just the others are quicker."""
        if found := self._for_any(geometry):
            given = zip(chain(*self._inputs), chain(*geometry), strict=True)
            self._fixed = {name: x for name, x in given if self._fixed.get(name) == x}
            self._misses += 1
            if self._misses % _MISSES_TO_COMPILE == 0:
                self._narrow = self._formulas(self._fixed)
        return found

    @cached_property
    def _for_any(self) -> Callable[[Any], Any]:
        return self._formulas({})

    @cached_property
    def _formulas(self) -> Callable[[Mapping[str, int]], Callable[[Any], Any]]:
        """Compiles them, with some of the inputs fixed."""
        inputs = self._inputs
        sizes: dict[str, Formula] = {}
        guards: list[Formula] = []

        def size_of(axis: str, size: int, own: Formula) -> Formula:
            """`own` stands for it, unless it is fixed or another array has it first."""
            if axis not in _FREE_AXES or size != self._values.get(axis, size):
                return size
            return sizes.setdefault(axis, own) if axis else own

        arrays = list(zip(self._units, inputs[::2], self._geometry[::2], strict=True))
        # Rows without their first axis stand for one of it, whatever the other arrays have.
        sizes |= {
            self._axes[name][0]: 1 for name, own, _ in arrays if name in ROWS and len(own) < 4
        }
        for name, own, shape in arrays:
            for axis, size, found in zip(
                self._axes[name][::-1], shape[::-1], own[::-1], strict=False
            ):
                wanted = size_of(axis, size, found)
                guards.append(["<=", 1, found] if wanted is found else ["==", found, wanted])
        if "max_pages" in sizes:
            capacity: Formula = ["*", sizes["max_pages"], sizes["page_size"]]
            guards.append(["==", capacity, sizes.setdefault("kv_len", capacity)])
        if "boundaries" in sizes:
            batch: Formula = ["-", sizes["boundaries"], 1]
            guards += [batch, ["==", batch, sizes.setdefault("batch", batch)]]
        if "entries" in sizes and "q_len" in sizes:
            # The count of query blocks was checked for this length alone.
            guards.append(["==", sizes["q_len"], self._values["q_len"]])
        layouts, shapes = self._layouts(inputs), {}
        spans, steps = self._spans(layouts), {name: strides for name, _, strides in layouts}
        guards += [["==", *x] for a, b in self._views for x in zip(steps[a], steps[b], strict=True)]
        guards += [["<=", 0, x] for _, _, strides in layouts for x in strides if spans]
        for (name, shape, strides), first in zip(layouts, self._geometry[1::2], strict=True):
            if name in self._written:
                guards += _apart_from_itself(shape, strides, first)
        for name, (shape, _) in self._results.items():
            axes = zip(self._axes[name][-len(shape) :], shape, strict=True)
            made = shapes[name] = tuple(size_of(axis, size, size) for axis, size in axes)
            seen = swapped if self._swaps_out and name == "out" else tuple
            packed = [["*", 1, *made[i + 1 :]] for i in range(len(made))]
            layouts.append((name, seen(made), seen(packed)))
        # What stands in for an array is only as long as this batch needed.
        for name, x in self._route.supplied.items():
            guards += [["<=", sizes.get("batch", 1), size] for size in x.shape]
            layouts.append((name, x.shape, x.strides))
        choose, launcher, given = self._route.choose, self._route.launcher, self._values | sizes
        pairs = [given.get(x, 0) for x in PAIR_AXES]
        guards.append([lambda b, h, q, kv: choose(b, h, q, kv) is launcher, *pairs])
        sheet = launcher.sheet(given, layouts, self._overrides)
        sheet.guards[:0] = guards
        wanted = launcher.executable.wants(sheet.definitions)
        return partial(sheet.compiled, inputs, (wanted, shapes, spans))

    def _layouts(self, geometry: Sequence[Any]) -> list[Layout]:
        arrays = zip(self._units.items(), geometry[::2], geometry[1::2], strict=True)
        return [
            (name, shape, [["//", x, size] for x in strides] if counts_bytes else strides)
            for (name, (size, counts_bytes)), shape, strides in arrays
        ]

    def _spans(self, layouts: list[Layout]) -> dict[str, Formula]:
        def last(shape: Sequence[Any], strides: Sequence[Any]) -> Formula:
            return ["+", 1, *(["*", ["+", n, -1], x] for n, x in zip(shape, strides, strict=True))]

        if "out" not in self._units:
            return {}
        return {name: ["*", last(*layout), self._units[name][0]] for name, *layout in layouts}


def swapped(axes: Sequence[Any]) -> tuple[Any, ...]:
    return axes[0], axes[2], axes[1], *axes[3:]


def _apart_from_itself(
    shape: Sequence[Formula], strides: Sequence[Formula], first: Sequence[int]
) -> list[Formula]:
    """Guards that each axis steps over all that those before it reach.

    Their order is that of the `first` call's strides, so nothing is sorted. Another order goes
    the long way, once.
    """
    guards: list[Formula] = []
    reach: Formula = 1
    for axis in sorted(range(len(first)), key=lambda axis: (first[axis], -axis)):
        size, stride = shape[axis], strides[axis]
        guards.append(["if", ["<=", size, 1], 1, ["<=", reach, stride]])
        reach = ["+", reach, ["*", ["+", size, -1], stride]]
    return guards
