"""Repeat a call without checking and planning it again, at its own lengths or at others."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, combinations
from operator import itemgetter
from typing import Any, NamedTuple

from attngen.base import dtypes
from attngen.base.arrays import DeviceArray, View, extent, packed_strides
from attngen.dispatch.signature import Handles
from attngen.runtime.device import Device, Launch, Memory
from attngen.runtime.launch import Launcher
from attngen.spec.operands import ROWS, Axes

# From a call's sizes to the program that suits them.
Chooser = Callable[[Mapping[str, Any]], Launcher]
_Result = tuple[str, tuple[int, ...], str]
# Two arrays, and the distances from the second at which the first would clash with it.
_Clash = tuple[str, str, int, int]
# The sizes that no program or check depends on, but through a manifest's formulas.
_FREE_AXES = ("batch", "q_len", "kv_len", "pages", "page_size", "max_pages", "boundaries")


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
    axes: Mapping[str, Axes] | None
    """Each array's, if a call at other lengths needs only their shapes checked."""


class Route:
    """Where the calls of one signature run, and what kind of array they return."""

    def __init__(
        self, device: Device, library: str, memory: Memory, supplied: dict[str, View], wraps: bool
    ) -> None:
        """`wraps` makes DeviceArrays of the results."""
        self.device, self.library, self.overrides = device, library, memory.overrides
        self.supplied, self.wraps = {name: x.handle for name, x in supplied.items()}, wraps
        self.has_addresses = device.arch.target == "cuda"


class Replay:
    """A launch, with what is needed to give it other arrays of the same geometry."""

    def __init__(
        self, route: Route, launch: Launch, results: list[_Result], clashes: list[_Clash]
    ) -> None:
        self._route, self._launch, self._results, self._clashes = route, launch, results, clashes

    def __call__(self, handles: Handles) -> list[Any] | None:
        """The results that it made, or None if these arrays need the long way."""
        route = self._route
        for first, second, nearest, farthest in self._clashes:
            a, b = handles[first], handles[second]
            if nearest < a - b < farthest if route.has_addresses else a is b:
                return None
        memory, results = route.device.memory(route.library), []
        if memory.overrides != route.overrides:
            return None
        if route.supplied:
            handles.update(route.supplied)
        for name, shape, dtype in self._results:
            data, handles[name] = memory.allocate(shape, dtype)
            if route.wraps:
                data = DeviceArray(memory.view_of(data, shape, dtype), route.device)
            results.append(data)
        self._launch(memory, handles)
        return results


class Pattern:
    """How the shapes of a checked call hang together, which is all that another must match."""

    def __init__(
        self,
        route: Route,
        job: Job,
        choose: Chooser,
        names: list[str],
        geometry: Sequence[Any],
        updates: Sequence[str],
    ) -> None:
        self._route, self._choose, self._names, self._values = route, choose, names, job.values
        views = [job.arrays[name] for name in names]
        self._itemsizes = [dtypes.itemsize(view.dtype) for view in views]
        self._count_bytes = [view.home == "cupy" and not view.owner for view in views]
        self._results = [(name, *layout) for name, layout in job.results.items()]
        # Caches may be views that interleave, so only an equal start shows a clash.
        pairs = combinations([name for name in names if name in ROWS], 2)
        self._apart = [(a, b, -1, 1) for a, b in pairs if a in updates or b in updates]
        if job.axes is not None:
            self._learn(job.axes, geometry[::2])

    def _learn(self, axes: Mapping[str, Axes], shapes: Sequence[Any]) -> None:
        """Each axis gets the place of its size: among a call's own, or after them among ours."""
        self._ranks = list(map(len, shapes))
        named = [*zip(self._names, shapes, strict=True), *(x[:2] for x in self._results)]
        self._sizes = tuple(chain.from_iterable(shape for _, shape in named))
        given, count, places = sum(self._ranks), 0, []
        self._free: dict[str, int] = {}
        for name, shape in named:
            places.append(list[int]())
            for axis, size in zip(axes[name][len(axes[name]) - len(shape) :], shape, strict=True):
                is_free = axis in _FREE_AXES and size == self._values.get(axis, size)
                places[-1].append(self._free.setdefault(axis, count) if is_free else given + count)
                count += 1
        self._expected = itemgetter(*chain.from_iterable(places[: len(shapes)]))
        self._result_shapes = [itemgetter(*indices) for indices in places[len(shapes) :]]

    def replay_at(self, geometry: Sequence[Any]) -> Replay | None:
        """None unless these shapes match, and the program can read these strides in place."""
        shapes, strides = geometry[::2], geometry[1::2]
        found = tuple(chain(*shapes))
        sizes = found + self._sizes
        if list(map(len, shapes)) != self._ranks or self._expected(sizes) != found or 0 in found:
            return None
        values = self._values.copy()
        for axis, place in self._free.items():
            values[axis] = found[place]
        if "max_pages" in values:
            values["kv_len"] = values["max_pages"] * values["page_size"]
        if "boundaries" in values:
            batch = values["boundaries"] - 1
            if not batch or ("batch" in self._free and values["batch"] != batch):
                return None
            values["batch"] = batch
        if any(self._count_bytes):
            strides = self._in_elements(strides)
        layouts, results = list(zip(self._names, shapes, strides, strict=True)), []
        for (name, _, dtype), shape_in in zip(self._results, self._result_shapes, strict=True):
            results.append((name, shape := shape_in(sizes), dtype))
            layouts.append((name, shape, packed_strides(shape)))
        launch = self._choose(values).prepare(values, layouts, self._route.overrides)
        return launch and Replay(self._route, launch, results, self._clashes(shapes, strides))

    def replay_of(self, launch: Launch, geometry: Sequence[Any]) -> Replay:
        """For the call that this was made from."""
        clashes = self._clashes(geometry[::2], self._in_elements(geometry[1::2]))
        return Replay(self._route, launch, self._results, clashes)

    def _in_elements(self, strides: Sequence[Any]) -> list[Any]:
        arrays = zip(strides, self._itemsizes, self._count_bytes, strict=True)
        return [
            tuple([x // size for x in own]) if is_bytes else own for own, size, is_bytes in arrays
        ]

    def _clashes(self, shapes: Sequence[Any], strides: Sequence[Any]) -> list[_Clash]:
        if "out" not in self._names:
            return self._apart
        spans = dict(zip(self._names, map(extent, shapes, strides, self._itemsizes), strict=True))
        low, high = spans.pop("out")
        return [(name, "out", low - span[1], high - span[0]) for name, span in spans.items()]
