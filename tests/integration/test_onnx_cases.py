"""The Attention node cases of the `onnx` package, each as one call."""

import warnings

import numpy as np
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.helper import get_attribute_value

import attngen as ag
from tests.support.backends import assert_close

with warnings.catch_warnings(action="ignore"):
    CASES = [
        case
        for case in collect_testcases("Attention")
        if [node.op_type for node in case.model.graph.node] == ["Attention"]
    ]


def with_heads(x, heads):
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).transpose(0, 2, 1, 3)


def as_call(case):
    node = case.model.graph.node[0]
    settings = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
    given = dict(zip(filter(None, node.input), case.data_sets[0][0], strict=True))
    q = with_heads(given["Q"], settings.get("q_num_heads"))
    k, v = (with_heads(given[name], settings.get("kv_num_heads")) for name in "KV")
    sides = [settings.get(f"{side}_window_size", -1) for side in ("left", "right")]
    options = dict(
        causal=bool(settings.get("is_causal")),
        scale=settings.get("scale"),
        softcap=settings.get("softcap") or None,
        window=[None if size < 0 else size for size in sides],
        kv_lens=given.get("nonpad_kv_seqlen"),
        q_offset="end" if "nonpad_kv_seqlen" in given else 0,
    )
    if "past_key" in given:
        options["q_offset"] = given["past_key"].shape[2]
        k, v = (
            np.concatenate([given["past_key"], k], 2),
            np.concatenate([given["past_value"], v], 2),
        )
    if (mask := given.get("attn_mask")) is not None:
        # ONNX hides the keys that a short mask leaves out.
        name, hidden = ("mask", False) if mask.dtype == bool else ("bias", -np.inf)
        options[name] = np.full((*mask.shape[:-1], k.shape[2]), hidden, mask.dtype)
        options[name][..., : mask.shape[-1]] = mask
    return (q, k, v), options


def test_no_case_is_left_out():
    assert len(CASES) >= 93


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name.removeprefix("test_attention_"))
def test_case(case, target):
    arrays, options = as_call(case)
    wanted, out = case.data_sets[0][1][0], ag.attention(*arrays, **options, target=target)
    wanted = with_heads(wanted, out.shape[1])
    assert (out.dtype, out.shape) == (wanted.dtype, wanted.shape)
    assert_close(out, *arrays, **options, tight=False)
    if wanted.dtype == np.float32:
        np.testing.assert_allclose(out, wanted, case.rtol, case.atol)
    else:
        # These Y are computed in 16 bits, so even the exact answer can miss the case's own rtol.
        assert_close(wanted, *arrays, **options, tight=False)
