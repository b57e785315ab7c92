"""WGSL calls that run in slices, on devices whose limits make small arrays large."""

import numpy as np
import pytest

import attngen as ag
from attngen.conformance import specs
from attngen.conformance.cases.block_lists import VARIANTS as BLOCK_LISTS
from attngen.conformance.cases.key_blocks import VARIANTS as KEY_BLOCKS
from attngen.conformance.cases.summaries import MASKS, long_sequences
from attngen.conformance.frames import Framed
from attngen.conformance.subject import Subject
from attngen.oracle.caches import dequantized
from attngen.oracle.samples import sample_kv_heads
from attngen.program import formula
from attngen.runtime.webgpu import buffers as webgpu_buffers
from attngen.runtime.webgpu import device as webgpu
from attngen.runtime.webgpu.device import WebGpuDevice
from tests.support.backends import assert_close, assert_sample, normal, qkv, require_subject
from tests.support.small_devices import small_device, use

LISTS = {x: KEY_BLOCKS[x] for x in ("tokens", "tiles", "packed", "odd blocks with everything")}
LISTS |= {f"counted, {name}": fields for name, fields in BLOCK_LISTS.items()}


def on_families(quick, wide):
    """Each case is a family, and the name of a variant or a type."""
    slow = [pytest.param(*case, marks=pytest.mark.wide) for case in wide]
    return pytest.mark.parametrize(("family", "name"), [*quick, *slow])


@pytest.fixture
def submissions(monkeypatch):
    """The number of passes in each."""
    made, real = [], WebGpuDevice.dispatch
    monkeypatch.setattr(WebGpuDevice, "dispatch", lambda *a: made.append(len(a[2])) or real(*a))
    return made


@pytest.fixture
def small(monkeypatch):
    return lambda **limits: use(monkeypatch, small_device(**limits))


@pytest.mark.wide
@pytest.mark.parametrize("blocks", [1, 2])
def test_a_quantized_cache_larger_than_a_binding(small, submissions, blocks):
    small(binding=2**14 * blocks)
    q, k, v = qkv(1, 2, 2, 32 * blocks, keys=(1, 2, 700))
    caches = [np.zeros((1, 2, 701, 34 * blocks), np.uint8) for _ in "kv"]
    options = dict(kv_dtype="q8_0", k_scale=np.full((700 + 1, 1), 0.5), target="wgsl")
    ag.append_kv(*caches, k, v, kv_lens=[1], **options)
    np.testing.assert_allclose(dequantized(caches[0], "q8_0")[:, :, 1:] / 2, k, atol=0.03)
    assert_close(ag.attention(q, *caches, **options), q, *caches, **options)
    assert len(submissions) > 6


@on_families(
    quick=[("tiled", "mask"), ("decode_subgroup", "grouped bshd")],
    wide=[
        *(("subgroup", name) for name in ("rope", "rope with two lists", "sinks", "mask by head")),
        *(("tiled", name) for name in ("packed rope", "rope in an odd head", "bias")),
        ("decode_subgroup", "alibi"),
        ("decode_subgroup", "documents by sequence"),
        ("decode_tiled", "rope with two lists"),
    ],
)
def test_arrays_larger_than_a_binding(small, submissions, family, name):
    subject = require_subject(f"wgsl-{family}")
    small(binding=2**15)
    kernel = subject.compile(**specs.ALL[name])
    for shape in (
        dict(batch=2, kv_heads=2, q_len=9 if subject.decodes else 150, kv_len=700),
        dict(batch=2, kv_heads=1, q_len=300, kv_len=70, fill="probe"),
        dict(batch=23, kv_heads=sample_kv_heads(kernel.spec, 3), q_len=5, kv_len=33),
    ):
        assert_sample(kernel, **shape)
    assert len(submissions) > 12


