"""Ready-made `mask_mod` and `score_mod` functions, and ways to combine them."""

from attngen.spec.variants import (
    alibi,
    and_masks,
    chunks,
    dilated,
    documents,
    erf,
    neighbourhood_2d,
    not_mask,
    or_masks,
    prefix_lm,
    sink_window,
    t5_bias,
)

__all__ = [
    "alibi",
    "and_masks",
    "chunks",
    "dilated",
    "documents",
    "erf",
    "neighbourhood_2d",
    "not_mask",
    "or_masks",
    "prefix_lm",
    "sink_window",
    "t5_bias",
]
