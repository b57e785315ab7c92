"""The kernels and calls of tests/hosts/vectors.json."""

import attngen as ag
from attngen import variants


def call(batch, heads, q_len, kv_len, refusal=None, *, strides=None, shapes=None, **more):
    """`refusal` is a part of the message, if hosts must refuse it."""
    sizes = dict(batch=batch, heads=heads, q_len=q_len, kv_len=kv_len) | more
    return {k: v for k, v in sizes.items() if v is not None}, shapes or {}, strides or {}, refusal


def tables(ids=(40,), t5=(32, 4)):
    return dict(in_document_ids=ids, in_relative_bias=t5)


def rope_tables(rows, pairs=8, **more):
    return dict(rope_cos=(rows, pairs), rope_sin=(rows, pairs)) | more


def square(b, h, q_idx, kv_idx):
    return (q_idx - kv_idx) ** 2 < 900


HALF = dict(head_dim=64, dtype="float16")
PAGES = dict(pages=9, page_size=16)
LONG_CACHE = [2 * 100 * 64, 100 * 64, 64, 1]

# For each name: the kernel, its spec, and the calls.
CASES = {
    "causal": (
        "attention",
        ag.Spec(**HALF, causal=True, q_heads_per_kv=2, takes=("lse",)),
        [
            call(2, 4, 300, 1000),
            call(1, 2, 17, 17, scale=0.3, q_offset=-5),
            call(2, 4, 16, 70, q_offset="end", strides=dict(k=LONG_CACHE, v=LONG_CACHE)),
            call(3, 8, 1, 20000),
            call(40000, 4, 1, 1),
            call(2, 4, 20, 0),
            call(2, 4, 0, 20),
            call(1, 2, 2**15, 2**15),
            call(1, 2, 1, 2**20 + 5),
            call(1, 3, 20, 20, "heads must be a multiple of 2"),
            call(1, 2, 20, 2**28, "lengths must not exceed"),
            call(1, 2, 20, 20, "q_offset must be within", q_offset=-(2**28)),
        ],
    ),
    "listed": (
        "attention",
        ag.Spec(**HALF, q_heads_per_kv=2, block_size=(64, 64)),
        [
            call(2, 4, 130, 5000, shapes=dict(key_blocks=(1, 2, 3, 7))),
            call(2, 4, 1, 5000, shapes=dict(key_blocks=(2, 4, 1, 7))),
            call(2, 4, 130, 99, "key_blocks must have", shapes=dict(key_blocks=(1, 2, 2, 1))),
            call(2, 4, 130, 99, "key_blocks must have", shapes=dict(key_blocks=(1, 3, 3, 1))),
        ],
    ),
    "paged": (
        "attention",
        ag.Spec(**HALF, causal=True, takes=("kv_lens", "q_offset", "page_table")),
        [
            call(3, 2, 1, 48, **PAGES),
            call(3, 2, 40, 48, **PAGES, strides=dict(page_table=[8, 1])),
            call(3, 2, 1, 50, "the width of page_table times page_size", **PAGES),
            call(3, 2, 1, 48, "pages and page_size must be at least 1", pages=0, page_size=16),
        ],
    ),
    "packed": (
        "attention",
        ag.Spec(**HALF, layout="bshd", takes=("bias", "cu_seqlens_q", "cu_seqlens_kv")),
        [
            call(2, 2, 100, 120, shapes=dict(bias=(50, 60))),
            call(4, 2, 64, 120, shapes=dict(bias=(4, 1, 1, 120))),
            call(1, 2, 100, 120, shapes=dict(bias=(100, 120))),
            call(2, 2, 100, 120, "an entry for each packed token", shapes=dict(bias=(120,))),
            call(2, 2, 100, 120, "bias must broadcast", shapes=dict(bias=(3, 1, 1, 60))),
            call(0, 2, 100, 120, "at least one packed sequence", shapes=dict(bias=(1,))),
        ],
    ),
    "tables": (
        "attention",
        ag.Spec(
            head_dim=16,
            causal=True,
            mask_mod=variants.documents(),
            score_mod=variants.t5_bias(bidirectional=False),
            inputs=dict(document_ids=ag.Input("int32", 1), relative_bias=ag.Input("float32", 2)),
        ),
        [
            call(2, 4, 40, 40, shapes=tables()),
            call(2, 4, 2, 40, shapes=tables((99,)), strides=dict(in_relative_bias=[1, 32])),
            call(2, 4, 40, 40, "each of the keys", shapes=tables((39,))),
            call(2, 4, 40, 40, "must have 32 entries", shapes=tables(t5=(4, 32))),
            call(2, 5, 40, 40, "each of the query heads", shapes=tables()),
            call(2, 4, 40, 40, "must not be empty", shapes=tables((0,))),
        ],
    ),
    "functions": (
        "attention",
        ag.Spec(head_dim=16, mask_mod=square, score_mod=variants.alibi(2)),
        [
            call(1, 2, 30, 30),
            call(1, 2, 1, 46341, q_offset="end"),
            call(1, 2, 1, 46342, "could leave 32 bits", q_offset="end"),
            call(1, 2, 20, 30, "q_offset must say where the queries stand"),
            call(1, 3, 30, 30, "at most the 2 query heads"),
        ],
    ),
    "rope": (
        "attention",
        ag.Spec(**HALF, rope=ag.Rope(style="half", dim=16), takes=("kv_positions", "rope_tables")),
        [
            call(2, 2, 200, 300, shapes=rope_tables(300, kv_positions=(2, 300))),
            call(2, 2, 3, 300, q_offset=7, shapes=rope_tables(10, kv_positions=(300,))),
            call(2, 2, 3, 30, "a row for the", shapes=rope_tables(29, kv_positions=(30,))),
            call(2, 2, 3, 30, "[positions, 8]", shapes=rope_tables(30, 16, kv_positions=(30,))),
            call(2, 2, 3, 30, "kv_positions must", shapes=rope_tables(30, kv_positions=(29,))),
        ],
    ),
    "append": (
        "append",
        ag.Spec(**HALF, rope=ag.Rope(style="half", rotate="q"), takes=("kv_lens",)),
        [
            call(2, 2, 3, 70, strides=dict(k_cache=LONG_CACHE, v_cache=LONG_CACHE)),
            call(1, 3, 5, 2**19),
            call(1, 1, 1, 2**28, "the capacity must not exceed"),
        ],
    ),
    "paged_append": (
        "append",
        ag.Spec(**HALF, layout="bshd", takes=("kv_lens", "cu_seqlens_q", "page_table")),
        [call(3, 2, 20, 48, **PAGES), call(3, 2, 20, 40, "the width of page_table", **PAGES)],
    ),
    "merge": (
        "merge",
        ag.Spec(**HALF, layout="bshd"),
        [
            call(2, 3, 11, None, dim=7),
            call(4, 32, 5000, None, dim=128),
            call(2**10, 32, 2**10, None, "under 2**31 elements", dim=128),
        ],
    ),
}
