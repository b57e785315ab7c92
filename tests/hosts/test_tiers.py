"""The WGSL presets for laptops, phones and Apple's GPUs, and their places in a bundle."""

import json
from dataclasses import replace

import pytest

import attngen as ag
from attngen.compiler.families import choose
from attngen.hosts.bundles import bundles_for
from attngen.hosts.destinations import read_destination
from attngen.program.arch import PRESETS, SUBGROUP_MATRIX, read_arch
from attngen.program.schedule import Shape
from attngen.tuning.search import candidates
from tests.support.backends import assert_sample, require


def registers(spec, arch, schedule):
    return choose(spec, arch, schedule)[1].details["teams"].registers


def bundled(*archs, kernel="attention", schedule=None, **fields):
    spec = ag.Spec(**fields)
    destinations = [read_destination(arch, None, spec) for arch in archs]
    bundles = bundles_for(kernel, spec, destinations, schedule or ag.Schedule())
    return [bundle.destination.name for bundle in bundles]


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("head_dim", [64, 80, 128, 256])
def test_mobile_needs_8_lanes_and_half_the_registers(head_dim, decode):
    spec, schedule = ag.Spec(head_dim=head_dim, dtype="float16"), ag.Schedule(decode=decode)
    requires = ag.emit(spec, arch="mobile", schedule=schedule).manifest["requires"]
    assert (requires["features"], requires["subgroup_size"]) == (["subgroups"], 8)
    assert requires["shared_bytes"] <= 16384
    assert registers(spec, PRESETS["mobile"], schedule) <= 64


@pytest.mark.wide
@pytest.mark.parametrize(("head_dim", "dtype"), [(128, "float16"), (256, "bfloat16")])
def test_mobile_is_right_at_large_heads(head_dim, dtype):
    require("wgsl", ["subgroups"])
    spec = ag.Spec(head_dim=head_dim, dtype=dtype, causal=True, q_heads_per_kv=4)
    kernel = ag.compile(spec, arch="mobile")
    assert_sample(kernel, q_len=70, kv_len=90, kv_heads=1)
    assert_sample(kernel, q_len=3, kv_len=200, kv_heads=1)


def test_mobile_joins_a_bundle_whose_presets_need_wider_subgroups():
    tiers = ["desktop", "mobile", "portable"]
    assert bundled("desktop", head_dim=128) == tiers
    assert bundled("portable", "desktop", head_dim=256) == tiers
    assert bundled("mobile", "desktop", head_dim=128) == tiers
    assert bundled("desktop", head_dim=256, schedule=ag.Schedule(lanes=32)) == tiers
    assert bundled("desktop", head_dim=64) == ["desktop", "portable"]
    assert bundled("desktop", kernel="merge", head_dim=128) == ["desktop", "portable"]
    assert bundled("portable", head_dim=128) == ["portable"]


def test_the_arch_whose_matrices_take_the_spec_goes_first():
    archs = ("dawn-matrix", "apple-matrix")
    assert bundled(*archs, dtype="bfloat16")[0] == "apple-matrix"
    assert bundled(*archs[::-1], dtype="float16", head_dim=256)[0] == "dawn-matrix"


def test_the_tuner_offers_schedules_with_few_registers():
    spec, arch = ag.Spec(head_dim=256), PRESETS["desktop"]
    offered = candidates(spec, arch, Shape(1, 8, 1024, 1024))
    assert {16, 32, 64, 128} <= {registers(spec, arch, schedule) for schedule in offered}


def test_matrices_of_another_type_are_no_matrices():
    apple, dawn = PRESETS["apple-matrix"], PRESETS["dawn-matrix"]
    for device, limit in ((apple, dawn), (dawn, apple)):
        assert SUBGROUP_MATRIX not in device.within(limit).features
    assert replace(apple, matrix_types=("f16", "f32")).within(apple) == apple


def test_every_preset_survives_a_device_file():
    for arch in PRESETS.values():
        assert replace(read_arch(json.loads(json.dumps(arch.to_dict()))), name=arch.name) == arch


@pytest.mark.parametrize(
    "fault", [dict(registers=0), dict(matrix_types=["u8"]), dict(matrix_types="f32")]
)
def test_a_bad_device_file_is_refused(fault):
    with pytest.raises(ag.InputError, match=next(iter(fault))):
        read_arch(PRESETS["portable"].to_dict() | {"features": []} | fault)
