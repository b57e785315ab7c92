"""docs/support.md, from asking each family what it takes. Run as a module, it writes the page."""

from pathlib import Path

import attngen as ag
from attngen.base.dtypes import KERNEL_DTYPES
from attngen.compiler.families import FAMILIES, choose
from attngen.compiler.families.base import CACHE_FEATURES, WITH_DROPOUT
from attngen.program.arch import PRESETS

PATH = Path(__file__).parents[2] / "docs" / "support.md"

PAGE = """# What runs where

Every spec runs on every `arch`: what a fast family refuses goes to a general one.
[Limits](limits.md) has the sizes, and [Architecture](architecture.md#families) how each family
works. `make generated` writes this page from the code.

## The family that each arch chooses

At head size 128, for prefill and then for decoding.
[Pages and packed sequences](serving.md) may get another.

{archs}

## What each family takes

All take `causal`, windows, lengths, grouped heads, packed sequences, `softcap`, sinks, `mask`,
`bias`, custom functions, RoPE, `key_blocks`, `dropout` and `lse`, except as shown. "Caches" are
[those of another type, with scales or with a latent](caches.md), whose keys may have 576 columns.
[Gradients](training.md#the-kernels) have families of their own.

{families}
"""

ROPE = ag.Rope(style="half")


def table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def chosen(arch, dtype, **schedule):
    spec = ag.Spec(
        head_dim=schedule.pop("head_dim", 128), dtype=dtype, rope=schedule.pop("rope", None)
    )
    try:
        return choose(spec, arch, ag.Schedule(**schedule))[0].name
    except ag.UnsupportedError:
        return None


def arch_row(arch):
    pairs = [[chosen(arch, dtype, decode=d) for d in (False, True)] for dtype in KERNEL_DTYPES]
    return [f"`{arch.name}`", *("`{}`, `{}`".format(*pair) for pair in pairs)]


def family_rows(family):
    """For the first preset that offers it. Each kind of matrix has limits of its own."""
    archs = [arch for arch in PRESETS.values() if arch.target == family.target]
    able = [arch for arch in archs if set(family.needs) <= set(arch.features)]
    return [family_row(family, arch) for arch in (able if able[0].matrix_size else able[:1])]


def family_row(family, arch):
    types = [dtype for dtype in KERNEL_DTYPES if chosen(arch, dtype, family=family.name)]
    dims = [n for n in range(1, 513) if chosen(arch, types[0], family=family.name, head_dim=n)]
    regular = [n for count, n in enumerate(dims, 1) if n == count * dims[0]]
    sizes = f"{'any' if dims[0] == 1 else f'multiples of {dims[0]}'}, up to {regular[-1]}"
    sizes += "".join(f"; {n}" for n in dims[len(regular) :])
    refused = [f"`{name}`" for name in sorted(WITH_DROPOUT - family.accepts)]
    if not CACHE_FEATURES & family.accepts:
        refused.append("caches")
    elif {"mma", "wgmma"} & set(family.needs):
        refused.append("[some caches](caches.md#which-kernel-runs)")
    refused += ['`k_rotation="inline"`'] * ("inline" not in family.k_rotations)
    if "float32" in types and not chosen(arch, "float32", family=family.name, rope=ROPE):
        refused.append("`rope` in float32")
    return [f"`{family.name}`", f"`{arch.name}`", ", ".join(types), sizes, ", ".join(refused)]


def page():
    return PAGE.format(
        archs=table(["`arch`", *KERNEL_DTYPES], map(arch_row, PRESETS.values())),
        families=table(
            ["Family", "From", "Types", "Head sizes", "Refuses"],
            [row for family in FAMILIES for row in family_rows(family)],
        ),
    )


if __name__ == "__main__":
    PATH.write_text(page(), "utf-8")
