"""RoPE over an image's rows and columns, from the caller's own tables.

Half of each head's pairs turn with a patch's row, and half with its column. The tables have one
line for each patch, so the default positions 0, 1, 2, ... index them.
"""

import numpy as np

import attngen as ag

HEIGHT, WIDTH, HEADS, HEAD_DIM = 12, 16, 4, 64
rope = ag.Rope(style="half", base=100)


def image_tables(top=0, left=0):
    rows, columns = np.divmod(np.arange(HEIGHT * WIDTH), WIDTH)
    frequencies = rope.inv_freq(HEAD_DIM // 2)
    angles = np.hstack([np.outer(rows + top, frequencies), np.outer(columns + left, frequencies)])
    return np.cos(angles), np.sin(angles)


q, k, v = np.random.default_rng(0).standard_normal((3, HEADS, HEIGHT * WIDTH, HEAD_DIM), np.float32)
out = ag.attention(q, k, v, rope=rope, rope_tables=image_tables())

# Scores depend only on how far apart two patches are, so moving the image changes nothing.
moved = ag.reference(q, k, v, rope=rope, rope_tables=image_tables(top=40, left=7))
np.testing.assert_allclose(out, moved, atol=1e-5)
print(f"Largest difference from the oracle on a moved image: {np.abs(out - moved).max():.1e}")
