"""A manifest as hosts embed it, with the rules that docs/manifest.md gives in words spelt out.

It gains `options`, further preconditions, and a `default_shape` for the page table.
"""

from attngen.hosts.preconditions import call_checks
from attngen.program import Record, formula
from attngen.program.formula import Formula

_CALLERS_ROLES = ("input", "output", "updated")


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
    conditions = [{"holds": holds, "message": message} for holds, message in call_checks(manifest)]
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
