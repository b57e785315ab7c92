"""A manifest as hosts embed it, with the rules that docs/manifest.md gives in words spelt out.

It gains `options`, preconditions on the shapes of tables, and a `default_shape` for the page table.
"""

from collections.abc import Iterator

from attngen import formula
from attngen.formula import Formula
from attngen.program import Record

_CALLERS_ROLES = ("input", "output", "updated")
Condition = tuple[Formula, str]


def contract_of(manifest: Record) -> Record:
    arrays = {array["name"]: dict(array) for array in manifest["arrays"]}
    for array in arrays.values():
        # Hosts check the caller's arrays before they derive anything.
        if array["role"] in _CALLERS_ROLES:
            array["shape"] = [_inlined(size, manifest["derived"]) for size in array["shape"]]
    scalars, options = dict(manifest["scalars"]), ["scale"] * ("scale" in manifest["scalars"])
    if "q_offset" in arrays:
        scalars["align_end"] = 0
    elif "align_end" in scalars:
        options.append("q_offset")
    if "page_table" in arrays:
        arrays["page_table"]["default_shape"] = ["batch", ["//", "kv_len", "page_size"]]
    added = [*_table_conditions(manifest, arrays), *_alignment_conditions(manifest, options)]
    conditions = [{"holds": holds, "message": message} for holds, message in added]
    return {key: value for key, value in manifest.items() if key != "spec"} | {
        "options": options,
        "scalars": scalars,
        "arrays": list(arrays.values()),
        "preconditions": conditions + manifest["preconditions"],
    }


def callers_arrays(contract: Record) -> list[Record]:
    """Each with a `summary` for a comment, and whether the caller must give its shape."""
    return [
        array | {"summary": _summary(array), "needs_shape": _needs_shape(array)}
        for array in contract["arrays"]
        if array["role"] in _CALLERS_ROLES
    ]


def shape_of(array: Record) -> list[Formula]:
    """The shape that an array has if the caller gives none."""
    return list(array.get("default_shape") or array["shape"])


def _inlined(size: Formula, derived: Record) -> Formula:
    if isinstance(size, list):
        return [size[0], *(_inlined(operand, derived) for operand in size[1:])]
    return _inlined(derived[size], derived) if isinstance(size, str) and size in derived else size


def _needs_shape(array: Record) -> bool:
    return f"{array['name']}_size0" in shape_of(array)


def _summary(array: Record) -> str:
    shape = ", ".join(map(formula.as_text, shape_of(array)))
    return f"{array['dtype']}[{shape}], {array['role']}"


def _table_conditions(manifest: Record, arrays: dict[str, Record]) -> Iterator[Condition]:
    """Kernels clamp indices, so a table of the wrong shape would give wrong numbers in silence."""
    if "page_table" in arrays:
        yield ["<=", 1, ["min", "pages", "page_size"]], "pages and page_size must be at least 1"
        yield (
            ["==", ["%", "kv_len", "page_size"], 0],
            "kv_len must be the width of page_table times page_size",
        )
    if "cu_seqlens_q" in arrays:
        yield ["<=", 1, "batch"], "batch must count at least one packed sequence"
    for name, array in arrays.items():
        shape = array["shape"]
        if name in ("mask", "bias"):
            yield (
                _broadcasts(shape, arrays),
                f"{name} must broadcast to [batch, heads, q_len, kv_len]",
            )
        elif name in ("q_positions", "kv_positions"):
            side = name.removesuffix("_positions")
            lines = _one_or(shape[0], 1 if f"cu_seqlens_{side}" in arrays else "batch")
            yield (
                ["min", lines, ["==", shape[1], f"{side}_len"]],
                f"{name} must have the shape [{side}_len], or [batch, {side}_len] if not packed",
            )
        elif name in ("rope_cos", "rope_sin"):
            spec = manifest["spec"]
            pairs = (spec["rope"]["dim"] or spec["head_dim"] - spec["rope"]["dim_offset"]) // 2
            rows = ["<=", 1, shape[0]] if name == "rope_cos" else ["==", shape[0], "rope_cos_size0"]
            yield (
                ["min", rows, ["==", shape[1], pairs]],
                f"rope_cos and rope_sin must both have the shape [positions, {pairs}]",
            )
        elif name.startswith("in_") and shape:
            no_pairs = ["==", ["min", "batch", "heads", "q_len", "kv_len"], 0]
            yield ["max", no_pairs, ["min", 1, *shape]], f"{name} must not be empty"


def _one_or(size: Formula, full: Formula) -> Formula:
    return ["max", ["==", size, 1], ["==", size, full]]


def _broadcasts(shape: list[Formula], arrays: dict[str, Record]) -> Formula:
    rules = [_one_or(shape[0], "batch"), _one_or(shape[1], "heads")]
    for size, side in zip(shape[2:], ("q", "kv"), strict=True):
        # Indices restart in each packed sequence, and only the device knows the longest.
        covers_some: Formula = ["<=", ["min", 1, f"{side}_len"], size]
        packed = f"cu_seqlens_{side}" in arrays
        rules.append(covers_some if packed else _one_or(size, f"{side}_len"))
    return ["min", *rules]


def _alignment_conditions(manifest: Record, options: list[str]) -> Iterator[Condition]:
    """As in Python, a function of `q_idx` gets no default for where the queries stand."""
    spec = manifest.get("spec", {})
    steps = [step for role in ("mask_mod", "score_mod") for step in spec.get(role) or ()]
    if "q_offset" not in options or spec["causal"] or spec["window"]:
        return
    if ["var", "q_idx"] in steps:
        lengths_vary = not {"q_lens", "kv_lens", "cu_seqlens_q"}.isdisjoint(spec["takes"])
        yield (
            ["max", "offset_is_given", 0 if lengths_vary else ["==", "q_len", "kv_len"]],
            "a function reads q_idx and the lengths may differ, so q_offset must say where the "
            "queries stand: 0 at the first key, or at the end",
        )
