"""Conformance cases on SwiftShader, Chromium's CPU driver, through wgpu.

It has 4 lanes and no shader-f16, and its sin, tanh and exp have flaws that lavapipe's lack. It also
compiles slowly, so each family gets the cases that bear on those, and a share of the rest.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EVERY_FAMILY = ["faults/nan_in_a_visible_key_is_not_hidden", "faults/softcap_of_large_scores"]
SHARES = {
    "tiled": [
        "custom/sines_of_any_size",
        "faults/lowest_float_as_a_bias",
        "rope/far_positions_are_as_exact_as_near_ones",
    ],
    "subgroup": [
        "faults/huge_scores",
        "faults/long_loops_are_not_cut_short",
        "faults/garbage_past_the_lengths",
        "faults/scores_that_keep_growing",
        "custom/a_nan_key_*",
    ],
    "decode_tiled": [
        "custom/random_functions/0",
        "faults/row_with_no_key",
        "faults/float16_scores_do_not_overflow",
    ],
    "decode_subgroup": [
        "custom/extreme_literals_and_negative_division",
        "faults/garbage_in_a_part_filled_page",
        "faults/only_the_last_key_is_visible",
        "schedules/repeats_are_bit_equal/causal",
    ],
}


def driver_file():
    browser = os.environ.get("ATTNGEN_TEST_BROWSER") or "chromium"
    folders = [Path(shutil.which(browser) or browser).resolve().parent]
    folders += map(Path, ("/usr/lib/chromium", "/usr/lib/chromium-browser", "/opt/google/chrome"))
    found = [path for folder in folders for path in folder.glob("vk_swiftshader_icd.json")]
    assert found, "Install chromium, or name a browser in ATTNGEN_TEST_BROWSER."
    return str(found[0])


def assert_conforms(flags, cases):
    command = [sys.executable, "-m", "attngen", "verify", "--all", "--target", "wgsl", "--json"]
    command += ["--jobs", "1", *flags, *(f"--only={case}" for case in cases)]
    environment = dict(VK_DRIVER_FILES=driver_file(), ATTNGEN_ADAPTER="SwiftShader")
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert "SwiftShader" in report["devices"][0]["name"]
    (counts,) = report["families"].values()
    assert counts["passed"] >= len(cases)


@pytest.mark.parametrize("family", SHARES)
def test_family(family):
    assert_conforms(["--family", family], EVERY_FAMILY + SHARES[family])


def test_appending_and_merging():
    assert_conforms([], ["kv_cache/append_writes_*", "kv_cache/merging_*"])
