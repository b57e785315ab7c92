"""The fields of the specs that several suites run over."""

from dataclasses import replace
from typing import Any

import numpy as np

from attngen.expr.lists import listed
from attngen.spec import Input, scaling, variants
from attngen.spec.rope import Rope

Specs = dict[str, dict[str, Any]]

LENGTHS = ("q_lens", "kv_lens", "q_offset", "lse")
BUILT_IN: Specs = {
    "plain": dict(head_dim=64),
    "causal": dict(head_dim=64, causal=True, dtype="bfloat16"),
    "grouped bshd": dict(
        head_dim=32, causal=True, q_heads_per_kv=3, layout="bshd", dtype="float16"
    ),
    "sliding window": dict(window=(37, 0), takes=("lse",)),
    "two-sided window": dict(window=(150, 19), dtype="bfloat16"),
    "window to the right": dict(window=(None, 5), scale=0.3),
    "lengths": dict(takes=LENGTHS),
    "causal with lengths": dict(head_dim=128, causal=True, takes=LENGTHS, dtype="float16"),
    "window with lengths": dict(head_dim=64, window=(70, 0), takes=LENGTHS, dtype="bfloat16"),
}

PACKED: dict[str, Any] = dict(layout="bshd", takes=("cu_seqlens_q", "cu_seqlens_kv", "lse"))
DOCUMENT_IDS = {"document_ids": Input("int32", 1)}


def table_alibi(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, *, slopes: Any) -> Any:
    return score + slopes[h] * (kv_idx - q_idx)


