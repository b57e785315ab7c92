"""Stored tuning results: importing, damage, and writers side by side."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import attngen as ag
from attngen.dispatch import tuned
from attngen.program.arch import PORTABLE
from tests.support.commands import attngen

KEY = tuned.key_of("device", "driver", PORTABLE, ag.Spec(softcap=30))
FAST = ag.Schedule(family="tiled", tile_q=32, tile_kv=4, threads=32, lanes=1)


@pytest.fixture(autouse=True)
def _own_store(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTNGEN_CACHE_DIR", str(tmp_path / "cache"))


def entry(length):
    return tuned.Entry(KEY, (1, length, length), FAST, 1.0, 2.0)


@pytest.mark.parametrize(
    ("part", "name", "value", "message"),
    [
        ("schedule", "tile_q", -1, "tile_q must be"),
        ("schedule", "family", "\ud800", "family must be"),
        ("bucket", "q_len", 3, "powers of two"),
        ("key", "arch", float("nan"), "not a file of tuning results"),
        ("key", "arch", {}, "lacks 'target'"),
        ("key", "arch", PORTABLE.to_dict() | {"name": float("inf")}, "must be text"),
        ("key", "devise", "a", "Did you mean 'device'"),
    ],
)
def test_a_bad_import_stores_nothing(tmp_path, part, name, value, message):
    document = json.loads(tuned.as_document([entry(1), entry(2)]))
    document["results"][1][part][name] = value
    (tmp_path / "bad.json").write_text(json.dumps(document))
    assert message in attngen(f"tuned import {tmp_path}/bad.json", 2).stderr
    assert not tuned.entries()


def test_damaged_files_cost_only_themselves(tmp_path):
    for length in (1, 2, 4, 8):
        tuned.save(entry(length))
    first, *others = sorted(tmp_path.glob("cache/tuning/*/*.json"))
    for path, content in zip(others, (first.read_bytes()[:40], b"[]", b"\xff\x00"), strict=True):
        path.write_bytes(content)
    assert tuned.winners(KEY) == {(1, 1, 1): FAST}
    assert not tuned.winners(KEY | {"driver": "newer"})
    assert attngen(f"tuned export {tmp_path}/all.json").stderr.count("Left out") == 3
    assert (tmp_path / "all.json").read_bytes() == tuned.as_document([entry(1)])


def test_threads_may_save_one_result_at_once():
    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(tuned.save, [entry(1)] * 300))
    assert tuned.winners(KEY) == {(1, 1, 1): FAST}


def test_several_writers_and_a_kill_lose_no_finished_result():
    script = (
        "import sys\nfrom tests.dispatch.test_tuning_store import entry, tuned\n"
        "for i in range(10**9):\n"
        "    tuned.save(entry(2 ** (int(sys.argv[1]) + i % 5)))\n"
        "    if i == 20: print(flush=True)"
    )
    writers = [
        subprocess.Popen([sys.executable, "-c", script, str(first)], stdout=subprocess.PIPE)
        for first in (1, 3, 5)
    ]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.kill()
        writer.communicate()
    assert {e.bucket[1] for e in tuned.entries()} == {2**n for n in range(1, 10)}


def test_a_stray_copy_does_not_hide_a_newer_result():
    tuned.save(entry(1))
    path = tuned._path(entry(1))
    shutil.copy(path, path.with_stem(path.stem + "_old"))
    path.with_name("folder.json").mkdir()
    better = replace(entry(1), schedule=replace(FAST, tile_q=64))
    tuned.save(better)
    assert tuned.winners(KEY) == {(1, 1, 1): better.schedule}
    assert attngen("tuned list").stderr.count("Left out") == 2


def test_an_export_rewritten_by_another_tool_is_still_found(tmp_path):
    text = tuned.as_document([entry(1)]).decode()
    assert "30.0" in text
    (tmp_path / "all.json").write_text(text.replace("30.0", "30"))
    attngen(f"tuned import {tmp_path}/all.json")
    assert tuned.winners(KEY) == {(1, 1, 1): FAST}


def test_a_result_stays_where_the_first_release_put_it():
    path = Path(__file__).parents[1] / "promised" / "tuning_v1.json"
    written = json.loads(path.read_text())["results"][0]["key"]
    (found,) = tuned.read_document(path)
    assert tuned._folder(found.key) == tuned._folder(written)
