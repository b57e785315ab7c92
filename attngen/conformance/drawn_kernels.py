"""A whole spec, arch and schedule for a family, drawn at random."""

import contextlib
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from attngen.base.dtypes import KERNEL_DTYPES
from attngen.base.errors import InputError, UnsupportedError
from attngen.compiler.families import choose
from attngen.conformance.random_functions import INPUTS, random_function
from attngen.conformance.specs import hiding_score, table_alibi
from attngen.conformance.subject import Subject
from attngen.program.arch import PRESETS, Arch
from attngen.program.schedule import K_ROTATIONS, Schedule
from attngen.spec import LAYOUTS, MAX_HEAD_DIM, Input, Spec, scaling, value_dim, variants
from attngen.spec.caches import CACHE_TYPES
from attngen.spec.operands import SCALES
from attngen.spec.rope import STYLES, Rope

Fields = dict[str, Any]

_MODEL_SIZES = (16, 32, 64, 64, 72, 80, 96, 128, 128, 192, 256)
_GROUPS = (1, 1, 1, 2, 2, 3, 4, 7, 8, 20)
# Beside a family's own values. Most are refused by most families.
_ODD_KNOBS = dict(
    tile_q=(1, 2, 3, 5, 7, 12, 16, 20, 32, 48, 96),
    tile_kv=(1, 2, 3, 5, 12, 16, 20, 48, 80, 144, 256),
    threads=(8, 24, 32, 64, 96, 160, 224, 384, 512),
    lanes=(1, 2, 4),
    stages=(2, 3, 4, 5, 8),
)
# In a thread of a team: floats of Q and output, and elements of a staged tile. Both are unrolled,
# and a driver takes minutes to compile many more.
_MOST_REGISTERS, _MOST_STAGED = 256, 48
# Likewise for a head size, where a CPU driver spells out each product of subgroup matrices.
_LARGEST_EMULATED = 40
_ATTEMPTS = 10_000


def draw_kernel(subject: Subject, rng: random.Random) -> tuple[Spec, str | None, Schedule]:
    """What the family refuses is drawn again."""
    arch_name = _arch(subject, rng)
    arch = subject.offered(arch_name)

    def served(draw: Callable[[], Spec]) -> Spec:
        for _ in range(_ATTEMPTS):
            if _serves(spec := draw(), arch, subject.schedule()):
                return spec
        raise UnsupportedError(f"{subject.name} refused {_ATTEMPTS} random specs in a row.")

    # Sizes come first, since they are refused most often and cost the least to draw.
    largest = _LARGEST_EMULATED if arch.matrix_size and subject.is_software else MAX_HEAD_DIM
    plain = served(lambda: _sizes(rng, largest))
    spec = served(lambda: replace(plain, **_features(rng, plain.head_dim)))
    if rng.random() < 0.3:
        spec = _with_cache(rng, spec, lambda x: _serves(x, arch, subject.schedule()))
    return spec, arch_name, _schedule(subject, rng, spec, arch)


def _with_cache(rng: random.Random, spec: Spec, serves: Callable[[Spec], bool]) -> Spec:
    """Or `spec` itself, if no cache that is drawn suits its sizes and the family."""
    for _ in range(2 * len(CACHE_TYPES)):
        fields: Fields = dict(kv_dtype=rng.choice(list(CACHE_TYPES)), v_in_k=rng.random() < 0.3)
        scales = [name for name in SCALES if rng.random() < 0.6]
        with contextlib.suppress(InputError):
            if serves(cached := replace(spec, **fields, takes=(*spec.takes, *scales))):
                return cached
    return spec


def _arch(subject: Subject, rng: random.Random) -> str | None:
    if not subject.is_offered_by(None):
        return subject.arch
    # A preset with subgroup matrices may stand for another runtime.
    presets = [n for n, a in PRESETS.items() if a.target == subject.target and not a.matrix_size]
    offering = [name for name in presets if subject.is_offered_by(name)]
    return rng.choice([None, *offering] if rng.random() < 0.7 else [None])


def _serves(spec: Spec, arch: Arch, schedule: Schedule) -> bool:
    try:
        _, plan = choose(spec, arch, schedule)
    except UnsupportedError:
        return False
    if not plan.lanes:
        return True
    width = spec.head_dim + value_dim(spec)
    rows = plan.split.unit_rows if plan.split else plan.tile_q * plan.lanes // plan.threads
    staged = plan.tile_kv * width * (arch.target == "wgsl" and not plan.split)
    return rows * width <= _MOST_REGISTERS * plan.lanes and staged <= _MOST_STAGED * plan.threads


def _sizes(rng: random.Random, largest: int) -> Spec:
    def size() -> int:
        eights, small, any_size = 8 * rng.randint(1, 32), rng.randint(1, 40), rng.randint(1, 512)
        (drawn,) = rng.choices([rng.choice(_MODEL_SIZES), eights, small, any_size], (4, 2, 5, 1))
        return drawn if drawn <= largest else size()

    return Spec(
        head_dim=size(),
        v_head_dim=size() if rng.random() < 0.35 else None,
        dtype=rng.choice(KERNEL_DTYPES),
    )


