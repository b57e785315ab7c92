"""What a sample needs to serve a backward call."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from attngen.base import dtypes
from attngen.base.arrays import Array
from attngen.calls.backward import BackwardCall, read_backward
from attngen.oracle.samples import Sample
from attngen.spec import Spec
from attngen.spec.gradients import BackwardForm


def upstream_for(spec: Spec, out: Array, lse: Array) -> dict[str, Array]:
    """Random gradients of the results, with NaN in the rows that are padding or see no key."""

    def normal(shape: tuple[int, ...], seed: int, dtype: str) -> Array:
        values = np.random.default_rng([seed, *shape]).standard_normal(shape)
        return values.astype(dtypes.numpy_dtype(dtype))

    is_empty, grad_out = lse == -np.inf, normal(out.shape, 3, spec.dtype)
    grad_out[is_empty if spec.layout == "bhsd" else is_empty.swapaxes(-1, -2)] = np.nan
    if "lse" not in spec.takes:
        return {"grad_out": grad_out}
    grad_lse = np.where(is_empty, np.nan, normal(lse.shape, 0, "float32"))
    return {"grad_out": grad_out, "grad_lse": grad_lse}


def backward_call(
    spec: Spec, sample: Sample, upstream: dict[str, Array], wrt: Iterable[str]
) -> BackwardCall:
    given = sample.options | upstream | dict(q=sample.q, k=sample.k, v=sample.v)
    return read_backward(spec, sample.call_for(spec), given, wrt)


def suited_to(form: BackwardForm, sample: Sample) -> Sample:
    """A sample's batch shares its bias, and such a one has no deterministic gradient."""
    if not (form.deterministic and "bias" in form.wrt and "bias" in sample.options):
        return sample
    bias = np.repeat(sample.options["bias"], len(sample.q), axis=0)
    return replace(sample, options=sample.options | {"bias": bias})
