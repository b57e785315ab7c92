"""Time kernels on random inputs that already live on the device."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from attngen.api.kernel import Kernel
from attngen.api.placing import resident
from attngen.base import checks
from attngen.base.errors import InputError, UnsupportedError
from attngen.calls.attention import read_call_for
from attngen.oracle import attention as oracle
from attngen.oracle.samples import Sample, make_sample, map_arrays
from attngen.oracle.tolerance import SpotCheck
from attngen.program.schedule import Shape
from attngen.runtime.device import Device
from attngen.spec import Spec, value_dim

_PAGE_SIZE = 16


def read_shape(spec: Spec, shape: object) -> Shape:
    if not isinstance(shape, Mapping):
        raise InputError(
            f"shape must be a dict of {', '.join(Shape._fields)}; found {checks.shown(shape)}."
        )
    checks.known_keys("shape key", shape, Shape._fields)
    sizes = Shape(*(checks.integer(f"shape[{n!r}]", shape.get(n), 1, 2**28) for n in Shape._fields))
    if sizes.heads % spec.q_heads_per_kv:
        raise InputError(f"heads must be a multiple of {spec.q_heads_per_kv}; found {sizes.heads}.")
    return sizes


class Workload:
    """One call's arrays, for any kernel of the spec."""

    def __init__(
        self, spec: Spec, device: Device, shape: Shape, inputs: Mapping[str, Any] | None
    ) -> None:
        sample = _sample(spec, shape, inputs)
        self._spec, self._device = spec, device
        self._call = read_call_for(spec, sample.q, sample.k, sample.v, sample.options)
        out = np.zeros(self._call.out_shape, sample.q.dtype)
        self._arrays, self._options, self._out = map_arrays(
            partial(resident, device=device), ((sample.q, sample.k, sample.v), sample.options, out)
        )

    @property
    def flops(self) -> int:
        """Two for each element of q and of v, for each visible pair."""
        pairs = oracle.visible_pairs(self._spec, self._call)
        return 2 * (self._spec.head_dim + value_dim(self._spec)) * pairs

    def seconds(self, kernel: Kernel, repeats: int) -> float:
        call = partial(kernel, *self._arrays, **self._options, out=self._out)
        call()
        return self._device.seconds(call, repeats)

    def is_right(self, kernel: Kernel) -> bool:
        """Whether `kernel` writes all of the output, and agrees with the oracle on some rows."""
        if self._spot_check.expects_nan:
            raise InputError(
                "The oracle itself gives NaN for these inputs, so no kernel can be checked on "
                "them. Pass tables with which no score is NaN or +inf."
            )
        self._out.assign(np.nan)
        return self._spot_check.passes(
            kernel(*self._arrays, **self._options, out=self._out).numpy()
        )

    @cached_property
    def _spot_check(self) -> SpotCheck:
        return SpotCheck(self._spec, self._call)


def _sample(spec: Spec, shape: Shape, inputs: Mapping[str, Any] | None) -> Sample:
    try:
        return make_sample(
            spec,
            batch=shape.batch,
            kv_heads=shape.heads // spec.q_heads_per_kv,
            q_len=shape.q_len,
            kv_len=shape.kv_len,
            ragged=False,
            inputs=inputs,
            # A larger page would move the call into another bucket.
            page_size=min(_PAGE_SIZE, shape.kv_len),
        )
    except (MemoryError, OverflowError) as error:
        raise UnsupportedError(
            f"The arrays of {shape} do not fit in this machine's memory. Choose a smaller shape."
        ) from error
