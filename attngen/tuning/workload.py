"""Time kernels on random inputs that already live on the device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np

from attngen.api.kernel import BackwardKernel, Kernel
from attngen.api.placing import resident
from attngen.base import checks
from attngen.base.arrays import Array, DeviceArray
from attngen.base.errors import InputError, UnsupportedError
from attngen.dispatch.devices import Site
from attngen.oracle import attention as oracle
from attngen.oracle.backward_samples import backward_call, suited_to
from attngen.oracle.backward_tolerance import GradientSpotCheck
from attngen.oracle.samples import Sample, map_arrays, normal, whole_sample
from attngen.oracle.tolerance import SpotCheck, spots
from attngen.program.schedule import Schedule, Shape
from attngen.runtime.device import Device
from attngen.spec import Spec, value_dim
from attngen.spec.gradients import BackwardForm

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


class Workload(ABC):
    """One call's arrays, for any kernel of the spec."""

    _key_products: int
    _value_products: int

    def __init__(self, spec: Spec, device: Device, sample: Sample) -> None:
        self._spec, self._device, self._sample = spec, device, sample
        self._call = sample.call_for(spec)
        self._arrays, self._options = self._placed(((sample.q, sample.k, sample.v), sample.options))

    @property
    def flops(self) -> int:
        """Two for each column of each matrix product, for each visible pair."""
        spec = self._spec
        columns = self._key_products * spec.head_dim + self._value_products * value_dim(spec)
        return 2 * columns * oracle.visible_pairs(spec, self._call)

    def seconds(self, kernel: Any, repeats: int) -> float:
        call = self._timed_call(kernel)
        call()
        return self._device.seconds(call, repeats)

    def is_right(self, kernel: Any) -> bool:
        """Whether `kernel` agrees with the oracle on some rows."""
        if self._spot_check.expects_nan:
            raise InputError(
                "The oracle itself gives NaN for these inputs, so no kernel can be checked on "
                "them. Pass tables with which no score is NaN or +inf."
            )
        return self._spot_check.passes(self._checked_results(kernel))

    def _placed(self, arrays: Any) -> Any:
        return map_arrays(partial(resident, device=self._device), arrays)

    @cached_property
    @abstractmethod
    def _spot_check(self) -> SpotCheck | GradientSpotCheck: ...

    @abstractmethod
    def _timed_call(self, kernel: Any) -> Callable[[], object]: ...

    @abstractmethod
    def _checked_results(self, kernel: Any) -> Any: ...


class _Forward(Workload):
    _key_products = _value_products = 1

    @cached_property
    def _spot_check(self) -> SpotCheck:
        return SpotCheck(self._spec, self._call)

    @cached_property
    def _out(self) -> DeviceArray:
        return resident(np.zeros(self._call.out_shape, self._sample.q.dtype), self._device)

    def _timed_call(self, kernel: Kernel) -> Callable[[], Any]:
        return partial(kernel, *self._arrays, **self._options, out=self._out)

    def _checked_results(self, kernel: Kernel) -> Any:
        self._out.assign(np.nan)
        return self._timed_call(kernel)().numpy()


class _Backward(Workload):
    """Every row is timed. For the check only a few have a gradient, so the oracle needs no more."""

    _key_products, _value_products = 3, 2

    def __init__(self, spec: Spec, site: Site, sample: Sample, form: BackwardForm) -> None:
        super().__init__(spec, site.device, suited_to(form, sample))
        state = Kernel(spec, site, Schedule()).state(*self._arrays, **self._options)
        self._options["state"], self._wrt = state, form.wrt
        self._spots = spots(spec, self._call)
        dense = {"grad_out": normal(np.random.default_rng(1), self._call.out_shape)}
        dense["grad_out"] = dense["grad_out"].astype(sample.q.dtype)
        if "lse" in spec.takes:
            dense["grad_lse"] = normal(np.random.default_rng(2), self._call.lse_shape)
        self._sparse = {name: np.zeros_like(x) for name, x in dense.items()}
        for name, group in product(dense, self._spots):
            self._by_row(self._sparse[name])[group.place] = self._by_row(dense[name])[group.place]
        self._timed, self._checked = self._placed((dense, self._sparse))

    def _by_row(self, upstream: Array) -> Array:
        if upstream.shape == self._call.lse_shape:
            return upstream.reshape(-1, self._call.heads, self._call.q_len)
        return oracle.as_bhsd(upstream, self._call.layout)

    @cached_property
    def _spot_check(self) -> GradientSpotCheck:
        call = backward_call(self._spec, self._sample, self._sparse, self._wrt)
        return GradientSpotCheck(call, self._spots)

    def _timed_call(self, kernel: BackwardKernel) -> Callable[[], object]:
        return partial(kernel, *self._arrays, **self._timed, **self._options)

    def _checked_results(self, kernel: BackwardKernel) -> dict[str, Array]:
        found = kernel(*self._arrays, **self._checked, **self._options)
        return {name: x.numpy() for name, x in found.items()}


def workload_for(
    spec: Spec,
    site: Site,
    shape: Shape,
    inputs: Mapping[str, Any] | None,
    backward: BackwardForm | None = None,
) -> Workload:
    sample = _sample(spec, shape, inputs)
    if backward:
        return _Backward(spec, site, sample, backward)
    return _Forward(spec, site.device, sample)


def _sample(spec: Spec, shape: Shape, inputs: Mapping[str, Any] | None) -> Sample:
    try:
        # A larger page would move the call into another bucket.
        return whole_sample(spec, shape, inputs=inputs, page_size=min(_PAGE_SIZE, shape.kv_len))
    except (MemoryError, OverflowError) as error:
        raise UnsupportedError(
            f"The arrays of {shape} do not fit in this machine's memory. Choose a smaller shape."
        ) from error
