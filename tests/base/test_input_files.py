"""JSON files as people save them: each is read as its plain form is, or refused with the cause."""

import json
import os
import re
import shutil
import threading
from pathlib import Path

import pytest

import attngen as ag
from attngen.base import files
from attngen.dispatch import tuned
from attngen.expr.trace import MAX_DEPTH, MAX_NODES, MAX_STEPS
from attngen.program.arch import resolve_arch
from attngen.spec import MAX_INPUTS
from tests.support.commands import attngen

pytestmark = pytest.mark.usefixtures("in_a_folder")

PROMISED = Path(__file__).parents[1] / "promised"
CONFIG = {
    "_name_or_path": "modèles/Llama",
    "model_type": "llama",
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_theta": 1000000.0,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192},
}


def stored(name):
    return json.loads((PROMISED / name).read_text())


def read_spec(path):
    return ag.Spec.from_json(files.read_bytes(path))


def read_tuning(path):
    """With the folder, since that is how a result is found."""
    return [(tuned._folder(e.key).name, e) for e in tuned.read_document(path)]


# For each kind of file: a sample, and its reader.
KINDS = {
    "spec": (stored("spec_v1.json"), read_spec),
    "manifest": (stored("manifest_v1.wgsl.json"), read_spec),
    "config": (CONFIG, ag.from_config),
    "devices": (stored("devices_v1.json"), lambda path: resolve_arch(path, None)),
    "tuning": (stored("tuning_v1.json"), read_tuning),
}
KINDS["tuning"][0]["results"][0]["key"]["spec"] |= {
    "softcap": 30.0,
    "rope": {"style": "half", "base": 1e6},
}


def with_numbers(text, spelling):
    return re.sub(r"(?<=: )(\d+)(\.0)?(?=,?\n)", lambda match: spelling(int(match[1])), text)


SAVED_AS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "4096.0": lambda text: with_numbers(text, lambda n: f"{n}.0").encode(),
    "4.096e3": lambda text: with_numbers(text, lambda n: f"{n:.12e}").encode(),
    "30 for 30.0": lambda text: with_numbers(text, str).encode(),
    "sorted": lambda text: json.dumps(json.loads(text), sort_keys=True).encode(),
    "a key twice": lambda text: ('{"version": 1, "version": 1, ' + text[1:]).encode(),
}
REFUSED = {
    "it is empty": lambda text: b" \n",
    "line 1, column 1, at '<!DOCTYPE html>'": lambda text: b"<!DOCTYPE html>\n<html>",
    "at 'version 1 of a pointer'": lambda text: b"version 1 of a pointer\nsize 9",
    "line 2, column 1, at '// mine'": lambda text: ("{\n// mine" + text[1:]).encode(),
    "where the text ends": lambda text: text[:-1].encode(),
    "save it as UTF-8": lambda text: ('{"é": 1, ' + text[1:]).encode("cp1252"),
    "'x' is both 1 and 2": lambda text: ('{"x": 1, "x": 2, ' + text[1:]).encode(),
    "limit of 100 levels": lambda text: b"[" * 101 + b"]" * 101,
    "nested deeper": lambda text: b'{"a":' * 10**6,
    "limit of 32 MiB": lambda text: text.encode().ljust(files.MAX_FILE_BYTES + 1),
    "JSON object": lambda text: b"[" * 100 + b"]" * 100,
}


def read(kind, content):
    path = Path("file.json")
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return KINDS[kind][1](path)


def text_of(kind):
    return json.dumps(KINDS[kind][0], indent=2, ensure_ascii=False)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", SAVED_AS)
def test_how_a_file_is_saved_makes_no_difference(kind, way):
    assert read(kind, SAVED_AS[way](text_of(kind))) == read(kind, KINDS[kind][0])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_the_cause(kind, cause):
    with pytest.raises(ag.InputError, match=re.escape(cause)):
        read(kind, REFUSED[cause](text_of(kind)))


@pytest.mark.parametrize(
    ("kind", "right", "wrong"),
    [
        ("spec", "causal", "casual"),
        ("spec", "head_dim", "headDim"),
        ("spec", "bshd", "BSHD"),
        ("spec", "kv_lens", "kv_len"),
        ("spec", "rank", "rnak"),
        ("spec", "lookup", "look_up"),
        ("config", "model_type", "model-type"),
        ("config", "llama", "LLaMA"),
        ("config", "rope_theta", "rope_thetha"),
        ("config", "num_key_value_heads", "num_key_value_head"),
        ("config", "hidden_size", "hidden_szie"),
        ("config", "factor", "Factor"),
        ("config", "yarn", "YaRN"),
        ("devices", "shared_bytes", "sharedBytes"),
        ("devices", "devices", "device"),
        ("devices", "subgroups", "subgroup"),
        ("devices", "shader-f16", "shader_f16"),
        ("tuning", "tile_kv", "tile_k"),
        ("tuning", "all_heads", "all_head"),
        ("tuning", "schedule", "shedule"),
        ("tuning", "style", "styel"),
    ],
)
def test_a_misspelling_names_the_right_word(kind, right, wrong):
    content = text_of(kind).replace(f'"{right}"', f'"{wrong}"').encode()
    hint = f"Did you mean '{right}'|lacks '{right}'. Is '{wrong}' misspelt"
    with pytest.raises(ag.Error, match=hint):
        read(kind, content)


@pytest.mark.parametrize(
    ("command", "meant"),
    [
        ("emit --dtype bf16", "bfloat16"),
        ("emit --target CUDA", "cuda"),
        ("devices --target wsgl", "wgsl"),
        ("emit --arch sm90", "sm_90"),
        ("emit --rope interleave", "interleaved"),
        ("emit --takes kv_lens,pagetable", "page_table"),
        ("emit --family tile", "tiled"),
        ("emit --rope half --rope-scaling lama3", "llama3"),
        ("emit --rope half --rope-scaling linear,facter=2", "factor"),
    ],
)
def test_a_misspelt_flag_value_names_the_right_one(command, meant):
    assert f"Did you mean '{meant}'?" in attngen(command, 2).stderr


