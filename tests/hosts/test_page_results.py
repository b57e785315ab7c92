"""The schedules that the page offers, and what `emit` makes of its results."""

import json
import re
from pathlib import Path

import pytest

import attngen as ag
from attngen.compiler.families import choose
from attngen.hosts.destinations import read_destination
from attngen.program.arch import read_arch
from tests.support import hosts

STORED = json.loads((Path(__file__).parents[1] / "promised" / "page_result_v1.json").read_text())
TUNED = ag.Spec(head_dim=4, dtype="bfloat16")


def result(folder, name, **changes):
    (folder / name).write_text(json.dumps(STORED | {"tuning": STORED["tuning"] | changes}))
    return "--arch", folder / name


def archs_of(folder):
    return re.findall(r'Bundle \{ arch: "(.*?)"', (folder / "attention.rs").read_text())


def test_two_results_for_one_device_are_refused(tmp_path):
    first, second = result(tmp_path, "a.json"), result(tmp_path, "b.json")
    refusal = hosts.emit(tmp_path, TUNED, "--host js --decode", *first, *second, status=2).stderr
    assert "a.json and b.json both tune this spec" in refusal
    elsewhere = result(tmp_path, "b.json", adapter=dict(vendor="intel", architecture="gen-9"))
    hosts.emit(tmp_path, TUNED, "--host rust --decode", *first, *elsewhere)
    assert archs_of(tmp_path) == ["a.json", "b.json", "portable"]


def test_a_result_for_another_spec_does_not_hide_this_ones(tmp_path):
    other, own = result(tmp_path, "other.json", spec="0"), result(tmp_path, "own.json")
    hosts.emit(tmp_path, TUNED, "--host rust --decode", *other, *own)
    assert archs_of(tmp_path) == ["own.json", "portable"]


def test_a_kind_of_which_none_passed_is_refused_where_it_is_needed(tmp_path):
    failed = {"schedule": {"family": "tiled"}, "ok": False}
    arch = result(tmp_path, "device.json", trials=[*STORED["tuning"]["trials"], failed])
    for flags in ("", "--host js"):
        refusal = hosts.emit(tmp_path, TUNED, flags, *arch, status=2).stderr
        assert "No prefill kernel passed" in refusal
    assert not list(tmp_path.glob("attention.*"))
    hosts.emit(tmp_path, TUNED, "--name a --decode", *arch)
    hosts.emit(tmp_path, TUNED, "--name b --tile-kv 8", *arch)
    hosts.emit(tmp_path, TUNED, "--kernel merge", *arch)


def test_a_kind_that_was_never_tried_is_named(tmp_path):
    arch = result(tmp_path, "device.json")
    assert "holds no prefill kernel" in hosts.emit(tmp_path, TUNED, "", *arch).stderr
    assert "holds no" not in hosts.emit(tmp_path, TUNED, "--name a --decode", *arch).stderr


@pytest.mark.wide
def test_the_page_offers_mobile_and_fewer_registers_and_their_winners_come_back(tmp_path):
    spec = ag.Spec(head_dim=128)
    hosts.emit(tmp_path, spec, "--host js --q-len 64 --heads 1")
    page = (tmp_path / "index.html").read_text()
    data = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])
    held = {}
    for offer in data["candidates"]:
        winner = dict(arch=offer["arch"], schedule=offer["manifest"]["schedule"])
        plan = choose(spec, read_arch(winner["arch"]), ag.Schedule(**winner["schedule"]))[1]
        held.setdefault((offer["label"], offer["kind"]), set()).add(plan.details["teams"].registers)
        if "registers" in offer["arch"]:
            path = result(tmp_path, "device.json", spec=data["digest"], winners=[winner])[1]
            (back,) = read_destination(str(path), "wgsl", spec).winners.values()
            assert choose(spec, back.arch, back.schedule)[1] == plan
    for label in ("portable", "mobile", "desktop"):
        assert held[label, "prefill"] >= {32, 64}
        assert min(held[label, "decode"]) <= 32
