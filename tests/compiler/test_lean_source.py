"""Emitted source holds nothing that it does not use, and stays within its budgets."""

import re
from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest

import attngen as ag
from attngen.base import files
from attngen.base.dtypes import KERNEL_DTYPES
from attngen.compiler.families import FAMILIES
from attngen.compiler.families.cuda.wide_wgmma import CudaWideWgmma
from attngen.compiler.programs.append import build_append_program
from attngen.compiler.programs.merge import build_merge_program
from attngen.compiler.source.folding import folded, without_ones
from attngen.compiler.source.pruning import pruned
from attngen.conformance import specs
from attngen.program.arch import PRESETS
from tests.support.gallery import KERNELS

CAUSAL = ag.Spec(causal=True)
DECLARED = (
    r"\b(?:fn|struct|alias|using|let|var(?:<.*?>)?|#define) (\w+)|\bconst (\w+) ="
    r"|\bconst(?:expr)? \w+ (\w+) =|^DEVICE [^(]* (\w+)\("
)
FUNCTION = r"^(?:fn|DEVICE [^(]*) (\w+)\(([^{]*)\{(.*\}$|(?s:.*?)^\})"
TRIVIA = {
    "a function that returns its argument": r"\b(\w+)(?:: \w+)?\)[^{;]*\{\s*return \1;",
    "a local that is zero or a parameter": r"\b(?:let|const int) \w+ = (?:0|p\.\w+);",
    "a term that does nothing": r" (?:[*/] 1|[-+] 0)[ ,;)\]]|[(\[ ]0 \* |[(\[]0 \+ ",
}


def waste(program):
    """Found by simpler means than those that remove it."""
    code = re.sub(r"//.*", "", program.source)
    entries = re.findall(r"(?:@compute.*\nfn|__global__ void(?: __launch.*\))?)\s(\w+)\(", code)
    found = [(what, x[0]) for what, form in TRIVIA.items() for x in re.finditer(form, code)]
    words = re.findall(r"(?<![\w.])\w+", code)
    for names in re.findall(DECLARED, code, re.MULTILINE):
        name = "".join(names)
        if name not in (*entries, "alignas") and words.count(name) + code.count(f".{name}(") < 2:
            found.append(("an unused name", name))
    for name, signature, body in re.findall(FUNCTION, code, re.MULTILINE):
        parameters = re.findall(r"(\w+): " if "@group" in code else r"\w[&*]? (\w+)[,)]", signature)
        if len(re.findall(rf"DEVICE [^(]* {name}\(", code)) < 2:
            unread = set(parameters) - set(re.findall(r"(?<![\w.])\w+", body))
            found += [(f"an unread parameter of {name}", x) for x in unread]
    for name, body in re.findall(r"^struct (\w+) \{([^}]*)\}", code, re.MULTILINE):
        owner = r"\bp" if name == "Params" else ""
        if "@group" in code or name in ("Params", "Tile", "Row", "Column"):
            fields = re.findall(r"(\w+)[:;]", body)
            unread = [x for x in fields if not re.search(rf"{owner}\.{x}\b(?! = )", code)]
            found += [(f"an unread field of {name}", x) for x in unread]
            if name == "Params":
                assert fields == [x["name"] for x in program.manifest["params"]["fields"]]
    return found + [("a long line", x) for x in program.source.splitlines() if len(x) > 104]


@pytest.mark.parametrize(
    ("before", "after", "complaint"),
    [
        ("const TILE_Q", "const SPARE = 2;\nconst TILE_Q", "an unused name"),
        ("fn weight(", "fn weight(spare: i32, ", "an unread parameter of weight"),
        ("struct Tile {", "struct Tile {\n  spare: i32,", "an unread field of Tile"),
        ("return dot_product * p.scale", "p.scale; }\nfn weight(x: f32) { return x", "a function"),
        ("slot * TILE_Q;", "slot * TILE_Q / 1;", "a term that does nothing"),
    ],
)
def test_waste_is_found(before, after, complaint):
    program = ag.emit(CAUSAL)
    found = waste(replace(program, source=program.source.replace(before, after)))
    assert any(what.startswith(complaint) for what, _ in found)


