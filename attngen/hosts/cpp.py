"""The C++ header: CUDA source, and its manifest as straight-line code."""

import hashlib
import re
from collections.abc import Sequence
from itertools import starmap

from attngen.base import dtypes
from attngen.compiler.source.jinja import render
from attngen.hosts.arrays import callers_arrays
from attngen.hosts.bundles import Bundle, distinct_programs
from attngen.program import Program, Record
from attngen.program.formula import Formula

# For each feature, best first: when the chip being compiled for has it, and the oldest such chip.
_FEATURES = {
    "wgmma": ("defined(__CUDA_ARCH_FEAT_SM90_ALL)", "90a"),
    "mma": ("defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800", "80"),
    "mma_k8": ("defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 750", "75"),
}
_NO_FEATURE = ("defined(__CUDA_ARCH__)", "75")
_SPELLINGS = {
    **{"//": "floor_div({all})", "%": "modulo({all})", "ceil_div": "ceil_div({all})"},
    **{"*": "product({{{all}}})", "min": "least({{{all}}})", "max": "most({{{all}}})"},
    **{"-": "most({{{0} - {1}, 0}})", "if": "({0} ? {1} : {2})"},
}
_ENTRY_POINT = re.compile(r'^extern "C" (__global__ .*?\) \{\n)(.*?)^\}$', re.DOTALL | re.MULTILINE)


def header_source(name: str, bundles: list[Bundle]) -> str:
    programs, places = distinct_programs(bundles)
    support, records = render("hosts/cpp/support.h"), list(starmap(_program, enumerate(programs)))
    return render(
        "hosts/cpp/header.cuh.jinja",
        namespace=re.sub(r"[^A-Za-z0-9]+", "_", f"attngen_{name}"),
        version_namespace=f"v{_digest(support, *(f'{p.source}{p.manifest}' for p in programs))}",
        support=support,
        support_namespace=f"attngen_support_{_digest(support)}",
        nvcc_flags=_nvcc_flags(bundles),
        programs=records,
        bundles=[[records[index] for index in indices] for indices in places],
        macros=sorted({macro for record in records for macro in record["macros"]}),
        itemsize=dtypes.itemsize,
        cpp=_expression,
        braced=_braced,
    )


def _program(index: int, program: Program) -> Record:
    return {
        "name": f"{program.manifest.get('schedule', {}).get('family', 'program')}_{index}",
        "manifest": program.manifest,
        "arrays": callers_arrays(program.manifest),
        "condition": _needs([program])[0],
        "source": _embedded(program),
        "macros": re.findall(r"^#define (\w+)", program.source, re.MULTILINE),
    }


def _embedded(program: Program) -> str:
    """Entry points lose their C linkage, since every program calls its own `attention`."""
    guarded = r"static \1#if ATTNGEN_CHIP_FITS\n\2#else\n  __trap();\n#endif\n}"
    source, count = _ENTRY_POINT.subn(guarded, program.source)
    assert count == len(program.manifest["passes"])
    return source


def _needs(programs: Sequence[Program]) -> tuple[str, str]:
    used = {name for program in programs for name in program.manifest["requires"]["features"]}
    return next((needs for name, needs in _FEATURES.items() if name in used), _NO_FEATURE)


def _nvcc_flags(bundles: list[Bundle]) -> str:
    chips = sorted({_needs(bundle.programs)[1] for bundle in bundles})
    if len(chips) == 1:
        return f"-arch=sm_{chips[0]}"
    # With PTX too, for later chips.
    codes = [
        f"arch=compute_{chip},code={kind}_{chip}" for chip in chips for kind in ("sm", "compute")
    ]
    return " ".join(f"-gencode {code}" for code in codes if not code.endswith("compute_90a"))


def _expression(formula: Formula) -> str:
    if not isinstance(formula, list):
        return str(formula)
    operation, terms = formula[0], list(map(_expression, formula[1:]))
    if operation in _SPELLINGS:
        return _SPELLINGS[operation].format(*terms, all=", ".join(terms))
    return f"({f' {operation} '.join(terms)})"


def _braced(formulas: list[Formula]) -> str:
    return f"{{{', '.join(map(_expression, formulas))}}}"


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:10]
