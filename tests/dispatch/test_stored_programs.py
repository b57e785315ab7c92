"""Programs read back from files, and offered to devices that they were not made for."""

import json
from dataclasses import replace

import pytest

import attngen as ag
from attngen.program.arch import PRESETS
from attngen.runtime import open_device
from attngen.runtime.webgpu.device import WebGpuDevice
from tests.support import gallery
from tests.support.backends import require

SPEC = ag.Spec(head_dim=8, scale=2.0, score_mod=lambda score, b, h, q_idx, kv_idx: score * 2.0)


@pytest.fixture
def saved(tmp_path):
    source = ag.emit(SPEC).save(tmp_path)
    return source, tmp_path / f"{source.name}.json"


def test_the_whole_gallery_opens():
    paths = [path for path in gallery.FOLDER.glob("*/*") if path.suffix != ".json"]
    assert len(paths) > 20
    for path in paths:
        assert ag.Program.load(path).source == path.read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_are_read_as_editors_save_them(saved, encoding):
    for path in saved:
        text = path.read_text().replace('"schema": 1', '"schema": 1.0')
        text = text.replace('"offset": 4}', '"offset": 4e0}')
        path.write_text(text, encoding if path.suffix == ".json" else "utf-8-sig", newline="\r\n")
    program = ag.Program.load(saved[0])
    assert program == ag.emit(SPEC)
    assert {type(field["offset"]) for field in program.manifest["params"]["fields"]} == {int}
    assert ag.Spec.from_json(json.dumps(program.manifest)).to_json() == SPEC.to_json()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"schema": 1', '"schema": 2', "from a newer attngen"),
        ('"schema": 1,', "", "lacks 'schema'"),
        ('"target": "wgsl"', '"target": "wgls"', "Did you mean 'wgsl'"),
        ('"params": {', '"parms": {', "lacks 'params'. Is 'parms' misspelt"),
        ('"entry": "attention"', '"entry": 4', "entry must be text"),
        ("\n}", "", "not valid JSON"),
    ],
)
def test_a_damaged_manifest_is_refused_with_its_cause(saved, old, new, message):
    source, manifest = saved
    manifest.write_text(manifest.read_text().replace(old, new, 1))
    with pytest.raises(ag.InputError, match=f"attention.wgsl.json.*{message}"):
        ag.Program.load(source)


def test_a_damaged_source_is_refused_with_its_cause(saved):
    source, manifest = saved
    whole = source.read_bytes()
    for content, message in (
        (b"// \xe9\n" + whole, "can't decode"),
        (whole[:1000], "lacks attention"),
        (whole[:3000], "cut short"),
    ):
        source.write_bytes(content)
        with pytest.raises(ag.InputError, match=f"attention.wgsl: .*{message}"):
            ag.Program.load(source)
    for path in (manifest, None):
        with pytest.raises(ag.InputError, match="must be that of the source"):
            ag.Program.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(matrix_size=8), "needs subgroup matrices of 16 by 16;"),
        (dict(matrix_types=("f32",)), "needs subgroup matrices of f16;"),
        (dict(subgroup_size=16), "needs subgroups of exactly 32;"),
        (dict(shared_bytes=1024), r"needs \d+ bytes of workgroup memory;"),
    ],
)
def test_a_device_refuses_a_matrix_kernel_of_another_size(change, message):
    require("wgsl")
    program = ag.emit(ag.Spec(dtype="float16"), arch="dawn-matrix")
    device = WebGpuDevice(open_device("wgsl").handle, replace(PRESETS["dawn-matrix"], **change))
    with pytest.raises(ag.UnsupportedError, match=message):
        device.load(program)
