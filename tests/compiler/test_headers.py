"""A WGSL kernel's opening comment is enough to launch it, with automatic layouts."""

import numpy as np
import pytest

import attngen as ag
from attngen.compiler.programs.append import build_append_program
from attngen.compiler.programs.merge import build_merge_program
from attngen.conformance import specs
from attngen.oracle.samples import make_sample
from attngen.program.arch import PORTABLE
from attngen.runtime import open_device
from tests.support.backends import assert_close, normal, qkv
from tests.support.header_host import launch

# Each with a word that its header must have, or the case would not test what it is here for.
QUICK = [
    ("sliding window", False, False, "lse"),
    ("grouped bshd", False, True, "--contiguous"),
    ("sinks", True, False, "merge:"),
    ("everything", False, False, "share a buffer"),
    ("packed rope", False, False, "rotate_keys:"),
    ("documents", True, True, "summarise_mask:"),
]
WIDE = [
    (name, decode, contiguous, "attention:")
    for index, name in enumerate(specs.ALL)
    for decode, contiguous in ((False, index % 2 == 0), (True, index % 2 == 1))
]


@pytest.fixture
def device():
    return open_device("wgsl").handle


@pytest.mark.parametrize(
    ("name", "decode", "contiguous", "word"),
    [*QUICK, *(pytest.param(*case, marks=pytest.mark.wide) for case in WIDE)],
)
def test_attention(device, name, decode, contiguous, word):
    spec = ag.Spec(**specs.ALL[name])
    source = ag.emit(spec, schedule=ag.Schedule(decode=decode), contiguous=contiguous).source
    assert word in source.partition("\n\n")[0]
    sample = make_sample(spec, batch=2, q_len=5 if decode else 140, kv_len=192)
    q, k, v, options = sample.q, sample.k, sample.v, sample.options
    heads_axis, length_axis = (-3, -2) if spec.layout == "bhsd" else (-2, -3)
    sizes = dict(batch=2, heads=q.shape[heads_axis], q_len=q.shape[length_axis])
    sizes["kv_len"] = k.shape[length_axis]
    if "page_table" in options:
        sizes |= dict(pages=len(k), page_size=sizes["kv_len"], kv_len=192)

    arrays = options | {f"in_{key}": x for key, x in options.get("inputs", {}).items()}
    arrays |= dict(zip(("rope_cos", "rope_sin"), options.get("rope_tables", ()), strict=False))
    arrays |= dict(q=q, k=k, v=v, out=np.ones((*q.shape[:-1], v.shape[-1]), q.dtype))
    arrays["lse"] = np.zeros((*q.shape[:-3], sizes["heads"], sizes["q_len"]), np.float32)
    if "q_offset" in spec.takes:
        sizes["align_end"] = 0
    arrays = {key: narrowed(x) for key, x in arrays.items() if isinstance(x, np.ndarray)}
    out = launch(device, source, arrays, **sizes)["out"]
    variant = (
        "layout",
        "causal",
        "window",
        "softcap",
        "scale",
        "mask_mod",
        "score_mod",
        "rope",
        "block_size",
    )
    assert_close(out, q, k, v, **{key: getattr(spec, key) for key in variant} | options)


def narrowed(array):
    return array.astype({"int64": "int32", "float64": "float32"}.get(array.dtype.name, array.dtype))


@pytest.mark.parametrize("shift", [-30, 3])
def test_queries_at_a_given_position(device, shift):
    q, k, v = qkv(1, 2, 20, 64)
    arrays, sizes = dict(q=q, k=k, v=v, out=q), dict(batch=1, heads=2, q_len=20, kv_len=20)
    source = ag.emit(ag.Spec(causal=True)).source
    out = launch(device, source, arrays, **sizes, align_end=0, q_shift=shift)["out"]
    assert_close(out, q, k, v, causal=True, q_offset=shift)


@pytest.mark.parametrize("contiguous", [False, True])
def test_append(device, contiguous):
    spec = ag.Spec(head_dim=8, takes=("kv_lens",))
    source = build_append_program(spec, PORTABLE, aligned=True, contiguous=contiguous).source
    cache, new = np.zeros((2, 3, 9, 8), np.float32), normal(2, 3, 2, 8)
    arrays = dict(k_cache=cache, v_cache=cache, k_new=new, v_new=-new, kv_lens=np.int32([1, 7]))
    written = launch(device, source, arrays, batch=2, heads=3, q_len=2, kv_len=9)
    cache[0, :, 1:3], cache[1, :, 7:9] = new
    assert (written["k_cache"] == cache).all()
    assert (written["v_cache"] == -cache).all()


def test_merge(device):
    q, k, v = qkv(1, 2, 20, 8)
    a, b = (ag.attention_state(q, k[:, :, x], v[:, :, x]) for x in (slice(7), slice(7, 20)))
    source = build_merge_program(PORTABLE, *["float32"] * 3).source
    arrays = dict(a=a.out, a_lse=a.lse, b=b.out, b_lse=b.lse, out=q, out_lse=a.lse)
    assert_close(launch(device, source, arrays, batch=1, heads=2, q_len=20, dim=8)["out"], q, k, v)
