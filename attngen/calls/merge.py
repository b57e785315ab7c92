"""Read and check the arguments of `merge_states`."""

from collections.abc import Mapping, Sequence
from typing import Any

from attngen.base import checks, dtypes
from attngen.base.arrays import View, view_of
from attngen.base.errors import InputError
from attngen.calls.array_checks import check_shape, narrowed_view, side_array
from attngen.spec import LAYOUTS


def layout_of(out: View, lse: Any, told: Sequence[str | None]) -> str:
    """`out` and `lse` are the first part's, and `told` is what the caller and the parts say."""
    shape, layouts = out.shape, {checks.one_of("layout", x, LAYOUTS) for x in told if x is not None}
    if len(shape) not in (3, 4) or not shape[-1]:
        raise InputError(f"parts[0].out must have 3 or 4 axes, the last not empty; found {shape}.")
    if len(layouts) > 1:
        raise InputError('The parts must share one layout; found both "bhsd" and "bshd".')
    if layouts:
        return layouts.pop()
    if shape[-3] == shape[-2] > 1:
        raise InputError(f"out has the shape {shape}, which either layout could have. Pass layout.")
    found = view_of("parts[0].lse", lse).shape
    return "bshd" if found == _lse_shape(shape, "bshd") != shape[:-1] else "bhsd"


def read_pair(given: Mapping[str, Any]) -> dict[str, View]:
    """`a` is the first part, or all before `b`, which is part number `index`."""
    arrays = {}
    for side, label in (("a", "parts[0]"), ("b", f"parts[{given['index']}]")):
        arrays[side] = out = view_of(f"{label}.out", given[side])
        lse = side_array(f"{label}.lse", given[f"{side}_lse"], "float32")
        arrays[f"{side}_lse"] = narrowed_view(f"{label}.lse", lse)
        shape = arrays["a"].shape
        check_shape(f"{label}.out", out, shape, "of the first part's")
        check_shape(
            f"{label}.lse", lse, _lse_shape(shape, given["layout"]), "[batch, heads, q_len]"
        )
    if (found := arrays["b"].dtype) != (dtype := dtypes.kernel_dtype(given["dtype"])):
        raise InputError(f"The parts must share one dtype; found {dtype} and {found}.")
    return arrays


def _lse_shape(shape: tuple[int, ...], layout: str) -> tuple[int, ...]:
    return shape[:-1] if layout == "bhsd" else (*shape[:-3], shape[-2], shape[-3])
