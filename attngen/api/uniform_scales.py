"""A scale that is a number reaches a kernel as a parameter, times an array that holds 1."""

from functools import cache

import numpy as np

from attngen.base.arrays import View
from attngen.calls.call import Call
from attngen.dispatch.run import Job
from attngen.runtime.device import Device
from attngen.spec.operands import SCALES


def scale_factors(call: Call) -> dict[str, float]:
    return {f"{name}_factor": number for name, number in call.uniform_scales.items()}


def unit_scales(job: Job, device: Device) -> dict[str, View]:
    return {name: _one(device) for name in SCALES if f"{name}_factor" in job.values}


@cache
def _one(device: Device) -> View:
    """Kept for good, since a CUDA graph may refer to it."""
    view = device.memory("ours").empty((), "float32")
    device.write(view, np.ones((), np.float32))
    view.owner = device
    return view
