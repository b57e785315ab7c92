"""The C++ header: CUDA source, and its manifest as straight-line code."""

import hashlib
import re
from collections.abc import Iterator

from attngen.base import dtypes
from attngen.compiler.source.jinja import render
from attngen.hosts.bundles import Bundle, distinct_programs
from attngen.hosts.contract import callers_arrays, contract_of, shape_of
from attngen.program import Program, Record
from attngen.program.formula import Formula
from attngen.spec.operands import MAX_LENGTH

# For each feature, best first: when the chip being compiled for has it, and the oldest such chip.
_FEATURES = {
    "wgmma": ("defined(__CUDA_ARCH_FEAT_SM90_ALL)", "90a"),
    "mma": ("defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800", "80"),
    "mma_k8": ("defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 750", "75"),
}
_NO_FEATURE = ("defined(__CUDA_ARCH__)", "75")
_FUNCTIONS = {"//": "floor_div", "%": "modulo", "ceil_div": "ceil_div"}
_FOLDS = {"*": "product", "min": "least", "max": "most"}
_ENTRY_POINT = re.compile(r'^extern "C" (__global__ .*?\) \{\n)(.*?)^\}$', re.DOTALL | re.MULTILINE)


def header_source(name: str, bundles: list[Bundle]) -> str:
    programs, choices = distinct_programs(bundles)
    names = [
        f"{program.manifest.get('schedule', {}).get('family', 'program')}_{index}"
        for index, program in enumerate(programs)
    ]
    contract, support = contract_of(programs[0].manifest), render("hosts/cpp/support.h")
    return render(
        "hosts/cpp/header.cuh.jinja",
        namespace=re.sub(r"[^A-Za-z0-9]+", "_", f"attngen_{name}"),
        version_namespace=f"v{_digest(support, *(f'{p.source}{p.manifest}' for p in programs))}",
        support=support,
        support_namespace=f"attngen_support_{_digest(support)}",
        nvcc_flags=_nvcc_flags(bundles),
        contract=contract,
        arrays=callers_arrays(contract),
        programs=list(map(_program, names, programs)),
        bundles=[[(when, names[index]) for when, index in chosen] for chosen in choices],
        macros=sorted({macro for program in programs for macro in _macros(program)}),
        largest_offset=MAX_LENGTH,
        cpp=_expression,
        braced=_braced,
    )


def _program(name: str, program: Program) -> Record:
    contract = contract_of(program.manifest)
    given = {array["name"]: array for array in callers_arrays(contract)}
    return {
        "name": name,
        "contract": contract,
        "condition": _needs([program])[0],
        "source": _embedded(program),
        "macros": _macros(program),
        "declarations": {key: _declaration(array) for key, array in given.items()},
        "defined_by": {key: list(_defined_by(array)) for key, array in given.items()},
        "scratch": [
            array | {"bytes": ["*", *array["shape"], dtypes.itemsize(array["dtype"])]}
            for array in contract["arrays"]
            if array["name"] not in given
        ],
    }


def _embedded(program: Program) -> str:
    """Entry points lose their C linkage, since every program calls its own `attention`."""
    guarded = r"static \1#if ATTNGEN_CHIP_FITS\n\2#else\n  __trap();\n#endif\n}"
    source, count = _ENTRY_POINT.subn(guarded, program.source)
    assert count == len(program.manifest["passes"])
    return source


def _macros(program: Program) -> list[str]:
    return re.findall(r"^#define (\w+)", program.source, re.MULTILINE)


def _needs(programs: list[Program]) -> tuple[str, str]:
    used = {name for program in programs for name in program.manifest["requires"]["features"]}
    return next((needs for name, needs in _FEATURES.items() if name in used), _NO_FEATURE)


def _nvcc_flags(bundles: list[Bundle]) -> str:
    chips = sorted({_needs([program for _, program in bundle.programs])[1] for bundle in bundles})
    if len(chips) == 1:
        return f"-arch=sm_{chips[0]}"
    # With PTX too, for later chips.
    codes = [
        f"arch=compute_{chip},code={kind}_{chip}" for chip in chips for kind in ("sm", "compute")
    ]
    return " ".join(f"-gencode {code}" for code in codes if not code.endswith("compute_90a"))


def _declaration(array: Record) -> str:
    form = "ROWS" if "alignment" in array else "TABLE" if "strides" in array else "PACKED"
    size, rank = dtypes.itemsize(array["dtype"]), len(array["shape"])
    least_rank = rank if array["name"].startswith("in_") else 0
    known = "std::nullopt" if array["needs_shape"] else f"Axes{_braced(shape_of(array))}"
    return f"Form::{form}, {size}, {array.get('alignment', size)}, {least_rank}, {rank}, {known}"


def _defined_by(array: Record) -> Iterator[tuple[str, str]]:
    """The names that take their values from this array, each with the member that holds it."""
    for axis, stride in enumerate(array.get("strides", ())):
        if "alignment" not in array:
            yield array["shape"][axis], f"shape[{axis}]"
        if isinstance(stride, str):
            yield stride, f"strides[{axis}]"


def _expression(formula: Formula) -> str:
    if not isinstance(formula, list):
        return str(formula)
    operation, *operands = formula
    if operation in _FOLDS:
        return f"{_FOLDS[operation]}({_braced(operands)})"
    terms = [_expression(operand) for operand in operands]
    if operation in _FUNCTIONS:
        return f"{_FUNCTIONS[operation]}({', '.join(terms)})"
    if operation == "-":
        return "most({{{} - {}, 0}})".format(*terms)
    if operation == "if":
        return "({} ? {} : {})".format(*terms)
    return f"({f' {operation} '.join(terms)})"


def _braced(formulas: list[Formula]) -> str:
    return f"{{{', '.join(map(_expression, formulas))}}}"


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:10]