def test_the_first_kernel_that_anyone_sees():
    program = ag.emit(CAUSAL, target="wgsl")
    lines = program.source.splitlines()
    assert len(lines) <= 330
    assert max(map(len, lines)) <= 100
    assert lines.index("@compute @workgroup_size(THREADS)") < 50
    assert len(program.manifest["params"]["fields"]) <= 18
    assert len(files.format_json(program.manifest).splitlines()) <= 150
    assert "slice_" not in program.source


@pytest.mark.parametrize("arch", ["portable", "sm_80", "sm_90"])
def test_contiguous_arrays_need_few_parameters(arch):
    manifest = ag.emit(replace(CAUSAL, dtype="float16"), arch=arch, contiguous=True).manifest
    assert sum(x["type"] != "pointer" for x in manifest["params"]["fields"]) <= 8
    assert not any("strides" in array for array in manifest["arrays"])


@pytest.mark.parametrize("name", KERNELS)
def test_the_gallery(name):
    spec, arch = KERNELS[name]
    assert waste(ag.emit(spec, arch=arch, schedule=ag.Schedule(decode="decode" in name))) == []


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: f"{family.target}-{family.name}")
@pytest.mark.parametrize("part", [0, *(pytest.param(n, marks=pytest.mark.wide) for n in (1, 2, 3))])
def test_every_family(family, part):
    arch = next(
        name
        for name, arch in PRESETS.items()
        if arch.target == family.target and set(family.needs) <= set(arch.features)
    )
    forms = [{}, {"contiguous": True}, {"sliced": family.target == "wgsl"}]
    found = {}
    for (name, fields), form in zip(list(specs.ALL.items())[part::4], cycle(forms), strict=False):
        spec = ag.Spec(**fields | ({"dtype": "float16"} if family.needs else {}))
        if isinstance(family, CudaWideWgmma):
            spec = replace(spec, v_head_dim=384)
        try:
            program = ag.emit(spec, arch=arch, schedule=ag.Schedule(family=family.name), **form)
        except ag.UnsupportedError:
            continue
        found[name] = waste(program)
    assert len(found) > 5
    assert {name: x for name, x in found.items() if x} == {}


@pytest.mark.parametrize("arch", ["portable", "desktop", "sm_80"])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_append_and_merge(arch, dtype):
    arch, rope = PRESETS[arch], dict(rope=specs.HALF, layout="bshd")
    everything = ("kv_lens", "page_table", "cu_seqlens_q", "q_lens", "q_positions")
    for sliced in {False, arch.target == "wgsl"}:
        assert waste(build_merge_program(arch, "float32", dtype, dtype, sliced=sliced)) == []
        for fields in (dict(takes=("kv_lens",)), dict(takes=everything, **rope)):
            spec, form = ag.Spec(dtype=dtype, **fields), dict(sliced=sliced, contiguous=sliced)
            assert waste(build_append_program(spec, arch, aligned=True, **form)) == []


@pytest.mark.parametrize(
    ("written", "lean"),
    [
        ("0 * a + b * 1 - 0", "b"),
        ("(0 + a) * b / ONE + c % ONE", "a * b"),
        ("g((a + b), c ^ 0)", "g(a + b, c)"),
        # Each of these would change its meaning.
        *((x, x) for x in ("a / ONE2 * 10", "a * b % 1", "a + 0.5", "0 - a", "a * 1.0f + 0x1")),
        *((x, x) for x in ("a == (b & c)", "a <= (b ? c : d)", "g((a < b), c > d)", "a - (b - c)")),
    ],
)
def test_folding_keeps_the_meaning(written, lean):
    form = "\nconst ONE = 1;\nfn f() {{\n  x = {};\n}}\n"
    assert folded(without_ones(form.format(written))) == form.format(lean)


def test_a_second_name_stays_if_the_first_may_change():
    code = "fn f(a: i32) {\n  var b = a;\n  let c = b;\n  b++;\n  g(c);\n}\n"
    assert folded(code) == code


def test_a_struct_that_is_read_as_bytes_keeps_its_fields():
    code = (
        "struct State {\n  int top;\n  int sum;\n};\n"
        'extern "C" __global__ void f(State& state) {\n  state.sum = 2;\n  send(&state.top);\n}\n'
    )
    assert "".join(x.code for x in pruned(code, ["f"])) == code


def test_a_constant_that_tint_would_reject_stays_hidden_from_it():
    source = ag.emit(ag.Spec(score_mod=lambda s, b, h, q, kv: s + np.log(h * 0))).source
    assert "log(runtime_float(0.0f))" in source
