"""Time one kernel on random inputs that already live on the device."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from attngen import oracle
from attngen.api import to_device
from attngen.call import read_call
from attngen.errors import InputError
from attngen.kernel import Kernel
from attngen.runtime import open_device
from attngen.samples import make_sample
from attngen.spec import value_dim
from attngen.verification import verify


@dataclass(frozen=True)
class Timing:
    seconds: float
    flops: int
    """Two for each element of q and of v, for each visible pair."""


def measure(
    kernel: Kernel,
    *,
    batch: int,
    heads: int,
    q_len: int,
    kv_len: int,
    inputs: Mapping[str, Any] | None,
    repeats: int,
) -> Timing | None:
    """None if the kernel fails `verify`."""
    spec = kernel.spec
    kv_heads, rest = divmod(heads, spec.q_heads_per_kv)
    if rest:
        raise InputError(f"heads must be a multiple of {spec.q_heads_per_kv}; found {heads}.")
    if not verify(kernel, inputs=inputs).ok:
        return None
    shape = dict(batch=batch, kv_heads=kv_heads, q_len=q_len, kv_len=kv_len)
    sample = make_sample(spec, **shape, fill="normal", ragged=False, inputs=inputs, seed=0)

    def resident(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: resident(item) for name, item in value.items()}
        if isinstance(value, tuple):
            return tuple(map(resident, value))
        return value if isinstance(value, str | int) else to_device(value, target=kernel.target)

    q, k, v = map(resident, (sample.q, sample.k, sample.v))
    call = partial(kernel, q, k, v, **resident(sample.options))
    seconds = open_device(kernel.target).seconds(partial(call, out=call()), repeats)
    pairs = oracle.visible_pairs(spec, read_call(q, k, v, spec.layout, sample.options))
    return Timing(seconds, 2 * (spec.head_dim + value_dim(spec)) * pairs)
