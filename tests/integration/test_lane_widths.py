"""The subgroup families on lavapipe set to other subgroup sizes than its usual 8."""

import json
import os
import subprocess
import sys

import pytest

from attngen.runtime import open_device


@pytest.mark.parametrize("lanes", [4, 16])
def test_other_lane_widths(lanes):
    if "llvmpipe" not in open_device("wgsl").name:
        pytest.skip("only lavapipe lets the width be chosen")

    def attngen(command):
        environment = os.environ | {"LP_NATIVE_VECTOR_WIDTH": str(32 * lanes)}
        words = [sys.executable, "-m", "attngen", *command.split(), "--target", "wgsl", "--json"]
        return json.loads(subprocess.check_output(words, env=environment))

    assert attngen("devices")["devices"][0]["arch"]["subgroup_size"] == lanes
    assert attngen("verify --family subgroup --head-dim 128 --causal")["ok"]
    assert attngen("verify --all --only gradients/halves/causal_groups")["ok"]
