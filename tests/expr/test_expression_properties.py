"""Random functions: their printed code computes what they do, and bounds never hide a pair."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import attngen as ag
from attngen.compiler.lowering import lower
from attngen.conformance.random_functions import INPUTS, TABLES, random_function
from attngen.expr.evaluate import evaluate
from attngen.expr.node import apply, var
from attngen.expr.numbers import as_numbers, as_table
from attngen.expr.printer import Printer
from attngen.expr.table_bounds import table_bounds
from attngen.expr.trace import call_with_tables
from attngen.runtime import open_device
from attngen.spec.operands import user_table_name

HELPERS = Path(__file__).parents[2] / "templates"
B, H, FIRST_Q, SIDE = 1, 2, -20, 64
Q_IDX, KV_IDX = np.arange(FIRST_Q, FIRST_Q + SIDE)[:, None], np.arange(SIDE)[None, :]
FLAT_TABLES = {user_table_name(name): np.ravel(table) for name, table in TABLES.items()}
PARAMETERS = {
    f"{user_table_name(name)}_{what}{axis}": value
    for name, table in TABLES.items()
    for axis in range(table.ndim)
    for what, value in (
        ("size", table.shape[axis]),
        ("stride", table.strides[axis] // table.itemsize),
    )
}
SCALARS = PARAMETERS | dict(b=B, h=H, dot=0.0, scale=1.0, valid_keys=SIDE)
BATCHES = [0, 1, *(pytest.param(batch, marks=pytest.mark.wide) for batch in range(2, 30))]


def called(function, kind, q_idx=Q_IDX, kv_idx=KV_IDX):
    """What the user's own function gives, with no tracing."""
    arguments = map(as_numbers, (*[0.0] * (kind != "B"), B, H, q_idx, kv_idx))
    tables = {name: as_table(np.asarray(table)) for name, table in TABLES.items()}
    with np.errstate(all="ignore"):
        values = np.asarray(call_with_tables(function, arguments, tables))
    return np.broadcast_to(values, (q_idx.size, kv_idx.size))


def lowered_as_float(function, kind):
    if kind == "B":
        return apply("to_float", lower(ag.Spec(mask_mod=function, inputs=INPUTS)).mask)
    return lower(ag.Spec(score_mod=function, inputs=INPUTS)).score or var("dot", "float")


def printed(target, nodes):
    """The helpers that `nodes` need, and a function body for each."""
    printer = Printer(target)
    names = {var(name): name for name in ("q_idx", "kv_idx")}
    codes = [printer.print([node], names) for node in nodes]
    files = [
        next((HELPERS / target / "helpers").glob(f"{name}.*")) for name in sorted(printer.helpers)
    ]
    bodies = ["\n".join([*code.lines, f"return {code.result};"]) for code in codes]
    return "\n".join(file.read_text() for file in files), bodies


def listed(values):
    return ", ".join(str(value).lower() for value in np.asarray(values).tolist())


def run_wgsl(nodes, folder):
    helpers, bodies = printed("wgsl", nodes)
    types = {"b": "bool", "i": "i32", "f": "f32"}
    fields = ", ".join(f"{k}: {types[np.asarray(x).dtype.kind]}" for k, x in SCALARS.items())
    parts = [f"struct Params {{ {fields} }}", "var<private> p: Params;", helpers]
    for name, table in FLAT_TABLES.items():
        kind = types[table.dtype.kind]
        values = f"var values = array<{kind}, {table.size}>({listed(table)});"
        parts.append(f"fn read_{name}(i: i32) -> {kind} {{ {values} return values[i]; }}")
    parts += [
        f"fn case{i}(q_idx: i32, kv_idx: i32) -> f32 {{\n{b}\n}}" for i, b in enumerate(bodies)
    ]
    calls = "\n".join(
        f"results[{i * SIDE**2}u + place] = case{i}(i32(id.y) + {FIRST_Q}, i32(id.x));"
        for i in range(len(nodes))
    )
    parts.append(f"""
        @group(0) @binding(0) var<storage, read_write> results: array<f32>;
        @compute @workgroup_size({SIDE})
        fn main(@builtin(global_invocation_id) id: vec3u) {{
          p = Params({", ".join(map(str, SCALARS.values()))});
          let place = id.y * {SIDE}u + id.x;
          {calls}
        }}""")
    device = open_device("wgsl")
    results = device.empty((len(nodes), SIDE, SIDE), "float32")
    device.run_utility("\n".join(parts), [results], (1, SIDE, 1))
    return device.download(results)


