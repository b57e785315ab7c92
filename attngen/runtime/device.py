"""What each runtime provides."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Protocol

from attngen.base import dtypes
from attngen.base.arrays import Array, View
from attngen.base.errors import UnsupportedError
from attngen.program import Program, Record
from attngen.program.arch import Arch
from attngen.program.formula import Formula, evaluate

Grid = tuple[int, int, int]
Overrides = tuple[tuple[str, int], ...]


class NeedsSlices(UnsupportedError):
    """The call is too large for this program, and one for its sliced form."""


class Memory(Protocol):
    """Allocates and converts arrays for one call, in the order of the stream it runs on."""

    home: str
    overrides: Overrides
    """Those of the device's `values` that differ for this call, as in a green context."""

    def empty(self, shape: tuple[int, ...], dtype: str) -> View: ...

    def zeros(self, shape: tuple[int, ...], dtype: str) -> View: ...

    def allocate(self, shape: tuple[int, ...], dtype: str) -> tuple[Any, Any]:
        """The `data` and `handle` of an empty array, sooner than `empty` gives its view."""

    def view_of(self, data: Any, shape: tuple[int, ...], dtype: str) -> View:
        """Of what `allocate` gave."""

    def upload(self, array: Array) -> View: ...

    def download(self, view: View) -> Array:
        """Of a packed array."""

    def packed_copy(self, view: View, dtype: str) -> View:
        """Integers that do not fit `dtype` saturate."""

    def assign(self, destination: View, source: View) -> None: ...


# Runs the passes, given the memory of the call and each input's and output's `View.handle`.
Launch = Callable[[Any, dict[str, Any]], None]


class Executable(Protocol):
    def wants(self, names: Iterable[str]) -> Any:
        """The formulas that a launch needs, in tuples and dicts. All these names are defined."""

    def prepare(self, numbers: Any) -> Launch:
        """Given their values, do once all that does not depend on where the arrays are."""


class Device(Hashable, Protocol):
    name: str
    driver: str
    arch: Arch
    values: Mapping[str, int]
    """What a manifest's formulas may know of the device."""

    def memory(self, home: str) -> Memory:
        """For a call whose arrays live in `home`, as `first_home` names it.

        Raises the fault that an earlier call has reported, if there is one.
        """

    def write(self, view: View, array: Array) -> None:
        """Overwrite a DeviceArray's memory, in the order of the calls on it."""

    def download(self, view: View) -> Array: ...

    def load(self, program: Program) -> Executable: ...

    def flaw_of(self, program: Program) -> str | None:
        """What the compiler reports that makes `program` not worth timing."""

    def seconds(self, call: Callable[[], object], repeats: int) -> float:
        """The device time of one `call`, with host time kept out."""


def check_preconditions(manifest: Record, values: Mapping[str, Any], *, may_survey: bool) -> None:
    for condition in manifest["preconditions"]:
        waived = condition.get("waived", 0) if may_survey else 0
        if not (evaluate(condition["holds"], values) or evaluate(waived, values)):
            sizes = ", ".join(f"{name} {values[name]}" for name in manifest["sizes"])
            raise UnsupportedError(f"For this kernel, {condition['message']}; found {sizes}.")


def scratch_arrays(manifest: Record) -> list[Record]:
    return [x for x in manifest["arrays"] if x["role"] not in ("input", "output", "updated")]


def bytes_of(array: Record) -> Formula:
    return ["*", *array["shape"], dtypes.itemsize(array["dtype"])]


def device_record(device: Device) -> dict[str, Any]:
    """Its entry in a device file or a report."""
    return {"name": device.name, "driver": device.driver, "arch": device.arch.to_dict()}
