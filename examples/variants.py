"""Specs with custom functions, for the command line.

attngen mask --spec examples/variants.py:streaming --q-len 2048
attngen emit --spec examples/variants.py:alibi --target cuda --arch sm_90
attngen verify --spec examples/variants.py:documents
"""

import numpy as np

import attngen as ag
from attngen import variants


def distance_penalty(score, b, h, q_idx, kv_idx, *, slopes):
    return score + slopes[h] * (kv_idx - q_idx)


def fading_memory(score, b, h, q_idx, kv_idx):
    return score - np.log(1 + abs(q_idx - kv_idx) / 64)


alibi = ag.Spec(
    head_dim=128,
    dtype="bfloat16",
    causal=True,
    score_mod=distance_penalty,
    inputs={"slopes": ag.Input("float32", 1)},
)
documents = ag.Spec(
    dtype="float16",
    causal=True,
    mask_mod=variants.documents(),
    inputs={"document_ids": ag.Input("int32", 1)},
)
streaming = ag.Spec(dtype="float16", mask_mod=variants.sink_window(sink_tokens=4, left=511))
image = ag.Spec(mask_mod=variants.neighbourhood_2d(height=32, width=32, radius=3))
fading = ag.Spec(causal=True, score_mod=fading_memory)
