"""What releases promise: the public names, their signatures, the flags, and stored files.

Additions change tests/promised/surface.txt. A line there may never be lost or altered.
"""

import inspect
import json
from pathlib import Path

import pytest

import attngen as ag
from attngen import tuning_store
from attngen.cli import main
from attngen.options import AttentionOptions, CallOptions
from tests.backends import assert_verified
from tests.substitutes import substitute

PROMISED = Path(__file__).with_name("promised")
# Users get these from functions, and never make one.
RESULTS = (ag.DeviceArray, ag.Kernel)


def parameters(name, function):
    """One line each, so that a new keyword adds a line and alters none."""
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        bare = p.replace(annotation=p.empty)
        yield f"{name}: keyword {bare}" if p.kind is p.KEYWORD_ONLY else f"{name}: {place} {bare}"


def module_surface(module):
    for name in module.__all__:
        item, label = getattr(module, name), f"{module.__name__}.{name}"
        yield label
        if inspect.ismodule(item):
            yield from module_surface(item)
        elif inspect.isclass(item) and issubclass(item, Exception):
            yield f"{label}: is a {', '.join(base.__name__ for base in item.__bases__)}"
        else:
            if item not in RESULTS:
                yield from parameters(label, item)
            for member, value in vars(item).items():
                if not member.startswith("_"):
                    yield f"{label}.{member}"
                    if inspect.isfunction(function := getattr(value, "__func__", value)):
                        yield from parameters(f"{label}.{member}", function)


def surface():
    yield from module_surface(ag)
    for label, options in (("attention", AttentionOptions), ("Kernel call", CallOptions)):
        yield from (f"{label}: keyword {name}" for name in options.__annotations__)
    commands = dict(main.commands)
    commands |= {f"tuned {name}": command for name, command in commands["tuned"].commands.items()}
    for name, command in commands.items():
        yield f"attngen {name}"
        for p in command.params:
            yield from (f"attngen {name} {flag}" for flag in p.opts + p.secondary_opts)


def test_public_surface():
    assert sorted(surface()) == (PROMISED / "surface.txt").read_text().splitlines()


@pytest.mark.parametrize("path", sorted(PROMISED.glob("*.wgsl")), ids=lambda path: path.name)
def test_stored_programs_still_launch(path, monkeypatch):
    program = ag.Program.load(path)
    spec = ag.Spec.from_json(Path(f"{path}.json").read_text())
    substitute(monkeypatch, lambda *_: program)
    assert_verified(ag.compile(spec, target="wgsl"))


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


def test_a_stored_device_file_opens():
    manifest = ag.emit(ag.Spec(dtype="float16"), arch=PROMISED / "devices_v1.json").manifest
    assert manifest["requires"]["features"] == ["shader-f16", "subgroups"]


def test_stored_tuning_results_open_whole():
    path = PROMISED / "tuning_v1.json"
    (entry,) = tuning_store.read_document(path)
    assert entry.schedule == ag.Schedule(family="tiled", tile_q=64, tile_kv=8, threads=64, lanes=2)
    assert entry.record() == json.loads(path.read_text())["results"][0]


def test_files_from_a_later_release_are_refused():
    with pytest.raises(ag.InputError, match="newer attngen"):
        ag.Spec.from_json('{"version": 99}')


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
