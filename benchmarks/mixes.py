"""The batches that serving engines make, as lengths."""

import numpy as np

# Each sequence's new queries, and the keys before them.
Mix = list[tuple[int, int]]


def lengths(count: int, median: int, most: int) -> list[int]:
    drawn = np.random.default_rng(count).lognormal(np.log(median), 0.9, count)
    return drawn.astype(int).clip(1, most).tolist()


def after(queries: int, count: int, median: int, most: int = 16_000) -> Mix:
    return [(queries, keys) for keys in lengths(count, median, most)]


def fresh(sizes: list[int]) -> Mix:
    return [(size, 0) for size in sizes]


SERVING: dict[str, Mix] = {
    "4 chunks of 2,048 after 6,144": [(2048, 6144)] * 4,
    "12 prompts of ~600": fresh(lengths(12, 600, 4096)),
    "a chunk of 2,048, and 63 decodes after ~2,000": [(2048, 2048), *after(1, 63, 2000)],
    "a chunk of 512, and 127 such decodes": [(512, 4096), *after(1, 127, 2000)],
    "256 decodes after ~1,000": after(1, 256, 1000),
    "1,024 decodes after ~100": after(1, 1024, 100, 512),
    "32 drafts of 5 after ~3,000": after(5, 32, 3000),
    "a turn of 40 after 32,768": [(40, 32768)],
    "8 turns of 64 after 8,192": [(64, 8192)] * 8,
}
