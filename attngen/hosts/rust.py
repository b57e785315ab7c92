"""The Rust file: WGSL source, and its manifests as tables of functions."""

from collections.abc import Iterator

from attngen.base import dtypes
from attngen.base.errors import UnsupportedError
from attngen.compiler.source.jinja import render
from attngen.hosts.arrays import callers_arrays
from attngen.hosts.bundles import Bundle, distinct_programs
from attngen.program import Program, Record
from attngen.program.formula import Formula, names_in
from attngen.runtime.webgpu import probes

_SPELLINGS = {
    **{"+": "sum(&[{}])", "*": "product(&[{}])", "min": "least(&[{}])", "max": "most(&[{}])"},
    **{"-": "excess({})", "//": "quotient({})", "%": "remainder({})", "ceil_div": "ceil_div({})"},
    **{"<=": "at_most({})", "==": "equal({})", "if": "choose({})"},
}
_SUPPLIED = ("max_binding_bytes", "max_work", "offset_is_given", "slice")


def file_source(bundles: list[Bundle]) -> str:
    for bundle in bundles:
        if any("matrix_size" in x.manifest["requires"] for x in bundle.programs):
            raise UnsupportedError(
                f"The kernels of {bundle.destination.name} use Dawn's subgroup matrices, which "
                "wgpu cannot run. For --host rust, leave that --arch out."
            )
    usual, places = distinct_programs(bundles)
    names = [f"{_family(program)}_{index}" for index, program in enumerate(usual)]
    programs = []
    for name, program in zip(names, usual, strict=True):
        assert program.sliced
        programs += [_program(name, program), _program(f"{name}_sliced", program.sliced)]
    return render(
        "hosts/rust/module.rs.jinja",
        arrays=programs[0]["arrays"],
        programs=programs,
        bundles=[(b, [names[i] for i in at]) for b, at in zip(bundles, places, strict=True)],
        values=dict(pair for program in programs for pair in _values(program)),
        probes=probes,
        itemsize=dtypes.itemsize,
        defined_by=_defined_by,
        pools_of=_pools_of,
        rust=_expression,
        function=_function,
        text=_text,
    )


def _family(program: Program) -> str:
    return str(program.manifest.get("schedule", {}).get("family", "program"))


def _program(name: str, program: Program) -> Record:
    arrays, scalars = callers_arrays(program.manifest), dict(program.manifest["scalars"])
    for array in arrays:
        scalars |= array.get("sets", {})
    return vars(program) | {"name": name, "arrays": arrays, "scalars": scalars}


def _values(program: Record) -> Iterator[tuple[str, str]]:
    """Each name that gets a value, with its type. rustc refuses a formula that reads another."""
    manifest = program["manifest"]
    slices = manifest.get("slices", {"derived": {}, "each": {}, "windows": {}})
    names = [*manifest["sizes"], *_SUPPLIED, *manifest["derived"], *slices["derived"]]
    names += [*slices["each"], *(f"{name}_base" for name in slices["windows"])]
    names += [name for array in program["arrays"] for name in _defined_by(array, manifest)]
    names += [f"{name}_start" for members in _pools_of(manifest).values() for name in members]
    yield from ((name, "i64") for name in names)
    yield from (
        (n, "f32" if isinstance(x, float) else "i64") for n, x in program["scalars"].items()
    )


def _defined_by(array: Record, manifest: Record) -> dict[str, str]:
    return {
        name: f"{key}[{axis}]"
        for key in ("shape", "strides")
        for axis, name in enumerate(array.get(key, ()))
        if isinstance(name, str) and name not in manifest["sizes"]
    }


def _pools_of(manifest: Record) -> dict[str, list[str]]:
    passes = manifest["passes"] + manifest.get("slices", {}).get("passes", [])
    bindings = [binding for launch in passes for binding in launch["bindings"]]
    return {x["name"]: x["arrays"] for x in bindings if len(x.get("arrays", ())) > 1}


def _expression(formula: Formula) -> str:
    if isinstance(formula, list):
        return _SPELLINGS[formula[0]].format(", ".join(map(_expression, formula[1:])))
    if isinstance(formula, float):
        # Rounded as other hosts round it, in no more digits than float32 holds.
        return str(dtypes.numpy_dtype("float32").type(formula))
    return f"v.{formula}" if isinstance(formula, str) else str(formula)


def _function(formulas: list[Formula], around: str = "%s") -> str:
    parameter = "v" if any(names_in(formulas)) else "_"
    return f"|{parameter}| {around % ', '.join(map(_expression, formulas))}"


def _text(text: str) -> str:
    """A string literal. Line ends stay as they are, so that a kernel's source can be read."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    letters = (x if x.isprintable() or x == "\n" else f"\\u{{{ord(x):x}}}" for x in escaped)
    return f'"{"".join(letters)}"'
