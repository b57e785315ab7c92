"""The command line: what it prints, what it writes, and its exit status."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import attngen as ag
from attngen.runtime.launch import Launcher
from tests.support.backends import assert_close, qkv
from tests.support.commands import attngen

pytestmark = pytest.mark.usefixtures("in_a_folder")

EXAMPLES = Path(__file__).parents[2] / "examples" / "variants.py"


def test_emit_prints_the_source_alone():
    assert attngen("emit --target wgsl --causal").stdout == ag.emit(ag.Spec(causal=True)).source


@pytest.mark.parametrize(
    "flags",
    [
        "--v-head-dim 96 --dtype bfloat16 --window 5,none --takes kv_lens,lse --arch sm_90",
        "--layout bshd --q-heads-per-kv 4 --scale 0.1 --softcap 30 --sinks --tile-kv 8",
        f"--spec {EXAMPLES}:alibi --target cuda",
        "--rope half --rope-base 5e5 --rope-dim 16 --rope-dim-offset 8 --k-rotation inline",
        "--rope half --rope-dim 4 --rope-scaling 'longrope,factors=[1, 2.5]' --rope-rotate q",
    ],
)
def test_the_header_says_how_to_make_the_source_again(flags):
    attngen(f"emit {flags} -o kernels")
    source, manifest = sorted(Path("kernels").iterdir())
    header = source.read_text().replace("\n//     --", " --")
    command = next(line for line in header.splitlines() if "attngen emit" in line)
    again = command.split("attngen ")[1].replace("MANIFEST.json", str(manifest))
    assert attngen(again).stdout == source.read_text()


def test_emit_from_a_config():
    config = dict(model_type="gemma2", num_hidden_layers=4, head_dim=32, sliding_window=9)
    Path("config.json").write_text(json.dumps(config))
    specs = [ag.from_config(config, layer=layer, dtype="float16") for layer in (0, 1)]
    flags = "emit --config config.json --dtype float16"
    assert attngen(f"{flags} --layer 3").stdout == ag.emit(specs[1]).source
    assert "2 kinds of layer" in attngen(flags, 2).stderr
    assert "for layers 0, 2" in attngen(f"{flags} -o model").stderr
    for name, spec in zip(("sliding", "full"), specs, strict=True):
        assert ag.Program.load(f"model/{name}_attention.wgsl") == ag.emit(spec)
    changed = attngen(f"{flags} --layer 1 --rope-rotate q --rope-scaling linear,factor=2").stdout
    rope = replace(specs[1].rope, rotate="q", scaling=ag.scaling.Linear(2))
    assert changed == ag.emit(replace(specs[1], rope=rope)).source


def test_run_with_rope_tables():
    q, k, v = qkv(2, 9, 8)
    rope, positions = ag.Rope(style="half"), np.arange(9) * 2
    np.savez("in.npz", q=q, k=k, v=v, q_positions=positions, rope_tables=rope.tables(17, 8))
    attngen("run in.npz -o out.npz --rope half")
    assert_close(np.load("out.npz")["out"], q, k, v, rope=rope, q_positions=positions)


@pytest.mark.wide
def test_run_converts_the_bias_to_its_dtype():
    q, k, v = qkv(1, 9, 8)
    bias = np.linspace(1000, 1002, 9, dtype=np.float32)
    np.savez("in.npz", q=q, k=k, v=v, bias=bias)
    attngen("run in.npz -o out.npz --takes bias --bias-dtype float16")
    assert_close(np.load("out.npz")["out"], q, k, v, bias=bias.astype(np.float16))


def test_a_device_file_serves_as_an_arch():
    assert "wgsl" in attngen("devices").stdout
    Path("device.json").write_text(attngen("devices --target wgsl --json").stdout)
    compiled = ag.compile(ag.Spec(), target="wgsl").program.source
    assert attngen("emit --arch device.json").stdout == compiled


def test_verify_and_bench():
    assert json.loads(attngen("verify --target wgsl --causal --head-dim 8 --json").stdout)["ok"]
    result = json.loads(attngen("bench --target wgsl --head-dim 8 --q-len 64 --json").stdout)
    assert result["tflops"] * result["ms"] * 1e9 == pytest.approx(4 * 8 * 8 * 64 * 64)


def test_a_failed_check_has_status_1(monkeypatch):
    np.savez("in.npz", **dict(zip("qkv", qkv(1, 9, 8), strict=True)))
    monkeypatch.setattr(Launcher, "run", lambda *args: None)
    assert "FAIL" in attngen("verify --target wgsl --head-dim 8", 1).stdout
    assert "not timed" in attngen("bench --target wgsl --head-dim 8", 1).stderr
    assert "FAIL" in attngen("run in.npz -o out.npz --check --target wgsl", 1).stdout


def test_run_takes_arrays_and_tables_by_name():
    q, k, v = qkv(2, 2, 40, 64, dtype="float16")
    ids = np.arange(40) // 9
    np.savez("in.npz", q=q, k=k, v=v, kv_lens=[40, 31], document_ids=ids)
    attngen(f"run in.npz -o out.npz --spec {EXAMPLES}:documents --q-offset 0 --takes lse --check")
    options = dict(causal=True, kv_lens=[40, 31], q_offset=0, mask=ids[:, None] == ids)
    with np.load("out.npz") as written:
        assert_close(written["out"], q, k, v, lse=written["lse"], **options)


def test_the_page_holds_the_given_tables():
    shares = []
    for size in (64, 16):
        np.savez("ids.npz", document_ids=np.arange(2048) // size)
        attngen(f"emit --spec {EXAMPLES}:documents --host js --inputs ids.npz --q-len 64 -o web")
        shares += re.findall(r'"visible": ([\d.]+)', Path("web/index.html").read_text())
    assert list(map(float, shares)) == [64 * 65 / 2 / 64**2, 4 * 16 * 17 / 2 / 64**2]


def test_mask_in_the_terminal():
    drawn = attngen("mask --window 1,0 --q-len 4 --tile-q 1 --tile-kv 2").stdout.splitlines()
    assert [line.split() for line in drawn[1:5]] == [
        ["█···", "▒▒··"],
        ["██··", "██··"],
        ["·██·", "▒▒▒▒"],
        ["··██", "··██"],
    ]
    assert drawn[-1] == "8 tiles of 1 x 2: 3 skipped, 3 partial, 2 full"


def test_mask_from_a_table_as_an_image():
    np.savez("tables.npz", document_ids=np.arange(1024) // 512)
    flags = f"--spec {EXAMPLES}:documents --inputs tables.npz --tile-q 128 --tile-kv 16"
    counts = json.loads(attngen(f"mask {flags} -o mask.png --json").stdout)
    assert (counts["partial"], counts["full"]) == (8 * 8, 2 * 6 * 8)
    image = Image.open("mask.png")
    corners = [image.getpixel((x, image.height - 30)) for x in (20, 410)]
    assert corners[0] == (255, 255, 255) != corners[1]


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("emit --window 128", 2, "write (W - 1, 0)"),
        ("emit --window a,b", 2, "write LEFT,RIGHT"),
        ("emit --rope-base 5", 2, "--rope half, or"),
        ("emit --rope half --rope-scaling yarn,factor=2", 2, "YaRN needs its original_length"),
        ("mask -o .", 2, "names no image format"),
        pytest.param("mask --q-offset " + "9" * 5000, 2, "q_offset must be", id="a huge offset"),
        ("emit --layer 1", 2, "Pass --config too"),
        ("emit --head-dim 600", 2, "from 1 to 576"),
        ("emit --spec missing.json", 2, "Cannot read missing.json"),
        ("emit --spec in.npz", 2, "not valid JSON"),
        (f"emit --spec {EXAMPLES}:alibli", 2, "Did you mean 'alibi'"),
        ("emit -o in.npz", 2, "Cannot write"),
        ("emit --tile-kv 4096", 3, "workgroup memory"),
        ("run in.npz -o in.npz", 2, "is the input file"),
        ("run in.npz -o out.npz", 2, "'kv_len', which would not be used. Did you mean 'kv_lens'"),
        (f"run {EXAMPLES} -o out.npz", 2, "or no .npz file"),
        (f"run in.npz -o out.npz --spec {EXAMPLES}:alibi", 2, "lacks slopes"),
        (f"mask --spec {EXAMPLES}:documents", 2, "Give that in --inputs"),
        ("mask -o mask.txt", 2, "names no image format"),
    ],
)
def test_errors(command, status, message):
    np.savez("in.npz", **dict(zip("qkv", qkv(1, 9, 8), strict=True)), kv_len=[3])
    result = attngen(command, status)
    assert message in result.stderr
    assert not result.stdout
    assert [path.name for path in Path().iterdir()] == ["in.npz"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_behind_stdout():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "attngen", "emit"]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (2, "Error: [Errno 28] No space left on device\n")


def test_no_device_has_status_3(monkeypatch):
    monkeypatch.setenv("ATTNGEN_ADAPTER", "no such adapter")
    assert "attngen setup-cpu" in attngen("verify --target wgsl", 3).stderr


def test_setup_cpu_leaves_a_sound_adapter_alone():
    assert "nothing was installed" in attngen("setup-cpu").stderr


@pytest.mark.parametrize("name", ["wgsl", "cuda"])
def test_emit_imports_no_gpu_library_and_nothing_slow(name):
    command = [sys.executable, "-X", "importtime", "-m", "attngen", "emit", "--target", name]
    command += ["--dtype", "bfloat16", "--rope", "half"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.split("|")[-1].strip() for line in log.splitlines()}
    assert "jinja2" in imported
    assert imported.isdisjoint({"wgpu", "cupy", "torch", "cuda"})
    assert imported.isdisjoint({"ml_dtypes", "numpy.random", "asyncio", "rich", "PIL", "rattler"})
