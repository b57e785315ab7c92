"""Cut a manifest down to what its source reads."""

from collections.abc import Collection, Mapping

from attngen.compiler.manifest.parts import product
from attngen.program import Record
from attngen.program.formula import names_in

_PARAM_BYTES = {"i32": 4, "f32": 4, "i64": 8, "pointer": 8}


def packed(manifest: Record) -> Record:
    """The strides of the caller's arrays of rows follow from their shapes. Tables keep theirs."""
    arrays, strides = [dict(array) for array in manifest["arrays"]], {}
    for array in arrays:
        if "alignment" in array and array["role"] != "scratch":
            names = array.pop("strides")
            for axis in (2, 1, 0):
                strides[names[axis]] = product(array["shape"][axis + 1], names[axis + 1])
    return manifest | {"arrays": arrays, "derived": strides | manifest["derived"]}


def trimmed(
    manifest: Record, parameters: Collection[str], declared: Mapping[str, Collection[str]]
) -> Record:
    """`declared` has the names that each entry point reaches."""

    def used(holder: Record) -> Record:
        passes = [dict(launch) for launch in holder["passes"]]
        for launch in passes:
            names = declared[launch["entry"]]
            launch["bindings"] = [
                x for x in launch["bindings"] if "name" not in x or x["name"] in names
            ]
        inner = {key: used(holder[key]) for key in ("slices", "survey") if key in holder}
        return holder | {"passes": passes} | inner

    fields = [x for x in manifest["params"]["fields"] if x["name"] in parameters]
    result = used(manifest) | {"params": _struct(manifest["target"], fields), "derived": {}}
    needed = set(names_in(result))
    for name, formula in reversed(manifest["derived"].items()):
        needed.update(names_in(formula) if name in needed else ())
    return result | {"derived": {n: x for n, x in manifest["derived"].items() if n in needed}}


def _struct(target: str, fields: list[Record]) -> Record:
    placed, offset = [], 0
    # Widest first, so that no field needs padding before it.
    for field in sorted(fields, key=lambda field: -_PARAM_BYTES[field["type"]]):
        placed.append(field | {"offset": offset})
        offset += _PARAM_BYTES[field["type"]]
    return {"bytes": offset + -offset % (8 if target == "cuda" else 16), "fields": placed}
