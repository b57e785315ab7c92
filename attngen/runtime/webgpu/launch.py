"""Launch WGSL programs, reusing their pipelines, bind groups and scratch."""

import contextlib
import re
import struct
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import wgpu

from attngen.base.errors import DeviceError, Error, UnsupportedError
from attngen.program import Program, Record
from attngen.program.formula import evaluate
from attngen.runtime import forking
from attngen.runtime.device import (
    Grid,
    Launch,
    NeedsSlices,
    bytes_of,
    check_preconditions,
    scratch_arrays,
)
from attngen.runtime.webgpu.buffers import HostBuffer, Visit
from attngen.runtime.webgpu.dawn_link import Remote
from attngen.runtime.webgpu.slices import (
    Window,
    array_bytes,
    cuts_of,
    needs_slices,
    padded,
    rounded_up,
    slices_of,
)

_BUFFER_TYPES = {"read": "read-only-storage", "read_write": "storage"}
# For each pass. A model binds a cache of its own in every layer.
_MOST_BIND_GROUPS = 512
# For each surveyed call: the findings whose slices stay worked out.
_MOST_PLANS = 8
_TOO_DENSE = (
    "Sparser tables would allow these sizes, but the mask leaves one tile too much to visit: a "
    "long document, ids in no order, or a key that every row sees."
)
# For the arrays of each binding: its buffer, and if there are several, their padded sizes.
_Buffers = dict[tuple[str, ...], Any]
_Pools = dict[tuple[str, ...], list[int]]


@contextlib.contextmanager
def device_errors(doing: str) -> Iterator[None]:
    forking.refuse_if_forked("wgsl")
    try:
        yield
    except Error:
        raise
    # A read that is under way when the device is lost ends in a RuntimeError.
    except (wgpu.GPUError, wgpu.GPUPipelineError, RuntimeError, MemoryError) as error:
        raise DeviceError(f"WebGPU failed while {doing}: {error}") from error


def bind_group(
    handle: Any,
    pipeline: Any,
    buffers: Mapping[int, Any],
    windows: Mapping[int, Window] | None = None,
) -> Any:
    resources = {index: {"buffer": buffer} for index, buffer in buffers.items()}
    for index, window in (windows or {}).items():
        resources[index] |= window._asdict()
    entries = [{"binding": index, "resource": x} for index, x in resources.items()]
    return handle.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)


class _Pass:
    def __init__(self, handle: Any, module: Any, launch: Record) -> None:
        # An automatic layout would drop the bindings that a pass happens not to read.
        entries = [
            {
                "binding": binding["binding"],
                "visibility": wgpu.ShaderStage.COMPUTE,
                "buffer": {"type": _BUFFER_TYPES.get(binding.get("access"), "uniform")},
            }
            for binding in launch["bindings"]
        ]
        groups = [handle.create_bind_group_layout(entries=entries)]
        self.pipeline = handle.create_compute_pipeline(
            layout=handle.create_pipeline_layout(bind_group_layouts=groups),
            compute={"module": module, "entry_point": launch["entry"]},
        )
        self.arrays = {b["binding"]: tuple(b.get("arrays", ())) for b in launch["bindings"]}
        self.written = {
            b["arrays"][0] for b in launch["bindings"] if b.get("access") == "read_write"
        }
        self._handle = handle
        self._groups: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}

    def group(self, buffers: _Buffers, windows: Mapping[int, Window] | None = None) -> Any:
        bound = {index: buffers[names] for index, names in self.arrays.items()}
        key: tuple[Any, ...] = tuple(map(id, bound.values()))
        if windows:
            key += tuple(windows.items())
        groups = self._groups
        if (entry := groups.get(key)) is None:
            if len(groups) >= _MOST_BIND_GROUPS:
                groups.clear()
            # A group holds its buffers' memory, so it goes as soon as one of them is dropped.
            watchers = [weakref.ref(b, lambda _: groups.pop(key, None)) for b in bound.values()]
            group = bind_group(self._handle, self.pipeline, bound, windows)
            entry = groups[key] = (group, watchers)
        return entry[0]


class Scratch(NamedTuple):
    name: str
    nbytes: int
    role: str


class _Piece(NamedTuple):
    """A slice, with all that its submission needs."""

    params: bytes
    windows: dict[str, Window]
    steps: list[tuple[_Pass, Grid, dict[str, str]]]
    """Each pass to run, with its grid and the arrays that are bound in the place of others."""


