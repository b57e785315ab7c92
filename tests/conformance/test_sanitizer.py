"""Each CUDA family and pass under compute-sanitizer, which runs this module as its program."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import attngen as ag
from attngen.compiler.families import BACKWARD_FAMILIES
from attngen.compiler.programs.backward import build_backward_program
from attngen.conformance.asserts import assert_sample
from attngen.conformance.gradient_checks import assert_gradients
from attngen.conformance.specs import ALL, table_alibi
from attngen.conformance.subject import SUBJECTS, Refused
from attngen.conformance.tasks import select
from attngen.oracle.samples import make_sample
from attngen.program.arch import PRESETS
from tests.support.backends import require

VARIANTS = {
    "causal with lengths": {},
    "packed rope with everything": dict(k_rotation="prepass"),
    "packed queries on pages": {},
    "paged window with rope": {},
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
    "custom/bias_of_16_bits/float16",
    "custom/key_padding_of_a_few_tiles/False",
    "caches/a_mixed_batch/int8_by_token",
    "block_lists/lists_of_any_shape_and_content/short",
]
NEEDS = {name: x.needs for name, x in SUBJECTS.items() if x.target == "cuda"}
NEEDS |= {x.name: x.needs for x in BACKWARD_FAMILIES if x.target == "cuda"}
# The arch that makes each backward family the default.
BACKWARD = {"backward_wgmma": "sm_90", "backward_mma": "sm_80", "backward_general": "sm_75"}
GRADIENTS = dict(ALL["packed rope"], q_heads_per_kv=2, dropout=0.1, dtype="float16", head_dim=80)
GRADIENTS |= dict(takes=(*GRADIENTS["takes"], "mask"))
GRADIENTS |= dict(score_mod=table_alibi, inputs={"slopes": ag.Input("float32", 1)})


def run_gradients(family):
    """Every pass of both forms, with each stage used twice."""
    kernel = ag.compile(ag.Spec(**GRADIENTS), target="cuda", arch=BACKWARD[family])
    program = build_backward_program(kernel.spec, PRESETS[BACKWARD[family]])
    assert program.manifest["schedule"]["family"] == family
    sample = make_sample(kernel.spec, q_len=400, kv_len=400, kv_heads=1)
    assert_gradients(SUBJECTS["cuda"], kernel, sample)


def run_sample(subject):
    if subject.family:
        run_variants(subject)
    for task in select([subject], CASES, 0):
        with contextlib.suppress(Refused):
            task.run()


def run_variants(subject):
    kernels = []
    for name, knobs in VARIANTS.items():
        # Some families take no narrow values.
        fields = ALL[name] | ({"v_head_dim": 128} if subject.head_dim == 128 else {})
        with contextlib.suppress(Refused):
            if subject.takes(subject.spec(**fields), **knobs):
                kernels.append(subject.compile(knobs, **fields))
    if "cu_seqlens_q" not in subject.family.accepts:
        fields = ALL["rope with two lists"] | dict(takes=("mask",))
        kernels.append(subject.compile(dict(k_rotation="prepass"), **fields))
    assert {each["entry"] for k in kernels for each in k.program.manifest["passes"]} >= PASSES
    for kernel in kernels:
        tile_q, tile_kv = kernel.schedule.tile_q, kernel.schedule.tile_kv
        # Every pipeline stage is used twice, and decoding spans several blocks.
        q_len, kv_len = (2, 4200) if subject.decodes else (tile_q + 1, 4 * tile_kv + 1)
        assert_sample(kernel, q_len=q_len, kv_len=kv_len, kv_heads=1)


@pytest.mark.wide
@pytest.mark.parametrize("tool", ["racecheck", "memcheck"])
@pytest.mark.parametrize("name", NEEDS)
def test_the_sanitizer_finds_nothing(name, tool):
    require("cuda", NEEDS[name])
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
    run_gradients(name) if (name := sys.argv[1]) in BACKWARD else run_sample(SUBJECTS[name])
    print("the sample is right")
