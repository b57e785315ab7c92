"""The manifest's schema, and what `emit` does for hosts. tests/integration runs what it writes."""

import copy
import json
import re
from itertools import product
from pathlib import Path

import jsonschema
import pytest

import attngen as ag
from attngen.dispatch.schedules import Defaults
from attngen.hosts.bundles import bundles_for, program_for
from attngen.hosts.destinations import read_destination
from attngen.program import formula
from attngen.program.arch import PRESETS
from attngen.program.schedule import Shape
from tests.support import hosts

ROOT = Path(__file__).parents[2]
SCHEMA = json.loads((ROOT / "docs" / "manifest.schema.json").read_text())
VALIDATOR = jsonschema.Draft202012Validator(SCHEMA)
PAGE_RESULT = ROOT / "tests" / "promised" / "page_result_v1.json"
TUNED = ag.Spec(head_dim=4, dtype="bfloat16")


def test_every_kind_of_manifest_follows_the_schema():
    VALIDATOR.check_schema(SCHEMA)
    paths = [*ROOT.glob("generated/*/*.json"), *ROOT.glob("tests/promised/manifest*.json")]
    manifests = [json.loads(path.read_text()) for path in paths]
    assert len(manifests) > 20
    for arch in ("portable", "sm_80"):
        for kernel, spec in (("append", hosts.APPEND), ("merge", hosts.MERGE)):
            destination = read_destination(arch, None, spec)
            manifests.append(program_for(kernel, spec, destination, ag.Schedule()).manifest)
    manifests.append(ag.emit(ag.Spec(dtype="float16"), arch="dawn-matrix").manifest)
    for manifest in manifests:
        VALIDATOR.validate(manifest)


@pytest.mark.parametrize("fault", [["//", 1], ["pow", 2, 3], -1, ["+", 1, "a b"]])
def test_the_schema_refuses_a_bad_formula(fault):
    manifest = copy.deepcopy(ag.emit(ag.Spec(), target="cuda").manifest)
    manifest["derived"]["q_tiles"] = fault
    assert not VALIDATOR.is_valid(manifest)


def test_the_manual_names_all_that_the_schema_does():
    def words(node):
        if isinstance(node, dict):
            yield from node.get("properties", ())
            yield from (word for word in node.get("enum", ()) if isinstance(word, str))
        for child in node.values() if isinstance(node, dict) else node:
            yield from words(child) if isinstance(child, dict | list) else ()

    spans = re.findall(r"`([^`\n]+)`", (ROOT / "docs" / "manifest.md").read_text())
    named = {word for span in spans for word in re.split(r'[\[\]", .]+', span)}
    assert set(words(SCHEMA)) - named == set()


@pytest.mark.parametrize("takes", [(), ("cu_seqlens_q", "kv_lens", "page_table")])
@pytest.mark.parametrize("arch", ["portable", "sm_80", "sm_90"])
def test_hosts_decode_the_calls_that_python_does(arch, takes):
    spec = ag.Spec(dtype="float16", layout="bshd", q_heads_per_kv=4, takes=takes)
    suits = ag.emit(spec, arch=arch, schedule=ag.Schedule(decode=True)).manifest["suits"]
    defaults = Defaults(spec, PRESETS[arch], ag.Schedule(), 132)
    for sizes in product((1, 900), (8, 64), (1, 16, 17), (5, 4096)):
        shape = Shape(*sizes)
        given = shape._asdict() | {"q_len": shape.q_len * (shape.batch if takes else 1)}
        assert formula.evaluate(suits, given) == bool(defaults.for_shape(shape).decode)


def test_bundles_run_from_the_best_down_to_portable():
    def bundled(*archs, **schedule):
        spec = ag.Spec(dtype="float16")
        destinations = [read_destination(arch, None, spec) for arch in archs]
        bundles = bundles_for("attention", spec, destinations, ag.Schedule(**schedule))
        return {b.destination.name: [p.manifest["schedule"]["family"] for p in b.programs]
                for b in bundles}  # fmt: skip

    assert list(bundled("desktop", "dawn-matrix")) == ["dawn-matrix", "desktop", "portable"]
    assert list(bundled("sm_80", "sm_90").items()) == [
        ("sm_90", ["decode_mma", "wgmma"]),
        ("sm_80", ["decode_mma", "mma"]),
    ]
    pinned = bundled("desktop", family="decode_subgroup")
    assert pinned == {"desktop": ["decode_subgroup"], "portable": ["decode_tiled"]}