class WebGpuExecutable:
    def __init__(self, device: Any, program: Program) -> None:
        self._device, self._manifest = device, program.manifest
        source, self._scratch = program.source, scratch_arrays(program.manifest)
        if not isinstance(device.handle, Remote):
            source = re.sub(r"(?m)^enable subgroups;", "", source)
        load = partial(_Pass, device.handle, device.handle.create_shader_module(code=source))
        self._passes = list(map(load, program.manifest["passes"]))
        self._slice_passes = list(map(load, program.manifest.get("slices", {}).get("passes", ())))
        self._survey = survey = program.manifest.get("slices", {}).get("survey")
        # Most sliced calls have no use for them.
        self._survey_passes = cache(lambda: list(map(load, survey["passes"])))
        self._shared = {names for p in self._passes for names in p.arrays.values() if names[1:]}
        usage = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
        size = program.manifest["params"]["bytes"]
        self._uniform = device.handle.create_buffer(size=size, usage=usage)
        self._written = b""

    def wants(self, names: Iterable[str]) -> Any:
        grids = tuple(tuple(launch["grid"]) for launch in self._manifest["passes"])
        return {name: name for name in names}, grids, tuple(map(bytes_of, self._scratch))

    def prepare(self, numbers: Any) -> Launch:
        values, grids, sizes = numbers
        scratch = [
            Scratch(x["name"], n, x["role"]) for x, n in zip(self._scratch, sizes, strict=True)
        ]
        nbytes = array_bytes(self._manifest["arrays"], values)
        pools: _Pools = {}
        for names in self._shared:
            pools[names] = [padded(nbytes[name]) for name in names]
            self._check_fit({f"{', '.join(names)}, which share a binding,": sum(pools[names])})
            starts = zip(names, accumulate(pools[names], initial=0), strict=False)
            values = {**values, **{f"{name}_start": start // 4 for name, start in starts}}
        if needs_slices(self._manifest, values, nbytes):
            if "slices" not in self._manifest:
                raise NeedsSlices("This call is too large for one launch. Emit with sliced=True.")
            if self._survey and (launch := self._prepare_survey(values, nbytes, scratch, pools)):
                return launch
            return self._prepare_slices(values, scratch, pools)
        steps = [(p, grid) for p, grid in zip(self._passes, grids, strict=True) if 0 not in grid]
        return partial(self._launch, self._packed(values), steps, scratch, pools)

    def _prepare_survey(
        self,
        values: Mapping[str, Any],
        nbytes: Mapping[str, int],
        scratch: list[Scratch],
        pools: _Pools,
    ) -> Launch | None:
        """None if the call is not worth one, or if it would need too large a binding."""
        survey, array = self._survey, self._survey["array"]
        bound = {x for p in survey["passes"] for b in p["bindings"] for x in b.get("arrays", ())}
        fits = all(nbytes.get(name, 0) <= self._device.largest_binding for name in bound)
        if not (fits and evaluate(survey["when"], values)):
            return None

        @lru_cache(maxsize=_MOST_PLANS)
        def plan(*findings: int) -> Launch:
            found = {**values, **dict(zip(survey["findings"], findings, strict=True))}
            if evaluate(survey["holds"], cuts_of(self._manifest, found)):
                return self._prepare_slices(found, scratch, pools, is_surveyed=True)
            try:
                check_preconditions(self._manifest, values, may_survey=False)
            except UnsupportedError as error:
                raise UnsupportedError(f"{error} {_TOO_DENSE}") from None
            return self._prepare_slices(values, scratch, pools)

        own = [x for x in scratch if x.name in bound]
        own.append(Scratch(array["name"], evaluate(bytes_of(array), values), array["role"]))
        grids: list[Any] = [tuple(evaluate(n, values) for n in p["grid"]) for p in survey["passes"]]
        with device_errors("compiling a kernel"):
            pairs = zip(self._survey_passes(), grids, strict=True)
        steps = [(p, grid) for p, grid in pairs if 0 not in grid]
        return partial(self._launch_surveyed, self._packed(values), steps, own, pools, plan)

    def _prepare_slices(
        self,
        values: Mapping[str, Any],
        scratch: list[Scratch],
        pools: _Pools,
        *,
        is_surveyed: bool = False,
    ) -> Launch:
        check_preconditions(self._manifest, values, may_survey=is_surveyed)
        roles = {name: role for name, _, role in scratch}
        roles |= {array["name"]: array["role"] for array in self._manifest["slices"]["arrays"]}
        most, pieces = dict.fromkeys(roles, 0), []
        for part in slices_of(self._manifest, values):
            self._check_fit(part.nbytes | {name: x.size for name, x in part.windows.items()})
            most = {name: max(size, part.nbytes[name]) for name, size in most.items()}
            passes = [(p, part.redirects) for p in self._passes]
            passes += [(p, {}) for p in self._slice_passes]
            pairs = zip(passes, part.grids, strict=True)
            steps = [(p, grid, redirects) for (p, redirects), grid in pairs if 0 not in grid]
            pieces.append(_Piece(self._packed(part.values), part.windows, steps))
        scratch = [Scratch(name, most[name], role) for name, role in roles.items()]
        return partial(self._launch_slices, pieces, scratch, pools)

    def _check_fit(self, nbytes: Mapping[str, int]) -> None:
        device = self._device
        for name, size in nbytes.items():
            if size > device.largest_binding:
                raise UnsupportedError(
                    f"{name} would need a binding of {size} bytes, and {device.name} allows "
                    f"{device.largest_binding}. Page pools and tables are bound whole, as are the "
                    "mask and bias of packed sequences. Make it smaller, or split the call."
                )

    def _launch(
        self,
        params: bytes,
        steps: list[tuple[_Pass, Grid]],
        scratch: list[Scratch],
        pools: _Pools,
        memory: Any,
        handles: Mapping[str, Any],
    ) -> None:
        device = self._device
        with device.launching, device.commands() as encoder:
            buffers = self._buffers(encoder, handles, scratch, pools)
            self._write(params)
            device.dispatch(encoder, [(p.pipeline, p.group(buffers), grid) for p, grid in steps])

    def _launch_surveyed(
        self,
        params: bytes,
        steps: list[tuple[_Pass, Grid]],
        scratch: list[Scratch],
        pools: _Pools,
        plan: Callable[..., Launch],
        memory: Any,
        handles: dict[str, Any],
    ) -> None:
        """Tables may change from one call to the next, so each has a survey of its own."""
        device, (name, nbytes, _) = self._device, scratch[-1]  # That of the findings.
        with device.launching, device_errors("running a kernel"):
            self._launch(params, steps, scratch, pools, memory, handles)
            words = device.handle.queue.read_buffer(device.scratch(name, nbytes), 0, nbytes)
        plan(*(rounded_up(x) for (x,) in struct.iter_unpack("<I", words)))(memory, handles)

    def _launch_slices(
        self,
        pieces: list[_Piece],
        scratch: list[Scratch],
        pools: _Pools,
        memory: Any,
        handles: Mapping[str, Any],
    ) -> None:
        """Each slice is a submission of its own, since that is what a watchdog times."""
        device = self._device
        with device.launching, device_errors("running a kernel"):
            visits = self._visits(pieces, handles)
            with device.commands() as encoder:
                buffers = self._buffers(encoder, handles, scratch, pools)
            buffers |= {(name,): visit.buffer for name, visit in visits.items()}
            for params, windows, steps in pieces:
                for name, visit in visits.items():
                    visit.move_to(windows[name])
                # A visiting window is all that its buffer holds.
                bound = windows | {name: Window(0, windows[name].size) for name in visits}
                self._write(params)
                with device.commands() as encoder:
                    device.dispatch(encoder, [_step(buffers, bound, *step) for step in steps])
            for visit in visits.values():
                visit.move_to(None)

    def _visits(self, pieces: list[_Piece], handles: Mapping[str, Any]) -> dict[str, Visit]:
        return {
            name: Visit(
                self._device.handle.queue,
                array,
                self._device.buffer(max(piece.windows[name].size for piece in pieces)),
                is_written=any(name in p.written for p in self._passes),
            )
            for name, array in handles.items()
            if isinstance(array, HostBuffer)
        }

    def _buffers(
        self, encoder: Any, handles: Mapping[str, Any], scratch: list[Scratch], pools: _Pools
    ) -> _Buffers:
        """Clears the scratch that needs it, and copies arrays that share a binding end to end."""
        buffers: _Buffers = {(name,): x for name, x in handles.items()}
        buffers[()] = self._uniform
        for name, nbytes, role in scratch:
            buffers[name,] = self._device.scratch(name, nbytes)
            if role != "scratch":
                encoder.clear_buffer(buffers[name,])
        for names, sizes in pools.items():
            buffers[names], start = self._device.scratch("tables", sum(sizes)), 0
            for name, size in zip(names, sizes, strict=True):
                encoder.copy_buffer_to_buffer(buffers[name,], 0, buffers[names], start, size)
                start += size
        return buffers

    def _write(self, params: bytes) -> None:
        if params != self._written:
            self._written = b""
            self._device.handle.queue.write_buffer(self._uniform, 0, params)
            self._written = params

    def _packed(self, values: Mapping[str, Any]) -> bytes:
        layout = self._manifest["params"]
        content = bytearray(layout["bytes"])
        for field in layout["fields"]:
            value = values[field["name"]]
            # Strides and bases may wrap, since a kernel's sum of them wraps back into its window.
            code, value = ("<f", value) if field["type"] == "f32" else ("<I", value % 2**32)
            struct.pack_into(code, content, field["offset"], value)
        return bytes(content)


def _step(
    buffers: _Buffers,
    windows: Mapping[str, Window],
    launch: _Pass,
    grid: Grid,
    redirects: Mapping[str, str],
) -> tuple[Any, Any, Grid]:
    buffers = buffers | {(name,): buffers[other,] for name, other in redirects.items()}
    ranges = {
        index: windows[names[0]]
        for index, names in launch.arrays.items()
        if names and names[0] in windows and names[0] not in redirects
    }
    return launch.pipeline, launch.group(buffers, ranges), grid
