"""From a template and a manifest of all that it might read, to a program with only what it does."""

from collections.abc import Collection, Mapping
from functools import reduce

from attngen.compiler.manifest.parts import Pass
from attngen.compiler.manifest.trimming import packed, trimmed
from attngen.compiler.source.folding import substituted, without_ones
from attngen.compiler.source.header import launch_lines
from attngen.compiler.source.jinja import render
from attngen.compiler.source.layout import laid_out
from attngen.compiler.source.pruning import pruned, reached
from attngen.program import Program, Record
from attngen.program.formula import Formula, names_in

_FORMS = {"//": "({} / {})", "-": "max({} - {}, 0)"}
_FORMS |= {name: name + "({}, {})" for name in ("min", "max", "ceil_div")}


def assemble(
    template: str,
    manifest: Record,
    title: list[str],
    *,
    contiguous: bool = False,
    worked_out: Collection[str] = (),
    known: Mapping[str, str] | None = None,
    beside: Collection[Pass] = (),
    **context: object,
) -> Program:
    """The kernel computes the derived sizes in `worked_out`. `known` gives fields their values.

    The passes `beside` may bring templates of their own.
    """
    manifest = packed(manifest) if contiguous else manifest
    values, functions = _sizes_in_source(
        manifest, manifest["derived"] if contiguous else worked_out
    )
    slices = manifest.get("slices", {})
    passes = [
        x for part in (manifest, slices, slices.get("survey")) if part for x in part["passes"]
    ]
    entries = [launch["entry"] for launch in passes]
    bindings = {x.get("binding", 0): x for launch in passes for x in launch["bindings"]}
    context |= dict(bindings=[x for _, x in sorted(bindings.items())], sliced=bool(slices))
    templates = dict.fromkeys([template, *(x.template for x in beside if x.template)])
    body = "\n".join(
        render(x, manifest=manifest, functions=functions, **context) for x in templates
    )
    kept = pruned(without_ones(substituted(body, values | dict(known or {}))), entries)
    manifest = trimmed(
        manifest,
        parameters={name for x in kept for owner, name in x.fields_read if owner == "p"},
        declared={entry: {x.name for x in reached(kept, [entry])} for entry in entries},
    )
    head = render(
        "wgsl/lib/head.wgsl.jinja" if manifest["target"] == "wgsl" else "cuda/lib/head.cu.jinja",
        header=title + launch_lines(manifest),
        manifest=manifest,
        **context,
    )
    return Program(laid_out(f"{head}\n{''.join(x.comment + x.code for x in kept)}"), manifest)


def _sizes_in_source(
    manifest: Record, worked_out: Collection[str]
) -> tuple[dict[str, str], list[tuple[str, str, str]]]:
    """What stands for each parameter that need not be one, and the functions that this takes."""
    types = {field["name"]: field["type"] for field in manifest["params"]["fields"]}
    is_wgsl, fixed = manifest["target"] == "wgsl", set(manifest["sizes"])
    bases = (f"{array['name']}_base" for array in manifest["arrays"])
    values = {f"p.{name}": "0" for name in bases if name not in types}
    functions = []
    # Each slice has values of its own.
    for name, formula in ({} if "slices" in manifest else manifest["derived"]).items():
        if not fixed.issuperset(names_in(formula)):
            continue
        fixed.add(name)
        code, is_wide = _code(formula, is_wgsl), types[name] == "i64"
        if isinstance(formula, int) or (isinstance(formula, str) and not is_wide):
            values[f"p.{name}"] = substituted(code, values) + "LL" * is_wide
        elif name in worked_out:
            values[f"p.{name}"] = f"{name}()" if is_wgsl else f"{name}(p)"
            functions.append((name, types[name], f"1LL * {code[1:-1]}" if is_wide else code))
    return values, functions


def _code(formula: Formula, is_wgsl: bool) -> str:
    if not isinstance(formula, list):
        return f"p.{formula}" if isinstance(formula, str) else str(formula)
    op, operands = formula[0], [_code(operand, is_wgsl) for operand in formula[1:]]
    if op == "if":
        return ("select({2}, {1}, {0})" if is_wgsl else "({} ? {} : {})").format(*operands)
    return reduce(_FORMS[op].format, operands) if op in _FORMS else f"({f' {op} '.join(operands)})"
