"""Bad input is refused before a launch, with the cause and the fix."""

import math

import numpy as np
import pytest

import attngen as ag
from attngen.runtime.launch import Launcher

X = np.zeros((2, 4, 6, 8), np.float32)
SLOPES = np.ones(4)
ROPE = ag.Rope(style="half")


@pytest.fixture(autouse=True)
def _no_launch(monkeypatch):
    monkeypatch.setattr(Launcher, "run", lambda *args: pytest.fail("a kernel was launched"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(head_dim=0), "head_dim must be from 1 to 576; found 0"),
        (dict(v_head_dim=513), "v_head_dim must be from 1 to 512"),
        (dict(head_dim=64.5), "head_dim must be an integer"),
        (dict(head_dim=True), "head_dim must be an integer"),
        (dict(dtype="flaot16"), "Did you mean 'float16'"),
        (dict(layout="bsdh"), "layout must be one of"),
        (dict(causal="no"), "causal must be True or False"),
        (dict(window=128), r"write \(W - 1, 0\)"),
        (dict(window=(-1, 0)), "left distance must be at least 0"),
        (dict(scale=math.nan), "scale must be finite"),
        (dict(softcap=0), "softcap must be from"),
        (dict(takes="kv_lens"), "takes must be a tuple"),
        (dict(takes=("kv_len",)), "Did you mean 'kv_lens'"),
        (dict(takes=("cu_seqlens_q",)), "need both"),
        (dict(inputs={"x); evil(": ag.Input("int32", 1)}), "must be an ASCII identifier"),
        (dict(inputs={"x": SLOPES}), "The array itself goes to the call"),
    ],
)
def test_spec(fields, message):
    with pytest.raises(ag.InputError, match=message):
        ag.Spec(**fields)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(q=X[0, 0]), "must all have 4 axes, or all have 3"),
        (dict(q=None), "q must be a numpy, CuPy or torch array"),
        (dict(k=X.astype(np.float16)), "share one dtype"),
        (dict.fromkeys("qkv", X.astype(float)), "dtype float64. Convert them"),
        (dict(k=X[..., :4]), "share one head_dim"),
        (dict(v=X[:, :, :5]), "k and v must agree"),
        (dict(q=X[:1]), "share one batch size"),
        (dict(casual=True), "Did you mean 'causal'"),
        (dict(kv_lens=[6, 7]), r"kv_lens\[1\] must be from 0 to 6; found 7"),
        (dict(q_lens=[3]), r"shape \[batch\]"),
        (dict(q_lens=[1.0, 2.0]), "must hold integers"),
        (dict(q_offset="start"), "To align queries with the first key, pass 0"),
        (dict(mask=np.zeros((6, 6))), "Pass an additive mask as `bias`"),
        (dict(bias=np.zeros((2, 6, 6))), "bias must broadcast"),
        (dict(sinks=np.zeros(3)), r"\[query heads\]"),
        (dict(out=X[:1]), "out must have the shape"),
        (dict(out=X.astype(np.float16)), "out must have the dtype of q"),
        (dict(cu_seqlens_q=[0, 6], cu_seqlens_kv=[0, 6]), "Packed sequences are 3-D"),
        (
            dict.fromkeys("qkv", X[0])
            | dict(layout="bshd", cu_seqlens_q=[0, 3, 2], cu_seqlens_kv=[0, 1, 2]),
            "never decrease",
        ),
        (dict(inputs={"slopes": SLOPES}), "no mask_mod or score_mod"),
        (
            dict(score_mod=lambda s, b, h, q, kv, *, slopes=None: s, inputs={"slope": SLOPES}),
            "Did you mean 'slope'",
        ),
        (dict(page_table=[[0], [2]]), r"page_table\[1, 0\] must be a page from 0 to 1; found 2"),
        (dict(page_table=[[0, -1], [1, -1]], kv_lens=[6, 7]), r"page_table\[1, 1\] must be a page"),
        (dict(page_table=[[0], [1]], kv_lens=[6, 7]), "from 0 to 6; found 7"),
        (dict(page_table=[0, 1]), r"\[batch, max_pages\]"),
        (dict(k=X[0], v=X[0], page_table=[[0], [1]]), "4-D pools"),
        (dict(rope="half"), "rope must be an attngen.Rope"),
        (dict(q_positions=np.arange(6)), "q_positions is for RoPE only"),
        (
            dict(rope=ROPE, kv_positions=np.arange(5)),
            r"\[batch, kv_len\] = \(2, 6\), or leave the first axis out",
        ),
        (
            dict(rope=ROPE, rope_tables=ROPE.tables(5, 8)),
            "run from 0 to 5, and rope_tables cover 0",
        ),
        (dict(rope=ROPE, rope_tables=ROPE.tables(6, 16)), "need cutting to half"),
        (dict(rope=ROPE, rope_tables=X), "must be a pair"),
        (dict(target="metal"), "target must be one of"),
        (dict(arch="sm90"), "Did you mean 'sm_90'"),
        (dict(target="wgsl", arch="sm_90"), "describes no wgsl device"),
        (dict(schedule={"tile_q": 64}), "must be an attngen.Schedule"),
        (dict(q=X[:, :, :2], mask_mod=lambda b, h, q, kv: q >= kv), 'q_offset=0 .* q_offset="end"'),
    ],
)
def test_call(changes, message):
    with pytest.raises(ag.InputError, match=message):
        ag.attention(**dict(q=X, k=X, v=X) | changes)