@on_families(
    quick=[("subgroup", "packed queries on pages")],
    wide=[
        ("tiled", "everything"),
        ("subgroup", "packed rope with everything"),
        ("decode_subgroup", "paged window with rope"),
        ("decode_subgroup", "packed queries on pages"),
    ],
)
def test_launches_too_long_for_a_watchdog(small, submissions, family, name):
    small(work=2**23)
    kernel = require_subject(f"wgsl-{family}").compile(**specs.ALL[name])
    for fill in ("sharp", "probe"):
        assert_sample(kernel, batch=3, q_len=140, kv_len=330, fill=fill)
    assert len(submissions) > 8


@on_families(quick=[("subgroup", "float16")], wide=[("decode_subgroup", "float32")])
def test_packed_sequences_that_straddle_slices(small, submissions, family, name):
    subject, dtype = require_subject(f"wgsl-{family}"), name
    small(binding=2**13)
    q, (_, k, v) = normal(420, 4, 7, dtype=dtype), qkv(900, 2, 7, dtype=dtype)
    options = dict(
        layout="bshd",
        causal=True,
        rope=ag.Rope(style="half", dim=6),
        cu_seqlens_q=[0, 1, 1, 190, 203, 400],
        cu_seqlens_kv=[0, 333, 340, 601, 601, 890],
    )
    out, lse = ag.attention_state(q, k, v, **options, **subject.placement())
    assert_close(out, q, k, v, lse=lse, **options)
    assert len(submissions) > 4


@on_families(quick=[("subgroup", "float16")], wide=[("tiled", "float32")])
def test_padded_sequences_that_end_in_different_slices(small, submissions, family, name):
    subject = require_subject(f"wgsl-{family}")
    small(binding=2**12)
    q, k, v = qkv(4, 4, 300, 8, dtype=name, keys=(4, 2, 600))
    options = dict(causal=True, q_lens=[1, 300, 0, 163], kv_lens=[600, 310, 9, 500])
    out, lse = ag.attention_state(q, k, v, **options, **subject.placement())
    assert_close(out, q, k, v, lse=lse, **options)
    assert len(submissions) > 16


@pytest.mark.parametrize("layout", [pytest.param("bhsd", marks=pytest.mark.wide), "bshd"])
def test_host_arrays_larger_than_a_buffer(small, monkeypatch, layout):
    small(binding=2**14, buffer=2**15)
    for module in (webgpu, webgpu_buffers):
        monkeypatch.setattr(module, "MOST_TRANSFERRED", 2**12)
    shape = (2, 3, 91, 35) if layout == "bhsd" else (2, 91, 3, 35)
    q, k, v = qkv(*shape, dtype="float16")
    options = dict(layout=layout, causal=True, bias=normal(3, 91, 91), target="wgsl")
    out, lse = ag.attention_state(q, k, v, **options)
    assert_close(out, q, k, v, lse=lse, **options)
    given = np.full_like(q, np.nan)
    ag.attention_state(q, k, v, out=given, **options)
    np.testing.assert_array_equal(given, out)
    with pytest.raises(ag.UnsupportedError, match="exceeds the 32768 that a buffer"):
        ag.to_device(q, target="wgsl")


@pytest.mark.wide
def test_device_arrays_repeat_their_slices(small, submissions):
    small(binding=2**14)
    q, k, v = (ag.to_device(x, target="wgsl") for x in qkv(1, 2, 150, 32))
    bias = ag.to_device(normal(150, 150, dtype="float16"), target="wgsl")
    assert_close(ag.attention(q, k, v, bias=bias), q, k, v, bias=bias)
    for arrays in ((q, k, v), (v, q, k), (k, k, k)):
        submissions.clear()
        assert_close(ag.attention(*arrays), *arrays)
        assert len(submissions) > 1


def test_strided_arrays_are_sliced_by_their_span(small, submissions):
    """Packed, each would fit in a binding."""
    small(binding=2**14)
    q, k, v = qkv(2, 2, 60, 16)
    arrays = (q, k, v, np.full_like(q, np.nan))
    *inputs, out = (Framed(Subject("wgsl"), x, (1, 1, 3, 8), (1, 0, 2, 3)) for x in arrays)
    ag.attention(*(x.array for x in inputs), out=out.array)
    assert_close(out.read(), q, k, v)
    assert len(submissions) > 1


