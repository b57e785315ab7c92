"""One ES module for all the layers of a model, with their KV cache."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from attngen.base.errors import UnsupportedError
from attngen.compiler.source.jinja import render
from attngen.hosts.bundles import Bundle, bundles_for
from attngen.hosts.destinations import one_for_each_device, read_destination
from attngen.hosts.javascript import literal
from attngen.oracle.samples import longest_sample
from attngen.program import Program, Record
from attngen.program.schedule import Schedule
from attngen.spec import Spec, cache_type, value_dim
from attngen.spec.configs import layer_kinds
from attngen.spec.configs.layers import Config, LayerKind, query_heads
from attngen.spec.operands import SCALES
from attngen.spec.rope import switch_position

# No host reads these keys. `work` only says when to slice, and steps are never sliced.
_UNREAD = ("schema", "target", "spec", "schedule", "work")
_compact = partial(literal, separators=(",", ":"))


def cached_kinds(
    config: Config, *, dtype: str, rope: bool, kv_dtype: str | None = None
) -> list[LayerKind]:
    """The model's kinds of layer, with the specs by which they attend to their caches."""
    return [
        replace(kind, spec=_against_cache(replace(kind.spec, kv_dtype=kv_dtype), rope=rope))
        for kind in layer_kinds(config, dtype=dtype, layout="bshd")
    ]


def model_texts(config: Config, kinds: list[LayerKind], archs: Sequence[str]) -> dict[str, str]:
    """The module and its declarations, by their suffixes."""
    specs = {kind.name: kind.spec for kind in kinds}
    bundles = {name: _bundles(spec, archs) for name, spec in specs.items()}
    places = {layer: place for place, kind in enumerate(kinds) for layer in kind.layers}
    bundled = [x.destination.name for own in bundles.values() for x in own["attention"]]
    context = dict(
        dtype=kinds[0].spec.dtype,
        kv_dtype=cache_type(kinds[0].spec).name,
        shapes=[_shape(x.name, x.spec, query_heads(config, x.layers[0])) for x in kinds],
        places=sorted(places.items()),
        rotates=any(spec.rope for spec in specs.values()),
        archs=[*map(literal, dict.fromkeys(bundled))],
        longest_cache=min(longest_sample(spec) for spec in specs.values()),
        literal=literal,
        compact=_compact,
        **_shared_programs(bundles),
    )
    return {end: render(f"hosts/js/model{end}.jinja", **context) for end in (".js", ".d.ts")}


def _against_cache(spec: Spec, *, rope: bool) -> Spec:
    if not spec.causal:
        raise UnsupportedError(
            "This model's tokens see later ones, so it has no use for a KV cache. "
            "Write its kernels with `attngen emit --config ... --host js`."
        )
    rotation = spec.rope if rope else None
    # LongRoPE changes the angle of every key once a sequence is long, so those stay unrotated.
    if rotation and switch_position(rotation) is None:
        rotation = replace(rotation, rotate="q")
    takes = ("q_lens", "kv_lens", *("page_table",) * bool(spec.window))
    scales = SCALES if cache_type(spec).full_scale else ()
    return replace(spec, rope=rotation, takes=(*takes, *scales))


def _bundles(spec: Spec, archs: Sequence[str]) -> dict[str, list[Bundle]]:
    destinations = one_for_each_device([read_destination(arch, "wgsl", spec) for arch in archs])
    appended = spec if spec.rope and spec.rope.rotate == "q" else replace(spec, rope=None)
    form = dict(offsets=True, compute_scales="k_scale" in spec.takes)
    return {
        "attention": bundles_for("attention", spec, destinations, Schedule(), offsets=True),
        "append": bundles_for("append", appended, destinations, Schedule(), **form),
    }


def _shape(name: str, spec: Spec, heads: int) -> Record:
    left = spec.window[0] if spec.window else None
    return {
        "kind": name,
        "heads": heads,
        "kv_heads": heads // spec.q_heads_per_kv,
        "head_dim": spec.head_dim,
        "v_head_dim": value_dim(spec),
        "window": None if left is None else left + 1,
        "sinks": spec.sinks,
    }


def _shared_programs(kinds: dict[str, dict[str, list[Bundle]]]) -> Record:
    """Kernels have most of their WGSL and their manifests in common, so each part is kept once."""
    parts: dict[str, int] = {}
    programs: dict[str, int] = {}

    def place(value: object, pool: dict[str, int]) -> int:
        return pool.setdefault(_compact(value), len(pool))

    def part(value: object) -> int:
        if isinstance(value, dict):
            value = {key: part(x) for key, x in value.items()}
        elif isinstance(value, list | tuple):
            value = list(map(part, value))
        return place(value, parts)

    def packed(program: Program) -> object:
        manifest = {key: x for key, x in program.manifest.items() if key not in _UNREAD}
        return part(manifest), part(_declarations(program.source))

    def entry(bundle: Bundle) -> object:
        return bundle.destination, [place(packed(x), programs) for x in bundle.programs]

    listed = {
        name: {kernel: list(map(entry, bundles)) for kernel, bundles in own.items()}
        for name, own in kinds.items()
    }
    return dict(kinds=listed, programs=programs, parts=parts)


def _declarations(source: str) -> list[list[str]]:
    """The statements of each. They start in the first column."""
    code = re.sub(r"//.*", "", source).strip()
    lines = (" ".join(part.split()) for part in re.split(r"\n(?=[\w@])", code))
    return [re.split(r"(?<=[;{}]) ", re.sub(r"(?<=[,:]) ", "", line)) for line in lines]