def _features(rng: random.Random, head_dim: int) -> Fields:
    # Some kernels are nearly plain, as real ones are, and some have nearly everything.
    richness = rng.choice((0.15, 0.3, 0.55))

    def sometimes() -> bool:
        return rng.random() < richness

    def distance() -> int | None:
        return rng.choice(
            [None, 0, rng.randint(1, 300), 2 ** rng.randint(3, 8) - rng.randint(0, 1)]
        )

    fields: Fields = dict(
        layout=rng.choice(LAYOUTS),
        q_heads_per_kv=rng.choice(_GROUPS),
        scale=rng.choice((1.0, 0.3, 0.01, -0.2)) if sometimes() else None,
        causal=rng.random() < 0.45,
        window=(distance(), distance()) if sometimes() else None,
        softcap=rng.choice((0.5, 5, 30, 50)) if sometimes() else None,
        sinks=sometimes(),
        inputs={},
    )
    for role, draw in (("mask_mod", _mask_mod), ("score_mod", _score_mod)):
        if sometimes():
            fields[role], inputs = draw(rng)
            fields["inputs"] |= inputs
    takes = [name for name in ("q_lens", "kv_lens", "q_offset", "mask", "bias") if sometimes()]
    takes += ["lse"] * (rng.random() < 0.5)
    packed, paged = rng.random() < 0.25, rng.random() < 0.25
    if packed:
        fields["layout"] = "bshd"
        takes += ["cu_seqlens_q", *["cu_seqlens_kv"] * (not paged)]
    if paged:
        takes += ["page_table", *["kv_lens"] * (rng.random() < 0.7)]
    if head_dim > 1 and rng.random() < 0.35:
        rope = fields["rope"] = _rope(rng, head_dim)
        optional = ["q_positions", *["kv_positions"] * (rope.rotate == "qk")]
        optional += ["rope_tables"] * (rope.scaling is None)
        takes += [name for name in optional if rng.random() < 0.4]
    if "bias" in takes:
        fields["bias_dtype"] = rng.choice(KERNEL_DTYPES)
    return fields | {"takes": takes}


def _random_function(rng: random.Random, kind: str) -> tuple[variants.Mod, dict[str, Input]]:
    tables = rng.random() < 0.5
    return random_function(rng.getrandbits(32), kind, tables=tables), INPUTS if tables else {}


def _mask_mod(rng: random.Random) -> tuple[variants.Mod, dict[str, Input]]:
    if rng.random() < 0.55:
        return _random_function(rng, "B")
    size, small = rng.randint(1, 200), rng.randint(1, 9)
    return rng.choice(
        [
            (variants.documents(), {"document_ids": Input("int32", 1)}),
            (variants.documents(batched=True), {"document_ids": Input("int32", 2)}),
            (variants.prefix_lm(), {"prefix_lens": Input("int32", 1)}),
            (variants.prefix_lm(size), {}),
            (variants.chunks(size), {}),
            (variants.sink_window(sink_tokens=small, left=size), {}),
            (variants.dilated(stride=small, reach=size), {}),
            (variants.neighbourhood_2d(height=size, width=3 * small, radius=small // 3), {}),
        ]
    )


def _score_mod(rng: random.Random) -> tuple[variants.Mod, dict[str, Input]]:
    if rng.random() < 0.55:
        return _random_function(rng, "F")
    t5_bias = variants.t5_bias(bidirectional=rng.random() < 0.5)
    functions: list[tuple[variants.Mod, dict[str, Input]]] = [
        (variants.alibi(rng.randint(1, 24)), {}),
        (table_alibi, {"slopes": Input("float32", 1)}),
        (t5_bias, {"relative_bias": Input("float32", 2)}),
        (hiding_score, {}),
    ]
    return rng.choice(functions)


def _rope(rng: random.Random, head_dim: int) -> Rope:
    pairs = head_dim // 2 if rng.random() < 0.5 else rng.randint(1, head_dim // 2)
    spare = head_dim - 2 * pairs
    rotate = rng.choice(("qk", "qk", "q"))
    factor, length = rng.choice((2, 8, 40)), rng.choice((16, 100, 300, 4096))
    short, long = ([rng.uniform(1, top) for _ in range(pairs)] for top in (2, 30))
    convention = rng.choice(scaling.CONVENTIONS)
    schedules = [
        scaling.Linear(factor),
        scaling.Llama3(factor, length),
        scaling.YaRN(factor, length, truncate=rng.random() < 0.5, convention=convention),
        scaling.LongRoPE(short, convention=convention),
        scaling.LongRoPE(short, long if rotate == "qk" else None, length, factor),
        scaling.LongRoPE(short, long if rotate == "qk" else None, length),
        scaling.Frequencies([rng.uniform(-4, 4) for _ in range(pairs)], rng.choice((1, 0.7))),
    ]
    return Rope(
        style=rng.choice(STYLES),
        base=rng.choice((100, 10_000, 500_000)),
        dim=2 * pairs,
        dim_offset=rng.choice((0, spare, rng.randint(0, spare))),
        scaling=rng.choice(schedules) if rng.random() < 0.55 else None,
        rotate=rotate,
    )


def _schedule(subject: Subject, rng: random.Random, spec: Spec, arch: Arch) -> Schedule:
    """Sets one knob at a time, to a value that the family serves beside those set before."""
    own = subject.family.knobs if subject.family else {}
    choices: Fields = {name: [*own.get(name, ()), *odd] for name, odd in _ODD_KNOBS.items()}
    choices["k_rotation"] = list(K_ROTATIONS)
    schedule, boldness = subject.schedule(), rng.choice((0, 0.5, 0.9, 0.9))
    for name in rng.sample(list(choices), len(choices)):
        if rng.random() < boldness:
            values = rng.sample(choices[name], len(choices[name]))
            changed = (replace(schedule, **{name: value}) for value in values)
            schedule = next((s for s in changed if _serves(spec, arch, s)), schedule)
    return schedule