def test_a_stored_result_of_the_page_tunes_its_own_spec(tmp_path):
    (winner,) = json.loads(PAGE_RESULT.read_text())["tuning"]["winners"]

    def schedule(spec, flags=""):
        result = hosts.emit(tmp_path, spec, f"--decode {flags}", "--arch", PAGE_RESULT)
        return ag.Program.load(tmp_path / "attention.wgsl").manifest["schedule"], result.stderr

    assert schedule(TUNED)[0] == winner["schedule"]
    assert schedule(TUNED, "--tile-kv 16")[0]["tile_kv"] == 16
    untuned, message = schedule(ag.Spec(head_dim=4))
    assert untuned != winner["schedule"]
    assert "holds no tuning for this spec" in message


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(version=2), "from a newer attngen"),
        (dict(adapter=None), "lacks 'adapter'"),
        (dict(winners=[{"schedule": {}}]), "lacks 'arch'"),
        (dict(winners=3), "must be a list"),
        (dict(trials=[{}]), "lacks 'schedule'"),
    ],
)
def test_damaged_tuning_is_refused(tmp_path, change, message):
    document = json.loads(PAGE_RESULT.read_text())
    document["tuning"] |= change
    (tmp_path / "device.json").write_text(json.dumps(document))
    assert (
        message
        in hosts.emit(tmp_path, TUNED, "", "--arch", tmp_path / "device.json", status=2).stderr
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--host js --target cuda", "--host js launches wgsl"),
        ("--host cpp --arch desktop", "describes no cuda device"),
        ("--arch portable --arch desktop", "needs --host"),
        ("--host js --name a/b", "without a folder"),
        ("--kernel append --rope half", "would do it twice"),
        ("--kernel merge --tile-q 64", "has no schedule"),
        ("--inputs tables.npz", "gives tables to the page"),
        ("--host js --q-heads-per-kv 2 --heads 3", "multiple of 2"),
    ],
)
def test_bad_usage_writes_nothing(tmp_path, flags, message):
    assert message in hosts.emit(tmp_path, ag.Spec(), flags, status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["spec.json"]


def test_the_page_of_a_spec_that_takes_offsets_and_rope_tables(tmp_path):
    """Its samples place the queries with an integer, which such a host does not take."""
    spec = ag.Spec(head_dim=4, rope=ag.Rope(style="half"), takes=("q_offset", "rope_tables"))
    hosts.emit(tmp_path, spec, "--host js --decode --q-len 8")
    page = (tmp_path / "index.html").read_text()
    data = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])
    for case in (*data["checks"], *data["timings"].values()):
        assert case["arrays"]["q_offset"]["shape"] == [case["sizes"]["batch"]]


def test_names_stay_text(tmp_path):
    name = "<!--<script>\n*\\ é `${x}`"
    arch = tmp_path / f"{name}.json"
    arch.write_text(PAGE_RESULT.read_text().replace('"google"', '"</script><b>"'))
    hosts.emit(tmp_path, TUNED, "--host js --decode --q-len 8", "--name", name, "--arch", arch)
    page = (tmp_path / f"{name}.html").read_text()
    assert (page.count("<script"), page.count("</script"), page.count("<!--")) == (2, 2, 0)
    data = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])
    assert (data["name"], data["bundles"][0]["arch"]) == (name, arch.name)
    assert data["bundles"][0]["home"]["vendor"] == "</script><b>"
    hosts.emit(tmp_path, TUNED, "--host cpp --decode", "--name", name)
    assert "namespace attngen_script_x_ {" in (tmp_path / f"{name}.cuh").read_text()
