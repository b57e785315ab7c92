"""The kernel families as test subjects, and the comparison with the oracle."""

import os
from dataclasses import dataclass, replace

import numpy as np
import pytest

import attngen as ag
from attngen import dtypes
from attngen.api import describe
from attngen.families import FAMILIES
from attngen.runtime import open_device
from attngen.samples import make_sample
from attngen.tolerance import expect
from attngen.verification import check_sample


@dataclass(frozen=True)
class Backend:
    target: str
    family: str
    needs: tuple
    decodes: bool

    @property
    def tensor_cores(self):
        return self.family.endswith("mma")

    @property
    def dtype(self):
        """The most precise type that the family takes."""
        return "float16" if self.tensor_cores else "float32"

    def placement(self, **schedule):
        arch = "portable" if self.family.endswith("tiled") else None
        return dict(
            target=self.target, arch=arch, schedule=ag.Schedule(family=self.family, **schedule)
        )

    def compile(self, schedule=None, **fields):
        spec = ag.Spec(**{"dtype": self.dtype, "head_dim": 16} | fields)
        dims = (spec.head_dim, spec.v_head_dim)
        if self.tensor_cores and (spec.dtype == "float32" or any(d % 8 or d > 256 for d in dims)):
            pytest.skip("left to the general family")
        if self.family == "turing_mma" and spec.dtype == "bfloat16":
            spec = replace(spec, dtype="float16")
        inline = (schedule or {}).get("k_rotation") == "inline"
        if self.family == "wgmma" and (inline or "page_table" in spec.takes):
            pytest.skip("left to the mma family")
        return ag.compile(spec, **self.placement(**schedule or {}))

    def attention(self, q, k, v, **options):
        if self.family == "wgmma" and "page_table" in options:
            pytest.skip("left to the mma family")
        if self.family == "turing_mma" and "bfloat16" in str(q.dtype):
            pytest.skip("left to the general family")
        return ag.attention(q, k, v, **options, **self.placement())


BACKENDS = [Backend(f.target, f.name, f.needs, f.decodes) for f in FAMILIES]


def require(target, features=()):
    """Skip without CUDA, unless ATTNGEN_TEST_CUDA promises it. WGSL must always work."""
    try:
        offered = open_device(target).arch.features
    except ag.DeviceError:
        if target == "wgsl" or os.environ.get("ATTNGEN_TEST_CUDA"):
            raise
        pytest.skip("no CUDA device")
    if not set(features) <= set(offered):
        pytest.skip(f"the device lacks {features}")


def normal(*shape, dtype="float32", seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return values.astype(dtypes.numpy_dtype(dtype))


def qkv(*shape, dtype="float32"):
    return [normal(*shape, dtype=dtype, seed=seed) for seed in range(3)]


def assert_close(out, q, k, v, *, lse=None, tight=True, **options):
    share = expect(*describe(q, k, v, options), tight=tight).share_used(np.asarray(out), lse)
    assert share <= 1, f"the error is {share:.3g} times the tolerance"


def assert_verified(kernel, **options):
    report = ag.verify(kernel, **options)
    assert report.ok, f"{kernel}\n{report}"


def assert_sample(kernel, options=None, **shape):
    sample = make_sample(kernel.spec, **shape)
    sample.options.update(options or {})
    check = check_sample(kernel, sample)
    assert check.ok, f"{kernel}, {shape}: {check}"
