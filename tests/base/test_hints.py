"""Following an error's advice never changes what is computed."""

import numpy as np
import pytest

import attngen as ag
from attngen.api.keywords import AttentionOptions
from attngen.base import foreign_names
from tests.support.commands import attngen

Q = np.zeros((1, 2, 8), np.float32)


def refusal(function, *args, **keywords):
    with pytest.raises(ag.Error) as caught:
        function(*args, **keywords)
    return str(caught.value)


@pytest.mark.parametrize(
    ("theirs", "advice"),
    [
        ("softmax_scale", "Its equivalent is 'scale'."),
        ("scaling", "Its equivalent is 'scale'."),
        ("is_causal", "set q_offset to 0"),
        ("attn_mask", "An additive mask is a bias"),
        ("key_padding_mask", "~key_padding_mask[:, None, None, :]"),
        ("block_mask", "Its equivalent is 'mask_mod'."),
        ("window_size", "not -1"),
        ("sliding_window", "(W-1, 0)"),
        ("key_value_seq_lengths", "Its equivalent is 'kv_lens'."),
        ("cu_seqlens_k", "Its equivalent is 'cu_seqlens_kv'."),
        ("alibi_slopes", "variants.alibi"),
        ("dropout_p", "'dropout'"),
        ("k_offset", "The choices are"),
        ("softmax_precision", "The choices are"),
    ],
)
def test_another_librarys_keyword(theirs, advice):
    message = refusal(ag.attention, Q, Q, Q, **{theirs: 1})
    assert advice in message
    assert "Did you mean" not in message


def test_equivalents_are_ours_and_their_names_are_not():
    ours = {*AttentionOptions.__annotations__, *vars(ag.Spec())}
    assert {name for name, _ in foreign_names.KEYS.values()} <= ours | {None}
    assert ours.isdisjoint(foreign_names.KEYS)


def test_specs_kernels_files_and_flags_give_the_same_advice():
    kernel = ag.compile(ag.Spec(head_dim=8), target="wgsl")
    for message in (
        refusal(ag.Spec, softmax_scale=1),
        refusal(kernel, Q, Q, Q, softmax_scale=1),
        refusal(ag.Spec.from_json, '{"softmax_scale": 1}'),
    ):
        assert message.endswith("'softmax_scale'. Its equivalent is 'scale'.")
    assert "'causal', which is a field of the Spec" in refusal(kernel, Q, Q, Q, is_causal=True)
    assert "'mask', which is given with" in refusal(ag.Spec, attn_mask=True)
    assert attngen("emit --softmax-scale 1", 2).stderr.endswith("Its equivalent is --scale.\n")
    assert attngen("emit --casual", 2).stderr.endswith("Did you mean --causal?\n")
    assert attngen("emit --head_dim=8", 2).stderr.endswith("Did you mean --head-dim?\n")


@pytest.mark.parametrize("name", ["gpt_neo", "opt", "gemma3n", "olmo", "glm4v", "umt5", "mllama"])
def test_no_guess_for_a_real_model_type(name):
    assert "Did you mean" not in refusal(ag.from_config, {"model_type": name})


@pytest.mark.parametrize("name", ["mrope", "llama4", "deepseek_yarn", "xdrope"])
def test_no_guess_for_a_real_rope_type(name):
    config = {"model_type": "llama", "rope_scaling": {"rope_type": name}}
    assert "Did you mean" not in refusal(ag.from_config, config)


@pytest.mark.parametrize(
    "flags",
    [
        *(f"--dtype {name}" for name in ("float64", "float8", "tfloat32", "float8_e4m3fn")),
        *(f"--arch {name}" for name in ("sm_61", "sm_90x", "gfx90a")),
        *(f"--layout {name}" for name in ("sbhd", "bhds", "bsd")),
        *(f"--target {name}" for name in ("glsl", "hlsl", "cpu")),
        "--rope half --rope-rotate k",
        "--rope half --rope-scaling llama4",
        "--q-head-dim 8",
    ],
)
def test_no_guess_for_another_real_value(flags):
    assert "Did you mean" not in attngen(f"emit {flags}", 2).stderr


@pytest.mark.parametrize(
    ("flags", "ours"),
    [("--dtype fp16", "float16"), ("--rope neox", "half"), ("--layout BTNH", "bshd")],
)
def test_a_synonym_is_translated(flags, ours):
    assert f"Did you mean '{ours}'?" in attngen(f"emit {flags}", 2).stderr
