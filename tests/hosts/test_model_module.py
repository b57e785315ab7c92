"""What `attngen model` writes and refuses. tests/integration runs the module."""

import json
import re
from pathlib import Path

import pytest

import attngen as ag
from attngen.hosts.destinations import spec_digest
from tests.support.models import GEMMA3_1B, write_model


def test_gemma3_is_small(tmp_path):
    """Any minifier removes more than comments and indentation."""
    write_model(tmp_path, GEMMA3_1B, "--dtype", "float16")
    module = (tmp_path / "model.js").read_text()
    assert len(re.sub(r"(?m)^ *(//.*\n)?", "", module).encode()) <= 150_000
    assert module.count("class Kernel") == 1


@pytest.mark.parametrize(
    ("config", "flags", "status", "message"),
    [
        (dict(model_type="modernbert"), [], 3, "has no use for a KV cache"),
        (GEMMA3_1B, ["--arch", "sm_90"], 2, "describes no wgsl device"),
        (GEMMA3_1B, ["--print-spec", "99"], 2, "has no attention there"),
        (GEMMA3_1B, ["--name", "a/b"], 2, "without a folder"),
        (GEMMA3_1B, ["--dtype", "q8_0"], 2, "'float32', 'float16', 'bfloat16'"),
    ],
)
def test_bad_usage_writes_nothing(tmp_path, config, flags, status, message):
    assert message in write_model(tmp_path, config, *flags, status=status).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


def test_a_pages_result_is_for_the_printed_spec(tmp_path):
    config, file = dict(model_type="llama", num_hidden_layers=1), tmp_path / "device.json"
    result = json.loads((Path(__file__).parents[1] / "promised/page_result_v1.json").read_text())
    file.write_text(json.dumps(result))
    first = write_model(tmp_path, config, "--arch", str(file), "--print-spec", "0")
    assert "holds no tuning for any layer" in first.stderr
    spec = ag.Spec.from_json(first.stdout)
    result["tuning"]["spec"] = spec_digest(spec)
    for winner in result["tuning"]["winners"]:
        winner["schedule"] = {"decode": winner["schedule"].get("decode", False)}
    file.write_text(json.dumps(result))
    assert "no tuning" not in write_model(tmp_path, config, "--arch", str(file)).stderr


def test_only_an_earlier_module_is_replaced(tmp_path):
    config = dict(model_type="llama", num_hidden_layers=1)
    write_model(tmp_path, config, "--arch", "portable")
    write_model(tmp_path, config, "--arch", "portable", "--no-rope")
    assert "ROPE" not in (tmp_path / "model.js").read_text()
    (tmp_path / "model.js").write_text("my own")
    assert "was not written by attngen" in write_model(tmp_path, config, status=2).stderr
