"""What releases promise: the public names, their signatures, the flags, and stored files.

Additions change tests/promised/surface.txt. A line there may never be lost or altered.
"""

import dataclasses
import inspect
import json
from pathlib import Path

import click
import numpy as np
import pytest

import attngen as ag
from attngen.api.keywords import AttentionOptions, CallOptions
from attngen.api.verify import Check
from attngen.cli import main
from attngen.dispatch import tuned
from attngen.program.arch import PRESETS
from attngen.spec.operands import TAKES
from tests.support.backends import assert_verified, require
from tests.support.commands import attngen
from tests.support.substitutes import substitute

PROMISED = Path(__file__).parents[1] / "promised"
# Users get these from functions, and never make one.
RESULTS = (ag.DeviceArray, ag.Kernel, ag.Report, Check)


def parameters(name, function):
    """One line each, so that a new keyword adds a line and alters none."""
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        bare = p.replace(annotation=p.empty)
        by_name = p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD)
        yield f"{name}: {'keyword' if by_name else place} {bare}"


def module_surface(module):
    for name in module.__all__:
        item, label = getattr(module, name), f"{module.__name__}.{name}"
        yield label
        if inspect.ismodule(item):
            yield from module_surface(item)
        elif inspect.isclass(item) and issubclass(item, Exception):
            yield f"{label}: is a {', '.join(base.__name__ for base in item.__bases__)}"
        else:
            yield from () if item in RESULTS else parameters(label, item)
            yield from members(label, item)


def members(label, item):
    fields = dataclasses.fields(item) if dataclasses.is_dataclass(item) else ()
    for name, value in ({field.name: None for field in fields} | dict(vars(item))).items():
        if not name.startswith("_"):
            yield f"{label}.{name}"
            if inspect.isfunction(function := getattr(value, "__func__", value)):
                yield from parameters(f"{label}.{name}", function)


def surface():
    yield from module_surface(ag)
    yield from members("attngen.Report.checks[i]", Check)
    yield from (f"takes: {name}" for name in TAKES)
    yield from (f"arch: {name}" for name in PRESETS)
    for label, options in (("attention", AttentionOptions), ("Kernel call", CallOptions)):
        yield from (f"{label}: keyword {name}" for name in options.__annotations__)
    commands = dict(main.commands)
    commands |= {f"tuned {name}": command for name, command in commands["tuned"].commands.items()}
    choices = set()
    for name, command in commands.items():
        yield f"attngen {name}"
        for p in command.params:
            yield from (f"attngen {name} {flag}" for flag in p.opts + p.secondary_opts)
            if isinstance(p.type, click.Choice):
                choices |= {f"{p.opts[0]}: {choice}" for choice in p.type.choices}
    yield from choices


def test_public_surface():
    assert sorted(surface()) == (PROMISED / "surface.txt").read_text().splitlines()


JSON_KEYS = json.loads((PROMISED / "json_keys.json").read_text())


def key_paths(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield prefix + key
            yield from key_paths(item, f"{prefix}{key}.")


@pytest.mark.parametrize("command", JSON_KEYS)
def test_json_output_keeps_its_keys(command, monkeypatch, tmp_path):
    monkeypatch.setenv("ATTNGEN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("attngen.tuning.search.candidates", lambda *_: [])
    printed = json.loads(attngen(f"{command} --json").stdout)
    assert set(JSON_KEYS[command].split()) - set(key_paths(printed)) == set()


@pytest.mark.parametrize("name", [path.stem for path in sorted(PROMISED.glob("manifest*.json"))])
def test_stored_programs_still_launch(name, monkeypatch):
    path = PROMISED / name
    program = ag.Program.load(path)
    spec = ag.Spec.from_json(Path(f"{path}.json").read_text())
    target = program.manifest["target"]
    require(target, program.manifest["requires"]["features"])
    substitute(monkeypatch, lambda *_: program)
    assert_verified(ag.compile(spec, target=target))


def test_a_stored_spec_opens_whole():
    assert ag.Spec.from_json((PROMISED / "spec_v1.json").read_bytes()) == ag.Spec(
        head_dim=96,
        v_head_dim=64,
        dtype="bfloat16",
        layout="bshd",
        q_heads_per_kv=2,
        scale=0.25,
        causal=True,
        window=(7, None),
        softcap=30,
        sinks=True,
        mask_mod=lambda b, h, q_idx, kv_idx, *, ids: ids[q_idx] == ids[kv_idx],
        score_mod=lambda score, b, h, q_idx, kv_idx: score - 0.5 * h,
        inputs={"ids": ag.Input("int32", 1)},
        takes=("kv_lens", "lse"),
    )


def test_stored_specs_with_each_kind_of_rope_open_whole():
    scalings = [
        None,
        ag.scaling.Linear(2),
        ag.scaling.Llama3(8, 8192, low=2, high=3),
        ag.scaling.YaRN(4, 4096, 2, 16, truncate=False, magnitude=1.5, convention="baracuda"),
        ag.scaling.LongRoPE([1, 2], [3, 4], original_length=100, factor=8, magnitude=1.25),
        ag.scaling.Frequencies([1, 0.5], magnitude=2),
    ]
    rope = dict(style="interleaved", base=500, dim=4, dim_offset=2)
    stored = json.loads((PROMISED / "rope_specs_v1.json").read_text())
    assert [ag.Spec.from_json(json.dumps(record)) for record in stored] == [
        ag.Spec(rope=ag.Rope(**rope, scaling=scaling, rotate="qk" if scaling else "q"))
        for scaling in scalings
    ]


def test_a_stored_expression_with_every_operation_opens_whole():
    stored = json.loads((PROMISED / "operations_spec_v1.json").read_text())
    reread = json.loads(ag.Spec.from_json(json.dumps(stored)).to_json())
    assert reread["score_mod"] == stored["score_mod"]


def test_a_stored_spec_keeps_its_slopes_and_the_type_of_its_bias():
    stored = (PROMISED / "sloped_bias_spec_v1.json").read_text()
    spec = ag.Spec.from_json(stored)
    assert spec.bias_dtype == "bfloat16"
    assert json.loads(spec.to_json())["score_mod"] == json.loads(stored)["score_mod"]


def test_a_stored_spec_follows_its_lists_of_blocks():
    stored = (PROMISED / "listed_spec_v1.json").read_text()
    spec = ag.Spec.from_json(stored)
    assert json.loads(spec.to_json()) == json.loads(stored)
    tables = dict(entries=np.array([[[[2, 0, 1], [1, 9, 0]]]]), counts=np.array([[[2, 2]]]))
    shown = spec.mask_mod(0, 0, np.array([[3], [4]]), np.arange(6), **tables)
    assert shown.astype(int).tolist() == [[1, 1, 0, 0, 1, 1], [0, 0, 1, 1, 0, 0]]


def test_a_stored_device_file_opens():
    manifest = ag.emit(ag.Spec(dtype="float16"), arch=PROMISED / "devices_v1.json").manifest
    assert manifest["requires"]["features"] == ["shader-f16", "subgroups"]


def test_stored_tuning_results_open_whole():
    path = PROMISED / "tuning_v1.json"
    (entry,) = tuned.read_document(path)
    assert entry.schedule == ag.Schedule(family="tiled", tile_q=64, tile_kv=8, threads=64, lanes=2)
    assert entry.record() == json.loads(path.read_text())["results"][0]


def test_files_from_a_later_release_are_refused():
    with pytest.raises(ag.InputError, match="newer attngen"):
        ag.Spec.from_json('{"version": 99}')


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
