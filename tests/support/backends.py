"""What a test needs of the machine, and the comparison with the oracle."""

import os

import pytest

import attngen as ag
from attngen.conformance.asserts import assert_close, assert_sample, assert_verified, normal, qkv
from attngen.conformance.subject import SUBJECTS
from attngen.conformance.tasks import obstacle
from attngen.runtime import open_device

__all__ = [
    "assert_close",
    "assert_sample",
    "assert_verified",
    "normal",
    "qkv",
    "require",
    "require_subject",
]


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


def require_subject(name):
    """A family, such as "wgsl-tiled", or a whole target. Skips where it cannot run."""
    subject = SUBJECTS[name]
    require(subject.target)
    if reason := obstacle(subject):
        pytest.skip(reason)
    return subject