@pytest.mark.parametrize(
    ("mask_mod", "message"),
    [
        (lambda b, h, q, kv: True if q > kv else kv == 0, r"Write np.where\(condition, x, y\)"),
        (lambda b, h, q, kv: q >= kv and q - kv < 4, r"\(a\) & \(b\)"),
        (lambda b, h, q, kv: 0 <= q - kv < 4, "a < b < c"),
        (lambda b, h, q, kv: max(q, kv) < 4, "np.maximum"),
        (lambda b, h, q, kv: SLOPES[h] > 0, "Make it a table"),
        (lambda b, h, q, kv: SLOPES * q > 0, "Make it a table"),
        (lambda b, h, q, kv: [1, 2][h] > 0, "Make it a table"),
        (lambda b, h, q, kv: math.exp(q) > 0, "np.exp, not math.exp"),
        (lambda b, h, q, kv: np.tan(q) > 0, "np.tan is not available.*They offer"),
        (lambda b, h, q, kv: q.float() > 0, "AttributeError.*astype"),
        (lambda b, h, q, kv: q - kv, "must give a bool"),
        (lambda b, h, q, kv: None, "expected a number or a boolean"),
        (lambda q, kv: q > kv, r"must take \(b, h, q_idx, kv_idx\)"),
        (lambda b, h, q, kv: q < 2**40, "exceeds 32 bits"),
        (lambda b, h, q, kv: (q / 2 & 1) == 0, r"Cast them with .astype\(int\)"),
        (lambda b, h, q, kv, *, id: id[q] > 0, "`inputs` lacks.*Did you mean 'ids'"),
        (lambda b, h, q, kv, *, ids: ids[b, q] > 0, "has rank 1, but 2 indices"),
        (lambda b, h, q, kv, *, ids: ids[q / 2] > 0, "must be integers"),
        (lambda b, h, q, kv, *, ids: ids > 0, "give it 1 indices"),
        (lambda b, h, q, kv, *, ids: ids == 0, "give it 1 indices"),
        (lambda b, h, q, kv, *, ids: np.abs(ids)[q] > 0, "give it 1 indices"),
        (lambda b, h, q, kv, *, ids: q > kv if ids else q < kv, "np.where"),
    ],
)
def test_function(mask_mod, message):
    with pytest.raises(ag.InputError, match=f"mask_mod.*{message}"):
        ag.attention(X, X, X, mask_mod=mask_mod, inputs={"ids": np.arange(6)})


@pytest.mark.parametrize(
    "mask_mod",
    [
        lambda b, h, q, kv: q * kv % 2 == 0,
        lambda b, h, q, kv: np.floor(kv / 2).astype(int) * 100_000 % 7 < 3,
        lambda b, h, q, kv, *, w: w[q] * w[kv] % 7 < 3,
    ],
)
def test_integers_that_could_overflow(mask_mod):
    long = np.broadcast_to(np.float32(0), (1, 70_000, 8))
    inputs = {"w": ag.to_device([1, 70_000], target="wgsl")}
    with pytest.raises(ag.UnsupportedError, match="overflows 32 bits"):
        ag.attention(long, long, long, mask_mod=mask_mod, inputs=inputs)


@pytest.mark.parametrize(
    ("arch", "schedule", "message"),
    [
        ("portable", dict(tile_kv=512), "bytes of workgroup memory, and portable has 16384"),
        ("portable", dict(family="subgroup"), "needs subgroups"),
        ("sm_90", dict(family="wgmma", tile_q=100), "tile_q must be 64, 128 or 192"),
    ],
)
def test_schedule(arch, schedule, message):
    with pytest.raises(ag.UnsupportedError, match=message):
        ag.emit(ag.Spec(dtype="float16"), arch=arch, schedule=ag.Schedule(**schedule))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(kv_lens=None), "takes kv_lens, which the call lacks"),
        (dict(q_lens=[1, 1]), "Add 'q_lens' to its Spec's takes"),
        (dict(sinks=SLOPES), "Compile it with sinks=True"),
        (dict(causal=True), "Unknown per-call keyword 'causal'"),
        (dict(v=X[..., :4]), "Compile a kernel for them"),
    ],
)
def test_compiled_kernel(changes, message):
    kernel = ag.compile(ag.Spec(head_dim=8, takes=("kv_lens",)), target="wgsl")
    with pytest.raises(ag.InputError, match=message):
        kernel(**dict(q=X, k=X, v=X, kv_lens=[6, 6]) | changes)


def test_host_positions_are_checked_beside_device_lengths():
    options = dict(rope=ROPE, rope_tables=ROPE.tables(6, 8), q_positions=np.arange(6) + 1)
    with pytest.raises(ag.InputError, match="q_positions run from 1 to 6"):
        ag.attention(X, X, X, kv_lens=ag.to_device([6, 6], target="wgsl"), **options)


def test_one_array_as_both_caches():
    pool = X.copy()
    with pytest.raises(ag.InputError, match="an array of its own"):
        ag.append_kv(pool[0], pool[0], X[0], X[0], kv_lens=[0])
