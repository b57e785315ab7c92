"""What the tests of the JS and C++ hosts share: emitting them, and calls with known results."""

import shlex
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import attngen as ag
from attngen.api.attending import describe
from attngen.api.backward import describe_backward
from attngen.hosts.page.sample_call import host_call
from attngen.oracle.backward_tolerance import expect_gradients
from attngen.oracle.samples import make_sample
from attngen.oracle.tolerance import expect
from tests.support.backends import assert_close, normal, qkv
from tests.support.commands import attngen


def emit(folder, spec, flags="", *more, status=0):
    """`flags` is split as a shell would, and `more` is not."""
    folder.mkdir(exist_ok=True)
    (folder / "spec.json").write_text(spec.to_json())
    words = ["emit", "--spec", folder / "spec.json", "-o", folder, *shlex.split(flags), *more]
    return attngen(shlex.join(map(str, words)), status)


@dataclass
class Job:
    """One call. `check` takes the `written` arrays afterwards."""

    arrays: dict[str, np.ndarray]
    sizes: dict[str, Any]
    written: tuple[str, ...]
    check: Any
    views: dict[str, dict] = field(default_factory=dict)
    """Shapes, strides and offsets that differ from those of `arrays`."""


def attention_job(spec, options=None, **shape):
    sample = make_sample(spec, **shape)
    sample.options.update(options or {})
    made = host_call(spec, ag.emit(spec).manifest, sample)
    sizes = made.sizes | {k: v for k, v in (options or {}).items() if k == "scale"}

    def check(out, lse=None):
        share = expect(spec, made.call, tight=True).share_used(out, lse)
        assert share <= 1, f"at {shape}, the error is {share:.3g} times the tolerance"

    return Job(made.inputs | made.outputs, sizes, tuple(made.outputs), check)


def attention_jobs(spec):
    """Prefill and decode in turns, with scratch that has to grow after its first use."""
    lengths = [(20, 40), (1, 70), (131, 300), (3, 700), (20, 40)]
    return [
        attention_job(spec, q_len=q_len, kv_len=kv_len, seed=seed)
        for seed, (q_len, kv_len) in enumerate(lengths)
    ]


def strided_job(spec, q_len=33, kv_len=50):
    """Keys and values that are the first rows of a "bhsd" cache, which holds NaN after them."""
    job = attention_job(spec, dict(scale=0.3, q_offset=7), q_len=q_len, kv_len=kv_len)
    for name in "kv":
        rows = job.arrays[name]
        job.arrays[name] = cache = np.concatenate([rows, np.full_like(rows, np.nan)], axis=2)
        strides = [stride // cache.itemsize for stride in cache.strides]
        job.views[name] = dict(shape=rows.shape, strides=strides)
    return job


def keyless_job(spec):
    return attention_job(spec, q_len=20, kv_len=0)


APPEND = ag.Spec(
    head_dim=32,
    dtype="float16",
    layout="bshd",
    rope=ag.Rope(style="half", rotate="q"),
    takes=("kv_lens", "page_table"),
)


def append_job():
    """For APPEND: three tokens for each of two sequences, across the end of a page."""
    k_new, v_new, _ = qkv(2, 3, 2, 32, dtype="float16")
    lens, table = np.array([2, 7], np.int32), np.array([[4, 0, 2], [1, 5, 3]], np.int32)
    before = normal(6, 4, 2, 32, dtype="float16")
    positions = lens[:, None] + np.arange(3)
    slots = (np.take_along_axis(table, positions // 4, 1), positions % 4)
    cos, sin = (t[positions][:, :, None] for t in APPEND.rope.tables(10, 32))
    first, second = np.split(k_new.astype(np.float64), 2, axis=-1)
    rotated = np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def check(k_cache, v_cache):
        # One rounding to float16, after float32 arithmetic with a fast sine.
        np.testing.assert_allclose(k_cache[slots], rotated, rtol=2**-10, atol=1e-5)
        for found, new in ((k_cache, k_cache[slots]), (v_cache, v_new)):
            wanted = before.copy()
            wanted[slots] = new
            np.testing.assert_array_equal(found, wanted)

    arrays = dict(k_cache=before, v_cache=before, k_new=k_new, v_new=v_new)
    sizes = dict(batch=2, heads=2, q_len=3, kv_len=12, pages=6, page_size=4)
    return Job(arrays | dict(kv_lens=lens, page_table=table), sizes, ("k_cache", "v_cache"), check)


MERGE = ag.Spec(layout="bshd")


def merge_job():
    """For MERGE: attention over 11 keys, from that over the first 4 and the other 7."""
    q, k, v = qkv(2, 11, 3, 8)
    arrays = {}
    for name, keys in (("a", slice(4)), ("b", slice(4, 11))):
        scores = np.einsum("bqhd,bkhd->bhqk", q, k[:, keys], dtype=np.float64) * 8**-0.5
        arrays[name] = ag.reference(q, k[:, keys], v[:, keys], layout="bshd")
        arrays[f"{name}_lse"] = np.logaddexp.reduce(scores, axis=-1)
    arrays |= dict(out=np.full(q.shape, np.nan), out_lse=np.full((2, 3, 11), np.nan))

    def check(out, lse):
        assert_close(out.reshape(q.shape), q, k, v, lse=lse.reshape(2, 3, 11), layout="bshd")

    flat = {name: x.astype(np.float32).reshape(-1) for name, x in arrays.items()}
    return Job(flat, dict(batch=2, heads=3, q_len=11, dim=8), ("out", "out_lse"), check)


BACKWARD = ag.Spec(head_dim=16, dtype="float16", causal=True, q_heads_per_kv=2, takes=("bias",))


def backward_job(q_len=40, kv_len=70):
    """For BACKWARD, with the gradient of a bias that the batch shares."""
    q, grad_out = normal(2, 2, 4, q_len, 16, dtype="float16")
    k, v = normal(2, 2, 2, kv_len, 16, dtype="float16", seed=1)
    options = dict(causal=True, bias=normal(1, 4, q_len, kv_len, seed=2))
    state = expect(*describe(q, k, v, options), tight=True)
    call = describe_backward(q, k, v, grad_out, wrt=["bias"], **options)
    learners = dict(q=q, k=k, v=v, bias=options["bias"])
    written = {f"grad_{name}": np.full_like(x, np.nan) for name, x in learners.items()}

    def check(*found):
        shares = expect_gradients(call).shares_used(dict(zip(learners, found, strict=True)))
        assert max(shares.values()) <= 1, shares

    given = dict(out=state.out.astype(q.dtype), lse=state.lse.astype("f4"), grad_out=grad_out)
    sizes = dict(batch=2, heads=4, q_len=q_len, kv_len=kv_len)
    sizes |= {f"grad_bias_size{axis}": n for axis, n in enumerate(options["bias"].shape)}
    return Job(learners | given | written, sizes, tuple(written), check)


def write_arrays(folder, jobs):
    for number, job in enumerate(jobs):
        for name, array in job.arrays.items():
            (folder / f"{number}.{name}").write_bytes(array.tobytes())


def check_results(folder, jobs):
    """After a host has written its results over the files from `write_arrays`."""
    for number, job in enumerate(jobs):
        found = []
        for name in job.written:
            like, content = job.arrays[name], (folder / f"{number}.{name}").read_bytes()
            found.append(np.frombuffer(content, like.dtype, like.size).reshape(like.shape))
        job.check(*found)