def hiding_score(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return np.where((kv_idx + h) % 3 == 0, -np.inf, score * (1 + b))


def ripples(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, *, points: Any) -> Any:
    return score + np.cos(np.linalg.norm(points[q_idx, :2] - points[kv_idx, :2])) + np.sin(h)


def following(rows: int, keys: int, *, are_short: bool = False) -> dict[str, Any]:
    """The fields of a spec whose partial blocks hide every third diagonal."""

    def mask_mod(
        b: Any, h: Any, q: Any, kv: Any, *, full: Any, fulls: Any, partial: Any, partials: Any
    ) -> Any:
        place = b, h, q // rows
        is_partial = listed(partial, partials, place, kv, keys, are_short)
        return listed(full, fulls, place, kv, keys, are_short) | (is_partial & ((q + kv) % 3 > 0))

    entries, counts = Input("int32", 4), Input("int32", 3)
    inputs = dict(full=entries, fulls=counts, partial=entries, partials=counts)
    return dict(mask_mod=mask_mod, inputs=inputs)


CUSTOM: Specs = {
    "softcap": dict(softcap=5, causal=True, head_dim=64, dtype="bfloat16"),
    "sinks": dict(sinks=True, window=(40, 0), q_heads_per_kv=2, takes=("lse", "kv_lens")),
    "mask": dict(takes=("mask", "lse")),
    "bias": dict(takes=("bias", "q_lens"), causal=True),
    "float16 bias": dict(bias_dtype="float16", takes=("bias", "lse")),
    "alibi": dict(score_mod=variants.alibi(6), q_heads_per_kv=3, causal=True),
    "alibi from a table": dict(
        score_mod=table_alibi, inputs={"slopes": Input("float32", 1)}, causal=True, head_dim=128
    ),
    "score that hides": dict(score_mod=hiding_score, takes=("lse",)),
    "ripples": dict(score_mod=ripples, inputs={"points": Input("float32", 2)}),
    "prefix": dict(mask_mod=variants.prefix_lm(150)),
    "prefix from a table": dict(
        mask_mod=variants.prefix_lm(), inputs={"prefix_lens": Input("int32", 1)}
    ),
    "documents": dict(mask_mod=variants.documents(), inputs=DOCUMENT_IDS, causal=True),
    "documents by sequence": dict(
        mask_mod=variants.documents(batched=True),
        inputs={"document_ids": Input("int32", 2)},
        takes=("q_lens", "kv_lens"),
    ),
    "chunks": dict(mask_mod=variants.chunks(100), causal=True, takes=("q_offset",)),
    "sink window": dict(mask_mod=variants.sink_window(sink_tokens=4, left=70)),
    "dilated": dict(mask_mod=variants.dilated(stride=3, reach=140)),
    "neighbourhood": dict(mask_mod=variants.neighbourhood_2d(height=30, width=28, radius=2)),
    "t5": dict(
        score_mod=variants.t5_bias(bidirectional=True),
        inputs={"relative_bias": Input("float32", 2)},
        scale=1,
    ),
    "mask by head": dict(mask_mod=lambda b, h, q, kv: (kv // 64 + q // 64 + h + b) % 3 == 0),
    "combined masks": dict(
        mask_mod=variants.or_masks(
            variants.and_masks(variants.documents(), variants.not_mask(variants.chunks(9))),
            variants.dilated(stride=2, reach=5),
        ),
        inputs=DOCUMENT_IDS,
    ),
    "everything": dict(
        head_dim=64,
        q_heads_per_kv=2,
        window=(300, 20),
        softcap=20,
        sinks=True,
        mask_mod=variants.documents(),
        score_mod=variants.alibi(4),
        inputs=DOCUMENT_IDS,
        takes=("q_lens", "kv_lens", "q_offset", "mask", "bias", "lse"),
    ),
    "packed": dict(PACKED, causal=True),
    "packed with everything": dict(
        PACKED,
        softcap=20,
        sinks=True,
        mask_mod=variants.documents(),
        inputs=DOCUMENT_IDS,
        takes=(*PACKED["takes"], "kv_lens", "q_lens", "mask", "bias"),
    ),
}


POSITIONS = ("q_positions", "kv_positions")
HALF, INTERLEAVED = Rope(style="half"), Rope(style="interleaved", base=500)
TWO_LISTS = scaling.LongRoPE(
    np.linspace(1, 2, 8).tolist(), np.linspace(1, 9, 8).tolist(), 300, factor=32
)
ROTARY: Specs = {
    "rope": dict(rope=HALF, head_dim=128, causal=True, q_heads_per_kv=2, dtype="bfloat16"),
    "interleaved rope": dict(rope=INTERLEAVED, layout="bshd", takes=LENGTHS),
    "rope at given positions": dict(rope=HALF, head_dim=64, takes=(*POSITIONS, "kv_lens")),
    "rope on the last columns": dict(
        head_dim=192,
        v_head_dim=128,
        rope=replace(INTERLEAVED, dim_offset=128, scaling=scaling.YaRN(40, 64)),
    ),
    "rope on 20 of 80 columns": dict(head_dim=80, rope=replace(HALF, dim=20), dtype="float16"),
    "rope at an odd place": dict(head_dim=24, rope=replace(INTERLEAVED, dim=6, dim_offset=5)),
    "rope in an odd head": dict(head_dim=11, rope=replace(HALF, dim_offset=1), dtype="bfloat16"),
    "rope on q alone": dict(rope=replace(HALF, rotate="q"), causal=True, takes=("q_positions",)),
    "rope from tables": dict(rope=HALF, takes=("rope_tables", "kv_positions")),
    "rope with two lists": dict(head_dim=16, rope=replace(HALF, scaling=TWO_LISTS), takes=LENGTHS),
    "packed rope": dict(PACKED, rope=HALF, causal=True),
    "packed rope with everything": dict(
        CUSTOM["packed with everything"],
        head_dim=16,
        rope=replace(INTERLEAVED, scaling=TWO_LISTS),
        takes=(*CUSTOM["packed with everything"]["takes"], *POSITIONS),
    ),
}
PAGES = ("page_table", "kv_lens")
PAGED: Specs = {
    "paged": dict(head_dim=128, q_heads_per_kv=4, causal=True, takes=PAGES, dtype="bfloat16"),
    "whole pages": dict(layout="bshd", head_dim=24, v_head_dim=40, takes=("page_table", "lse")),
    "paged window with rope": dict(rope=HALF, window=(50, 0), takes=(*PAGES, "kv_positions")),
    "packed queries on pages": dict(
        layout="bshd",
        causal=True,
        sinks=True,
        q_heads_per_kv=3,
        rope=replace(INTERLEAVED, rotate="q"),
        takes=(*PAGES, "cu_seqlens_q", "q_lens", "mask", "lse"),
    ),
}
SCALED = ("k_scale", "v_scale")
E4M3 = "float8_e4m3fn"
LATENT: dict[str, Any] = dict(head_dim=576, v_head_dim=512, v_in_k=True, causal=True)
LATENT_ROPE = replace(INTERLEAVED, dim_offset=512, rotate="q")
CACHES: Specs = {
    "paged e4m3": dict(
        PAGED["paged"], kv_dtype=E4M3, takes=(*PAGES, *SCALED), rope=replace(HALF, rotate="q")
    ),
    "int8 with gaps": dict(
        head_dim=80,
        v_head_dim=48,
        dtype="float16",
        kv_dtype="int8",
        layout="bshd",
        softcap=30,
        takes=(*SCALED, "mask", "kv_lens", "lse"),
    ),
    "packed e4m3": dict(PACKED, head_dim=32, dtype="float16", kv_dtype=E4M3, window=(90, 0)),
    "unrotated e4m3": dict(
        head_dim=64,
        dtype="bfloat16",
        kv_dtype=E4M3,
        rope=HALF,
        takes=(*PAGES, *SCALED, "kv_positions", "mask"),
    ),
    "odd int8": dict(
        head_dim=11, v_head_dim=6, kv_dtype="int8", rope=replace(HALF, dim=6), takes=SCALED
    ),
    "float16 for float32": dict(dtype="float32", kv_dtype="float16", causal=True),
    "odd bfloat16 for float16": dict(head_dim=9, dtype="float16", kv_dtype="bfloat16"),
    "float32 for bfloat16": dict(dtype="bfloat16", kv_dtype="float32", takes=("v_scale",)),
    "q8_0": dict(head_dim=96, v_head_dim=32, kv_dtype="q8_0", rope=HALF, takes=("kv_lens", "mask")),
    "paged q4_0": dict(
        head_dim=96, v_head_dim=64, kv_dtype="q4_0", q_heads_per_kv=3, causal=True, takes=PAGES
    ),
    "q4_0": dict(head_dim=64, kv_dtype="q4_0", takes=("k_scale",)),
    "small latent": dict(
        LATENT,
        head_dim=48,
        v_head_dim=32,
        dtype="float16",
        rope=replace(HALF, dim_offset=32),
        takes=("mask", "kv_lens"),
    ),
    "latent": dict(LATENT, dtype="bfloat16", q_heads_per_kv=5, rope=LATENT_ROPE, takes=PAGES),
    "latent e4m3": dict(LATENT, dtype="bfloat16", kv_dtype=E4M3, takes=(*PAGES, "k_scale", "lse")),
}
LISTED: Specs = {
    "listed tokens": dict(
        block_size=(1, 1), causal=True, q_heads_per_kv=3, takes=("kv_lens", "lse")
    ),
    "listed tiles": dict(block_size=(128, 128), q_heads_per_kv=2, sinks=True),
    "counted lists": following(128, 128),
}
ALL = BUILT_IN | CUSTOM | ROTARY | PAGED | LISTED
