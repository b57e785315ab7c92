"""A sample as a host takes it: packed arrays under the manifest's names, and sizes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from attngen.base import dtypes
from attngen.base.arrays import Array, host_view, to_host
from attngen.calls.against_spec import check_call, check_values
from attngen.calls.call import Call
from attngen.hosts.arrays import callers_arrays
from attngen.oracle.samples import Sample
from attngen.program import Record
from attngen.spec import Spec


@dataclass(frozen=True)
class HostCall:
    call: Call
    inputs: dict[str, Array]
    outputs: dict[str, Array]
    """Filled with NaN, so that an element which is never written shows."""
    sizes: dict[str, Any]


def host_call(spec: Spec, manifest: Record, sample: Sample) -> HostCall:
    call = sample.call_for(spec)
    if "q_offset" in spec.takes and isinstance(call.q_offset, int):
        # For such a spec, a host takes nothing but the array.
        call.arrays["q_offset"] = host_view(np.full(call.batch, call.q_offset, np.int32))
        call.q_offset = "array"
    check_call(spec, call)
    check_values(spec, call)
    sizes = {name: getattr(call, name) for name in manifest["sizes"]}
    given = {name: to_host(view) for name, view in call.arrays.items()}
    if "q_offset" in manifest["options"]:
        sizes["q_offset"] = call.q_offset
    shapes = {"out": call.out_shape, "lse": call.lse_shape}
    inputs, outputs = {}, {}
    for array in callers_arrays(manifest):
        name, dtype = array["name"], dtypes.numpy_dtype(array["dtype"])
        if array["role"] == "input":
            inputs[name] = np.asarray(given[name], dtype, order="C")
        else:
            outputs[name] = np.full(shapes[name], np.nan, dtype)
    return HostCall(call, inputs, outputs, sizes)
