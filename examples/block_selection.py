"""Mixture of block attention (MoBA): each query picks the blocks of keys that suit it best.

A query sees its own block, and the few earlier ones whose mean key it scores highest.
"""

import numpy as np

import attngen as ag

HEADS, LENGTH, HEAD_DIM, BLOCK, PICKS = 2, 1024, 32, 64, 3


def pick_blocks(q, k):
    """[batch, heads, length, 1 + PICKS] numbers of blocks, with -1 where too few lie before."""
    means = k.reshape(*k.shape[:2], -1, BLOCK, HEAD_DIM).mean(3)
    own = np.arange(LENGTH)[:, None] // BLOCK
    scores = np.where(np.arange(LENGTH // BLOCK) < own, q @ means.swapaxes(2, 3), -np.inf)
    best = np.argsort(-scores)[..., :PICKS]
    own = np.broadcast_to(own, (*best.shape[:3], 1))
    return np.concatenate([own, np.where(best < own, best, -1)], axis=3)


q, k, v = np.random.default_rng(0).standard_normal((3, 1, HEADS, LENGTH, HEAD_DIM), np.float32)
picks = pick_blocks(q, k)
out = ag.attention(q, k, v, causal=True, key_blocks=picks, block_size=(1, BLOCK))

# The same choice as a mask, which has an entry for every pair.
mask = (picks[..., None] == np.arange(LENGTH) // BLOCK).any(3)
wanted = ag.reference(q, k, v, causal=True, mask=mask)
np.testing.assert_allclose(out, wanted, atol=1e-5)
print(f"Largest difference from the oracle under the same mask: {np.abs(out - wanted).max():.1e}")
