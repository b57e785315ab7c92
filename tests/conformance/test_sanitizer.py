"""Each CUDA family and pass under compute-sanitizer, which runs this module as its program."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from attngen.conformance.asserts import assert_sample
from attngen.conformance.specs import ALL
from attngen.conformance.subject import SUBJECTS, Refused
from attngen.conformance.tasks import select
from tests.support.backends import require

VARIANTS = {
    "causal with lengths": {},
    "packed rope with everything": dict(k_rotation="prepass"),
    "packed queries on pages": {},
    "interleaved rope": dict(k_rotation="inline"),
}
PASSES = {"attention", "summarise_mask", "choose_rope_list", "rotate_keys"}
CASES = [
    "memory/bad_lengths_on_the_device",
    "memory/bad_sequence_offsets_on_the_device",
    "memory/odd_count_of_16_bit_elements/float16",
    "paged/bad_pages_on_the_device",
    "kv_cache/append_writes_its_slots_and_no_others",
    "kv_cache/tokens_with_no_valid_slot_go_nowhere",
    "faults/garbage_in_keys_that_no_query_sees/mask",
    "faults/garbage_in_keys_that_no_query_sees/band",
    "kv_cache/merging_plain_pairs",
]


def run_sample(subject):
    if subject.family:
        run_variants(subject)
    for task in select([subject], CASES, 0):
        with contextlib.suppress(Refused):
            task.run()


def run_variants(subject):
    kernels = []
    for name, knobs in VARIANTS.items():
        with contextlib.suppress(Refused):
            if subject.takes(subject.spec(**ALL[name]), **knobs):
                kernels.append(subject.compile(knobs, **ALL[name]))
    assert {each["entry"] for k in kernels for each in k.program.manifest["passes"]} >= PASSES
    for kernel in kernels:
        tile_q, tile_kv = kernel.schedule.tile_q, kernel.schedule.tile_kv
        # Every pipeline stage is used twice, and decoding spans several blocks.
        q_len, kv_len = (2, 4200) if subject.decodes else (tile_q + 1, 4 * tile_kv + 1)
        assert_sample(kernel, q_len=q_len, kv_len=kv_len, kv_heads=1)


@pytest.mark.wide
@pytest.mark.parametrize("tool", ["racecheck", "memcheck"])
@pytest.mark.parametrize("name", [name for name, s in SUBJECTS.items() if s.target == "cuda"])
def test_the_sanitizer_finds_nothing(name, tool):
    require("cuda", SUBJECTS[name].needs)
    folders = os.pathsep.join([os.environ["PATH"], "/usr/local/cuda/bin"])
    if not (sanitizer := shutil.which("compute-sanitizer", path=folders)):
        pytest.skip("compute-sanitizer is not on PATH")
    # cuda-bindings probes the driver for symbols that it may lack, which counts as an API error.
    flags = ["--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]
    command = [sanitizer, *flags, "--print-limit", "5", sys.executable, "-m", __name__, name]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]
    assert "the sample is right" in result.stdout


if __name__ == "__main__":
    import cupy

    # In the pool's large blocks, an access past an array's end would be to valid memory.
    cupy.cuda.set_allocator(None)
    run_sample(SUBJECTS[sys.argv[1]])
    print("the sample is right")