def run_cuda_on_the_host(nodes, folder):
    """Printed CUDA is plain C++ but for a few built-ins. Conformance runs it on a GPU too."""
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    helpers, bodies = printed("cuda", nodes)
    types = {"b": "bool", "i": "int", "f": "float"}
    fields = " ".join(f"{types[np.asarray(x).dtype.kind]} {k} = {x};" for k, x in SCALARS.items())
    parts = ["#include <algorithm>\n#include <cmath>\n#define DEVICE static"]
    parts += ["using std::abs, std::max, std::min;", f"struct Params {{ {fields} }} p;", helpers]
    for name, table in FLAT_TABLES.items():
        kind = types[table.dtype.kind]
        values = f"const {kind} values[] = {{{listed(table)}}};"
        parts.append(f"{kind} read_{name}(Params, int i) {{ {values} return values[i]; }}")
    parts += [f"float case{i}(int q_idx, int kv_idx) {{\n{b}\n}}" for i, b in enumerate(bodies)]
    parts.append(f"""
        extern "C" void fill(float* results) {{
          for (auto f : {{{", ".join(f"case{i}" for i in range(len(nodes)))}}})
            for (int i = 0; i < {SIDE**2}; ++i) *results++ = f(i / {SIDE} + {FIRST_Q}, i % {SIDE});
        }}""")
    library = folder / "functions.so"
    command = ["c++", "-std=c++17", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    subprocess.run(command, input="\n".join(parts), text=True, check=True)
    results = np.empty((len(nodes), SIDE, SIDE), np.float32)
    ctypes.CDLL(str(library)).fill(results.ctypes.data_as(ctypes.c_void_p))
    return results


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("kind", "BIF")
@pytest.mark.parametrize("run", [run_wgsl, run_cuda_on_the_host])
def test_printed_code_agrees_with_the_function(run, kind, batch, tmp_path):
    functions = [random_function(50 * batch + seed, kind) for seed in range(50)]
    results = run([lowered_as_float(function, kind) for function in functions], tmp_path)
    for function, found in zip(functions, results, strict=True):
        wanted, margin = called(function, kind).astype(np.float32), 2e-5 * (kind == "F")
        np.testing.assert_allclose(found, wanted, margin, margin, err_msg=function.__doc__)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("tables", [False, True])
def test_bounds_never_skip_a_visible_pair_or_pass_a_hidden_one(tables, batch):
    skipped = unmasked = 0
    for seed in range(150 * batch, 150 * batch + 150):
        function = random_function(seed, "B", tables=tables)
        bounds = lower(ag.Spec(mask_mod=function, inputs=INPUTS)).bounds
        rows, keys = 1 + seed % 8, 1 + seed % 13
        q_idx, kv_idx = np.arange(-30, 20 * rows - 30)[:, None], np.arange(12 * keys)[None, :]
        visible = called(function, "B", q_idx, kv_idx).reshape(20, rows, -1)
        tiles = visible.reshape(20, rows, 12, keys)
        values = SCALARS | dict(valid_keys=kv_idx.size)
        values |= dict(q_first=q_idx[::rows], q_last=q_idx[rows - 1 :: rows])
        values |= dict(kv_first=kv_idx[:, ::keys], kv_last=kv_idx[:, keys - 1 :: keys])
        somewhere, everywhere, earliest = (
            np.broadcast_to(evaluate(node, values, FLAT_TABLES), (20, 12))
            for node in (bounds.somewhere, bounds.everywhere, bounds.earliest_key)
        )
        assert not (tiles.any(axis=(1, 3)) & ~somewhere).any(), function.__doc__
        assert not (~tiles.all(axis=(1, 3)) & everywhere).any(), function.__doc__
        starts = values["kv_first"][..., None]
        jumped = (kv_idx >= starts) & (kv_idx < earliest[..., None])
        assert (earliest >= values["kv_first"]).all(), function.__doc__
        assert not (jumped & visible.any(axis=1)[:, None]).any(), function.__doc__
        skipped += np.count_nonzero(~somewhere | (earliest > values["kv_last"]))
        unmasked += np.count_nonzero(everywhere)
    # Bounds that never decide would pass all of the above.
    assert min(skipped, unmasked) > 150 * 240 / 10


@pytest.mark.parametrize("batch", BATCHES)
def test_nor_do_bounds_that_see_into_tables(batch):
    settled = 0
    for seed in range(75 * batch, 75 * batch + 75):
        function = random_function(seed, "B")
        mask = lower(ag.Spec(mask_mod=function, inputs=INPUTS)).mask
        bounds = table_bounds(mask, lambda term, seed=seed: seed % 3 > 0)
        rows, keys = 1 + seed % 8, 1 + seed % 13
        q_idx, kv_idx = np.arange(-30, 20 * rows - 30)[:, None], np.arange(12 * keys)[None, :]
        tiles = called(function, "B", q_idx, kv_idx).reshape(20, rows, 12, keys)
        values = SCALARS | dict(valid_keys=kv_idx.size, q_idx=q_idx, kv_idx=kv_idx)
        values |= dict(q_first=q_idx[::rows], q_last=q_idx[rows - 1 :: rows])
        values |= dict(kv_first=kv_idx[:, ::keys], kv_last=kv_idx[:, keys - 1 :: keys])
        for minimum, term in (bounds.row_minima | bounds.key_minima).items():
            found = evaluate(term, values, FLAT_TABLES) + 0 * (q_idx + kv_idx)
            values[minimum.value] = found.reshape(tiles.shape).min(axis=(1, 3))
        somewhere, everywhere = (
            np.broadcast_to(evaluate(node, values, FLAT_TABLES), (20, 12))
            for node in (bounds.somewhere, bounds.everywhere)
        )
        assert not (tiles.any(axis=(1, 3)) & ~somewhere).any(), function.__doc__
        assert not (~tiles.all(axis=(1, 3)) & everywhere).any(), function.__doc__
        settled += np.count_nonzero(everywhere | ~somewhere)
    assert settled > 75 * 240 / 3


@pytest.mark.parametrize("kind", "BIF")
def test_json_keeps_the_meaning(kind):
    role = "mask_mod" if kind == "B" else "score_mod"
    for seed in range(60):
        function = random_function(seed, kind)
        spec = ag.Spec(**{role: function}, inputs=INPUTS)
        reread = ag.Spec.from_json(spec.to_json())
        assert reread == spec
        found, wanted = called(getattr(reread, role), kind), called(function, kind)
        np.testing.assert_allclose(found, wanted, 1e-12, 1e-12, err_msg=function.__doc__)
