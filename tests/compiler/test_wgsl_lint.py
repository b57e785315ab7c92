"""No WGSL that attngen writes holds a construct that Safari, D3D12 or Metal gets wrong."""

import re
from itertools import cycle, product
from pathlib import Path

import numpy as np
import pytest

import attngen as ag
from attngen.base.dtypes import KERNEL_DTYPES
from attngen.compiler.families import FAMILIES
from attngen.compiler.programs.append import build_append_program
from attngen.compiler.programs.merge import build_merge_program
from attngen.conformance import specs
from attngen.program.arch import PRESETS
from tests.support.wgsl_lint import complaints

ROOT = Path(__file__).parents[2]
DECLARATIONS = """
alias Rows = vec4f;
alias Same = Rows;
alias Patch = array<Rows, 4>;
struct Entry {
  one: Rows,
  many: array<Rows, 2>,
}
var<private> patches: array<Patch, 2>;
var<workgroup> entries: array<Entry, 2>;
fn other() { var x = array<f32, 4>(); }
"""
FAULTS = {
    "aliased_array_constructor": ["return Patch(a, b, c, d);", "var s = Patch();"],
    "aliased_zero_value": ["return Rows();", "var x = Same();"],
    "store_to_a_variable_component": [
        "var x = Rows(0); x[i] = 1.0;",
        "var x = vec2u(); x[i >> 1u] |= bits;",
        "var x = load(); x[order[i]]++;",
        "patches[0][i][j] = 1.0;",
        "entries[i].one[j] += 1.0;",
    ],
    "nan_test_by_comparison": [
        "if (x != x) { return; }",
        "return select(0.0, a.b, a.b == a.b);",
        "return select(select(gap, 0.0, gap < -100.0), exp(gap), gap >= -100.0);",
        "let w = select(select(g, vec2f(), g < vec2f(-9.0)), exp(g), g >= vec2f(-9.0));",
    ],
}
SOUND = """
var x = array<Rows, 4>(Rows(0), vec4f(), Rows(0), Rows(0));  // not Patch(...)
x[i] = Rows(0); x[i][2] = 1.0; patches[i][j] = x[i]; entries[i].many[j] = x[i];
if (a.x != x || x[i][j] == 0.0 || i + j == j) { return; }
"""


def rules_broken(body):
    return [rule for rule, _ in complaints(f"{DECLARATIONS}fn f() {{ {body} }}")]


@pytest.mark.parametrize(("rule", "body"), [(r, body) for r in FAULTS for body in FAULTS[r]])
def test_the_lint_catches(rule, body):
    assert rules_broken(body) == [rule]


def test_the_lint_passes_sound_forms():
    assert rules_broken(SOUND) == []


@pytest.mark.parametrize(
    ("family", "arch"),
    [
        *(
            (f.name, "desktop" if f.needs else "portable")
            for f in FAMILIES
            if f.target == "wgsl" and f.name != "matrix"
        ),
        ("matrix", "dawn-matrix"),
        ("matrix", "apple-matrix"),
    ],
)
def test_attention(family, arch):
    dtypes = ["float16"] if arch == "dawn-matrix" else KERNEL_DTYPES
    # Each variant takes the next type and size, unless it has a size of its own.
    forms = cycle(product(dtypes, (64, 7, 10)))
    for (name, fields), (dtype, dim) in zip(specs.ALL.items(), forms, strict=False):
        dim += dim % 2 * ("rope" in fields)
        spec = ag.Spec(**{"head_dim": dim} | fields | {"dtype": dtype})
        program = ag.emit(spec, arch=arch, schedule=ag.Schedule(family=family))
        assert complaints(program.source) == [], (name, dtype, dim)


@pytest.mark.parametrize(
    "arch", [PRESETS["portable"], PRESETS["desktop"]], ids=lambda arch: arch.name
)
def test_append_and_merge(arch):
    everything = ("kv_lens", "page_table", "cu_seqlens_q", "q_lens", "q_positions")
    for dtype, dim in product(KERNEL_DTYPES, (64, 6)):
        for fields in (dict(takes=("kv_lens",)), dict(takes=everything, rope=specs.HALF)):
            spec = ag.Spec(dtype=dtype, head_dim=dim, layout="bshd", **fields)
            assert complaints(build_append_program(spec, arch, aligned=True).source) == []
        assert complaints(build_merge_program(arch, "float32", dtype, dtype).source) == []


def test_a_function_that_tests_for_nan():
    def score_mod(score, b, h, q_idx, kv_idx):
        root, log = np.sqrt(score), np.log(score)
        return np.where(root != root, 1.0, np.where(log == log, log, 0.0))

    source = ag.emit(ag.Spec(score_mod=score_mod)).source
    assert complaints(source) == []
    assert source.count("is_nan(t") == 2


def test_helpers_and_the_small_shaders_of_the_runtimes():
    texts = [path.read_text("utf-8") for path in (ROOT / "templates").rglob("*.wgsl")]
    for folder, pattern, quote in (("attngen", "*.py", '"""'), ("templates", "*.js", "`")):
        files = [path.read_text("utf-8") for path in (ROOT / folder).rglob(pattern)]
        shaders = [s for text in files for s in re.split(quote, text) if "@compute" in s]
        assert shaders
        texts += shaders
    assert [found for text in texts for found in complaints(text)] == []
