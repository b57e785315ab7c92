"""The arrays that a host's caller provides."""

from attngen.program import Record, formula


def callers_arrays(manifest: Record) -> list[Record]:
    """Each with a `summary` for a comment, and the shape that the sizes give it, or None."""
    found = []
    for array in manifest["arrays"]:
        if array["role"] in ("input", "output", "updated"):
            shape = array.get("default_shape", array["shape"])
            is_known = all(size in manifest["sizes"] for size in shape if isinstance(size, str))
            summary = f"{array['dtype']}[{', '.join(map(formula.as_text, shape))}], {array['role']}"
            found.append(array | {"summary": summary, "known_shape": shape if is_known else None})
    return found
