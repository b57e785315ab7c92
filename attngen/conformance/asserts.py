"""What cases are written with. None of it is an `assert` statement, which `python -O` drops."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from attngen.api.attending import describe
from attngen.api.kernel import Kernel
from attngen.api.verify import check_sample, verify
from attngen.base import dtypes
from attngen.base.arrays import Array
from attngen.base.errors import InputError
from attngen.conformance.subject import Subject
from attngen.oracle.samples import make_sample
from attngen.oracle.tolerance import expect


def normal(*shape: int, dtype: str = "float32", seed: int = 0) -> Array:
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return values.astype(dtypes.numpy_dtype(dtype))


def qkv(*shape: int, dtype: str = "float32", keys: tuple[int, ...] = ()) -> list[Array]:
    """`keys` has the leading sizes of k and v, if they differ from those of q."""
    kv_shape = (*keys, *shape[len(keys) :])
    shapes = (shape, kv_shape, kv_shape)
    return [normal(*sizes, dtype=dtype, seed=seed) for seed, sizes in enumerate(shapes)]


def assert_that(condition: object, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


def assert_close(out: Any, q: Any, k: Any, v: Any, **options: Any) -> None:
    """Beside those of the call, `options` may hold the `lse` that was found, and `tight`."""
    lse, tight = options.pop("lse", None), options.pop("tight", True)
    share = expect(*describe(q, k, v, options), tight=tight).share_used(np.asarray(out), lse)
    assert_that(share <= 1, f"the error is {share:.3g} times the tolerance")


def assert_verified(kernel: Kernel, **options: Any) -> None:
    failed = [str(check) for check in verify(kernel, **options).checks if not check.ok]
    assert_that(not failed, "\n".join([str(kernel.schedule), *failed]))


def assert_sample(kernel: Kernel, options: dict[str, Any] | None = None, **shape: Any) -> None:
    sample = make_sample(kernel.spec, **shape)
    sample.options.update(options or {})
    check = check_sample(kernel, sample, f"{sample.q.shape} on {sample.k.shape}")
    assert_that(check.ok, f"{kernel.schedule}\n{check}")


@contextlib.contextmanager
def assert_refused(message: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        assert_that(re.search(message, str(error)), f"refused for another reason: {error}")
    else:
        raise AssertionError(f"no error said {message!r}")


def assert_reported(subject: Subject, message: str) -> contextlib.AbstractContextManager[None]:
    """Around a call on wrong values that only the device has. WGSL kernels can only clamp them."""
    return assert_refused(message) if subject.target == "cuda" else contextlib.nullcontext()