def test_an_array_that_just_fits_is_not_sliced(small, submissions):
    small(binding=2**14)
    q, k, v = qkv(1, 2, 64, 32)
    assert_close(ag.attention(q, k, v, target="wgsl"), q, k, v)
    assert submissions == [1]


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("on_device", [True, False], ids=["device", "host"])
def test_append_kv(small, submissions, layout, on_device):
    def append(**limits):
        small(**limits)
        order = (0, 1, 2, 3) if layout == "bhsd" else (0, 2, 1, 3)
        caches, new = (
            [x.transpose(order).copy() for x in qkv(3, 2, length, 10, dtype="float16")[:2]]
            for length in (700, 300)
        )
        caches = [ag.to_device(x, target="wgsl") if on_device else x for x in caches]
        options = dict(kv_lens=[400, 0, 123], q_lens=[300, 299, 1], rope=specs.HALF)
        ag.append_kv(*caches, *new, layout=layout, target="wgsl", **options)
        return np.array(caches)

    whole = append()
    np.testing.assert_array_equal(
        append(binding=2**12, buffer=2**17 if on_device else 2**13), whole
    )
    assert len(submissions) > 10


@pytest.mark.parametrize(("dtype", "layout"), [("float32", "bhsd"), ("bfloat16", "bshd")])
def test_merge_states(small, submissions, dtype, layout):
    shape = (3, 5, 41, 19) if layout == "bhsd" else (3, 41, 5, 19)
    parts = [(normal(*shape, dtype=dtype, seed=i), normal(3, 5, 41, seed=i)) for i in range(3)]
    small()
    whole = ag.merge_states(parts, layout=layout, target="wgsl")
    small(binding=2**12, buffer=2**15)
    for found, wanted in zip(
        ag.merge_states(parts, layout=layout, target="wgsl"), whole, strict=True
    ):
        np.testing.assert_array_equal(found, wanted)
    assert len(submissions) > 10


def test_what_is_bound_whole_is_refused_before_any_launch(small, submissions):
    small(binding=2**12)
    submissions.clear()  # A process's first device is probed.
    q, pool, new = normal(1, 1, 1, 8), normal(40, 1, 16, 8), normal(1, 1, 2, 8)
    paged = dict(page_table=[[3]], kv_lens=[5], target="wgsl")
    with pytest.raises(ag.UnsupportedError, match=r"k would need a binding of 20480.*Page pools"):
        ag.attention(q, pool, pool, **paged)
    with pytest.raises(ag.UnsupportedError, match="k_cache would need a binding"):
        ag.append_kv(pool.copy(), pool.copy(), new, new, **paged)
    with pytest.raises(ag.UnsupportedError, match="in_slopes would need a binding"):
        ag.attention(
            q, q, q, score_mod=specs.table_alibi, inputs={"slopes": normal(2000)}, target="wgsl"
        )
    assert not submissions


def test_a_window_counts_only_the_keys_that_it_shows():
    def work(**fields):
        manifest = ag.emit(ag.Spec(head_dim=128, causal=True, **fields)).manifest
        return formula.evaluate(
            manifest["work"], dict(batch=1, heads=32, q_len=2**17, kv_len=2**17)
        )

    assert work() >= 4 * 128 * 32 * 2**34 > 100 * work(window=(1023, 0))


@pytest.mark.wide
@pytest.mark.parametrize("family", ["tiled", "decode_subgroup"])
@pytest.mark.parametrize("name", LISTS)
def test_lists_of_blocks(small, submissions, family, name):
    small(work=2**22)
    kernel = require_subject(f"wgsl-{family}").compile(**LISTS[name])
    for seed, (q_len, kv_len) in enumerate([(140, 330), (9, 2500), (70, 900)]):
        assert_sample(kernel, q_len=q_len, kv_len=kv_len, seed=seed)
    assert len(submissions) > 8


@pytest.mark.wide
@pytest.mark.parametrize("name", MASKS)
def test_summaries(small, submissions, name):
    subject = require_subject("wgsl-tiled")
    small(binding=2**18)
    long_sequences(subject, MASKS[name])
    assert len(submissions) > 8
