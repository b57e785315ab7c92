"""The keys that a host needs if it is to serve callers with no rule of its own."""

from attngen.compiler.manifest.checks import call_checks
from attngen.program import Record, faults
from attngen.program.formula import replaced
from attngen.spec import spec_from_record

_ARRAY_RULES: dict[str, Record] = {
    "page_table": {"default_shape": ["batch", ["//", "kv_len", "page_size"]]},
    "key_blocks": {"needs_all_axes": True},
    "q_offset": {"sets": {"align_end": 0}},
}


def completed(manifest: Record) -> Record:
    arrays = {x["name"]: _with_rules(x, manifest["derived"]) for x in manifest["arrays"]}
    spec = spec_from_record(manifest["spec"]) if "spec" in manifest else None
    attends = "schedule" in manifest
    checks = call_checks(spec, arrays, attends=attends) if spec else ()
    added: Record = {
        "arrays": list(arrays.values()),
        "options": [name for name in ("scale", "q_offset") if attends and name not in arrays],
        "checks": [{"holds": holds, "message": message} for holds, message in checks],
    }
    if "fault_address" in manifest["scalars"]:
        # All of them, since programs may share the word.
        added["faults"] = list(faults.FAULTS.values())
    return manifest | added


def _with_rules(array: Record, derived: Record) -> Record:
    shape = array["shape"]
    if array["role"] in ("input", "output", "updated"):
        # Hosts check the caller's arrays before they derive anything.
        for definition in reversed(derived.items()):
            shape = [replaced(size, [definition]) for size in shape]
    rules = {"needs_all_axes": True} if array["name"].startswith("in_") else {}
    return array | {"shape": shape} | _ARRAY_RULES.get(array["name"], rules)