def test_scaling_settings_as_people_type_them():
    flags = "--rope half --rope-scaling 'YaRN, factor = 4, original_length=4e3, truncate=False'"
    rope = ag.Rope(style="half", scaling=ag.scaling.YaRN(4, 4000, truncate=False))
    assert attngen(f"emit {flags}").stdout == ag.emit(ag.Spec(rope=rope)).source
    assert "twice" in attngen("emit --rope half --rope-scaling linear,factor=2,factor=3", 2).stderr


def test_numbers_keep_their_value():
    assert repr(files.parse_json("[-0.0, 1e6, 0.5, 1e300]", "It", integers=True)) == (
        "[-0.0, 1000000, 0.5, 1e+300]"
    )
    with pytest.raises(ag.InputError, match=r"head_dim must be an integer; found 64\.5"):
        read("spec", {"head_dim": 64.5})


def test_a_null_is_a_key_left_out():
    nulls = dict.fromkeys(("version", "head_dim", "causal", "takes", "inputs", "mask_mod"))
    spec = read("spec", nulls | {"rope": {"style": "half", "base": None}})
    assert spec == ag.Spec(rope=ag.Rope(style="half"))


@pytest.mark.parametrize(
    ("kind", "flag"), [("config", "--config"), ("devices", "--arch"), ("tuning", "tuned import")]
)
def test_another_kind_of_file_as_a_spec(kind, flag):
    with pytest.raises(ag.InputError, match=flag):
        read("spec", KINDS[kind][0])


def test_a_device_file_may_hold_more():
    sample = KINDS["devices"][0]
    more = sample | {"timings": [1.5], "devices": [sample["devices"][0] | {"browser": "any"}]}
    assert read("devices", more) == read("devices", sample)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"features": "subgroups"}, "must be a list"), ({"subgroup_size": 24}, "power of two")],
)
def test_a_device_that_cannot_be(changes, message):
    arch = KINDS["devices"][0]["devices"][0]["arch"] | changes
    with pytest.raises(ag.InputError, match=message):
        read("devices", {"version": 1, "devices": [{"arch": arch}]})


def test_a_config_may_hold_keys_that_look_alike():
    plain = {"model_type": "gemma3_text", "sliding_window": 512}
    assert ag.from_config(plain | {"_sliding_window_pattern": 6}) == ag.from_config(plain)
    assert ag.from_config(plain | {"sliding_windows": 9}) == ag.from_config(plain)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_device_file_through_a_pipe():
    os.mkfifo("pipe")
    sample = PROMISED / "devices_v1.json"
    threading.Thread(
        target=Path("pipe").write_bytes, args=[sample.read_bytes()], daemon=True
    ).start()
    assert resolve_arch("pipe", None) == resolve_arch(sample, None)


def chain(start, count, op):
    """Steps that apply `op` to the last result and itself, again and again."""
    return [start, *([op, index, index] for index in range(count))]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"score_mod": chain(["var", "score"], MAX_STEPS, "add")}, f"1 to {MAX_STEPS} steps"),
        ({"score_mod": chain(["var", "score"], MAX_NODES, "add")}, f"{MAX_NODES + 1} operations"),
        ({"score_mod": chain(["var", "score"], MAX_DEPTH, "add")}, f"{MAX_DEPTH + 1} deep"),
        ({"score_mod": chain(["int", 3], 100, "mul")}, "step 5, .* the constant must be from"),
        ({"rope": {"style": "half", "base": 1e-320}}, "too small for float32"),
        ({"score_mod": [["float", True]]}, "must be a number"),
        (
            {"inputs": {f"t{i}": {"dtype": "bool", "rank": 1} for i in range(MAX_INPUTS + 1)}},
            f"the limit is {MAX_INPUTS}",
        ),
    ],
)
def test_the_limits_of_a_spec(record, message):
    with pytest.raises(ag.InputError, match=message):
        read("spec", record)


def places(value):
    """For each string in a JSON value, key or not: a function that puts another in its place."""
    if isinstance(value, str):
        yield lambda new: new(value)
    elif isinstance(value, list):
        for at, item in enumerate(value):
            for put in places(item):
                yield lambda new, at=at, put=put: [*value[:at], put(new), *value[at + 1 :]]
    elif isinstance(value, dict):
        for put in places([list(pair) for pair in value.items()]):
            yield lambda new, put=put: dict(put(new))


@pytest.mark.parametrize("kind", ["spec", "config", "devices"])
def test_no_string_from_a_file_reaches_the_source(kind):
    for put in places(KINDS[kind][0]):
        try:
            found = read(kind, put(lambda old: old + "\nplanted();"))
            arguments = (ag.Spec(), "file.json") if kind == "devices" else (found, None)
            assert "planted" not in ag.emit(arguments[0], arch=arguments[1]).source
        except ag.Error:
            continue


@pytest.mark.parametrize("name", ["a;b", "a\n", "é", "1a", "a b", "", "a" * 65, "a_size0"])
def test_a_table_name_is_an_identifier(name):
    with pytest.raises(ag.InputError, match="ASCII identifier"):
        read("spec", json.dumps(KINDS["spec"][0]).replace('"ids"', json.dumps(name)).encode())


def test_a_file_name_stays_out_of_the_source():
    shutil.copy(PROMISED / "devices_v1.json", "planted.json")
    assert "planted" not in attngen("emit --arch planted.json").stdout
