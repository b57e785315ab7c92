"""Follow a manifest's "slices": the pieces in which a large call runs. See docs/manifest.md."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from attngen.base import dtypes
from attngen.program import Record
from attngen.program.formula import evaluate
from attngen.runtime.device import Grid

# WebGPU's default for where a binding may start. No device asks for more.
_OFFSET_ALIGNMENT = 256


class Window(NamedTuple):
    """The bytes of an array that a binding holds."""

    offset: int
    size: int


class Slice(NamedTuple):
    values: Mapping[str, Any]
    nbytes: dict[str, int]
    """Of every array, the scratch that this slice needs included."""
    windows: dict[str, Window]
    redirects: dict[str, str]
    grids: list[Grid]
    """Of the program's passes, then of those that slices add."""


def padded(nbytes: int) -> int:
    """The size of the buffer for an array."""
    return max(nbytes + -nbytes % 16, 16)


def array_bytes(arrays: list[Record], values: Mapping[str, Any]) -> dict[str, int]:
    """From each array's first element to its last."""
    return {x["name"]: _span(x, values) * dtypes.itemsize(x["dtype"]) for x in arrays}


def _span(array: Record, values: Mapping[str, Any]) -> int:
    shape: list[int] = [evaluate(size, values) for size in array["shape"]]
    if "strides" not in array or 0 in shape:
        return math.prod(shape)
    strides: list[int] = [evaluate(stride, values) for stride in array["strides"]]
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def needs_slices(manifest: Record, values: Mapping[str, Any], nbytes: Mapping[str, int]) -> bool:
    work = evaluate(manifest.get("slices", manifest).get("work", 0), values)
    return bool(max(nbytes.values()) > values["max_binding_bytes"] or work > values["max_work"])


def rounded_up(finding: int) -> int:
    """By at most a quarter, so that similar tables share their slices."""
    return finding + -finding % (1 << max(finding.bit_length() - 3, 0))


def cuts_of(manifest: Record, given: Mapping[str, Any]) -> dict[str, Any]:
    whole = dict(given)
    for name, formula in manifest["slices"]["derived"].items():
        whole[name] = evaluate(formula, whole)
    return whole


def slices_of(manifest: Record, given: Mapping[str, Any]) -> Iterator[Slice]:
    slices, whole = manifest["slices"], cuts_of(manifest, given)
    each = slices["each"]
    formulas = each | {name: x for name, x in manifest["derived"].items() if name not in each}
    arrays, passes = (manifest[key] + slices[key] for key in ("arrays", "passes"))
    itemsizes = {x["name"]: dtypes.itemsize(x["dtype"]) for x in arrays}
    for number in range(evaluate(slices["count"], whole)):
        values = whole | {"slice": number}
        for name, formula in formulas.items():
            values[name] = evaluate(formula, values)
        nbytes, windows = array_bytes(arrays, values), {}
        for name, window in slices["windows"].items():
            start, length = (
                evaluate(window[x], values) * itemsizes[name] for x in ("first", "count")
            )
            offset = start - start % _OFFSET_ALIGNMENT
            windows[name] = Window(offset, padded(min(start + length, nbytes[name])) - offset)
            values[f"{name}_base"] = offset // itemsizes[name]
        redirects = {
            x["array"]: x["to"] for x in slices["redirects"] if evaluate(x["when"], values)
        }
        grids: list[Any] = [tuple(evaluate(n, values) for n in p["grid"]) for p in passes]
        yield Slice(values, nbytes, windows, redirects, grids)
