"""The package's conformance cases and random draws, which `attngen verify --all` runs too."""

import json
import os
from fnmatch import fnmatchcase

import pytest

from attngen.conformance.specs import ROTARY
from attngen.conformance.subject import SUBJECTS, Refused
from attngen.conformance.tasks import select
from tests.conformance import refusals
from tests.support.backends import require_subject

PINNED = json.loads(refusals.PINNED.read_text())
DRAWS_PER_FAMILY = 3
# The WGSL families share their loaders, so one tries every cache, and one for prefill a few.
CACHE_CASES = {
    "wgsl-decode_subgroup": "",
    "wgsl-tiled": ("q4_0", "int8_with_gaps", "odd_int8", "latent", "for_float32"),
}
# Too long to repeat for each WGSL family on a CPU driver.
SWEEPS = ("built_in/more_head_sizes", "built_in/few_rows", "custom/random_functions")
HAS_GPU = bool(os.environ.get("ATTNGEN_TEST_CUDA"))
WIDE = [
    "block_lists/gradients/*",
    "block_lists/variant/[pw]*",
    "block_lists/variant/one*",
    "built_in/dropout*",
    "built_in/more_head_sizes/*",
    "built_in/splits_*",
    "caches/[abls]*",
    "caches/every_byte/*/float16",
    "caches/variant/[!q]*",
    "caches/variant/q8_0",
    "custom/bias_of_*/bfloat16",
    "custom/key_padding_*",
    "custom/random_functions/[3-9]",
    "custom/random_functions/??",
    "gradients/drawn/*",
    "gradients/empty_calls/float16",
    "gradients/[hk]*",
    "gradients/rows_*",
    "gradients/variant/[op]*",
    "key_blocks/each_way*",
    "key_blocks/gradients/*",
    "key_blocks/pages_that*",
    "key_blocks/variant/[dop]*",
    "paged/chunks_among_decodes/[gw]*",
    "paged/many_short_sequences/1",
    "paged/groups_and_speculative_queries/1?*",
    "*/packed_rope_with_everything",
    "custom/variant/packed_with_everything",
    "custom/variant/float16_bias",
    "rope/variant/rope_[aio]*",
    "rope/keys_rotated_inline/rope_at_*",
    "gradients/variant/everything",
    "schedules/tile_sizes",
    "summaries/long_sequences/[abd]*",
    "word_lists/*",
    "schedules/a_shared_bias_*",
    "schedules/many_short_*",
    "schedules/several_tiles_*",
    "block_lists/variant/short*",
    "block_lists/lists_*/short",
    "schedules/padding_rows_*/mask",
    "schedules/each_value_*",
    "schedules/repeats_are_bit_equal/every_pass",
    *(
        f"rope/keys_rotated_inline/{name.replace(' ', '_')}"
        for index, name in enumerate(ROTARY)
        if index % 3 != 2
    ),
]


def parameters():
    """Compiling for a CPU driver is slow, so `make test` runs a case on one WGSL family, in turns.

    The others get it in `make test-wide`.
    """
    families = [subject for subject in SUBJECTS.values() if subject.family]
    # Those that every adapter with subgroups offers.
    in_turn = [s.name for s in families if s.target == "wgsl" and set(s.needs) <= {"subgroups"}]
    turns = {}
    for task in select(list(SUBJECTS.values()), (), DRAWS_PER_FAMILY * len(families)):
        subject = SUBJECTS[task.subject]
        wide = any(fnmatchcase(task.case, pattern) for pattern in WIDE)
        if task.seed is not None:
            wide = task.seed > 0 or (subject.target == "wgsl" and subject.needs != ("subgroups",))
        elif subject.family and subject.target == "wgsl":
            if not task.case.startswith("caches/"):
                turn = turns.setdefault(task.case, len(turns))
                has_turn = subject.name == in_turn[turn % len(in_turn)]
                if task.case.startswith(SWEEPS) and not (has_turn or HAS_GPU):
                    continue
                wide |= not has_turn
            elif not task.case.endswith(CACHE_CASES.get(subject.name, ())):
                continue
        yield pytest.param(task, id=f"{task.subject}-{task.case}", marks=[pytest.mark.wide] * wide)


@pytest.mark.parametrize("task", list(parameters()))
def test_case(task):
    require_subject(task.subject)
    print(task.command)
    try:
        task.run()
    except Refused:
        # Otherwise a family that came to refuse too much would pass by skipping.
        assert task.case in PINNED[task.subject]["refuses"]
        pytest.skip("left to another family")


@pytest.mark.parametrize("family", refusals.FAMILIES)
def test_a_family_refuses_only_what_it_did(family):
    assert refusals.limits_of(family) == PINNED[family], refusals.__doc__
