"""These tests run in the Windows Python that `make test-windows` sets up, beside FXC and DXC."""

import logging
import re

import pytest
import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from tests.windows import dxc

set_instance_extras(backends=["DX12"], dx12_compiler="Fxc")


@pytest.fixture(autouse=True)
def passes():
    """The entry points that the test has compiled. Afterwards, each goes through DXC too.

    Wine's D3D12 runs only FXC's output, so DXC gets the HLSL from wgpu's log.
    """
    entries, shaders = set(), []

    def keep_shaders(record):
        if found := re.match(r'Naga generated shader for "(\w+)".*\n', record.getMessage()):
            entries.add(found[1])
            shaders.append((found.string[found.end() :], found[1]))
        return record.levelno >= logging.WARNING

    wgpu.logger.addFilter(keep_shaders)
    wgpu.logger.setLevel(logging.DEBUG)
    yield entries
    wgpu.logger.removeFilter(keep_shaders)
    assert not [error for shader in shaders if (error := dxc.errors(*shader))]
