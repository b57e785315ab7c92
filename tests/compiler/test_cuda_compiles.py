"""Every CUDA family through NVRTC, which needs no GPU."""

import re
from itertools import cycle, product

import numpy as np
import pytest

import attngen as ag
from attngen.base.dtypes import KERNEL_DTYPES
from attngen.compiler.lowering import lower
from attngen.compiler.programs.append import build_append_program
from attngen.compiler.programs.merge import build_merge_program
from attngen.conformance import specs
from attngen.conformance.subject import SUBJECTS
from attngen.dispatch.schedules import Defaults
from attngen.program.arch import PRESETS
from attngen.runtime.cuda import nvrtc
from attngen.spec.caches import CACHE_TYPES

ARCHS = {"wgmma": "sm_90", "mma": "sm_80", "turing_mma": "sm_75", "general": "sm_80"}
ARCHS |= {"wgmma_scheduled": "sm_90", "decode_mma": "sm_80", "decode_general": "sm_80"}
ARCHS |= {"mma_scheduled": "sm_80", "short_mma": "sm_80", "short_wgmma": "sm_90"}
DTYPES = dict.fromkeys((x for x in ARCHS if "mma" in x), "bfloat16") | {"turing_mma": "float16"}
SIZES = ["64", "72", "80", "96", "128", "192/128", "256"]
COMMON = [
    "causal with lengths",
    "softcap",
    "alibi from a table",
    "documents",
    "packed",
    "rope",
    "paged",
]


def report(family, **fields):
    spec = ag.Spec(**fields | {"dtype": DTYPES.get(family, "float32")})
    if not lower(spec).features <= SUBJECTS[f"cuda-{family}"].family.accepts:
        pytest.skip("left to another family")
    program = ag.emit(spec, arch=ARCHS[family], schedule=ag.Schedule(family=family))
    return compiled(program, int(ARCHS[family][3:]))


def compiled(program, capability=80):
    chip = nvrtc.chip_name(capability, program.manifest["requires"]["features"])
    log = nvrtc.compile_source(program.source, chip).log
    # ptxas reports serialised wgmma only as information, under a code from C7500 on.
    assert not re.search(r"C75\d\d|warning", log), log
    return log


def assert_no_spills(log):
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", log)) == {"0"}, log


@pytest.mark.parametrize(
    ("family", "sizes", "causal"),
    [
        pytest.param(*case, marks=[] if case[1:] == ("128", True) else pytest.mark.wide)
        for case in product(ARCHS, SIZES, (False, True))
        # Causal changes the schedule of prefill on tensor cores, and little else.
        if case[2] or case[0] in ("wgmma", "mma")
    ],
)
def test_default_schedules_do_not_spill(family, sizes, causal):
    dims = [int(size) for size in sizes.split("/")]
    assert_no_spills(report(family, head_dim=dims[0], v_head_dim=dims[-1], causal=causal))


@pytest.mark.parametrize(
    ("family", "name", "head_dim"),
    [
        pytest.param(*case, marks=pytest.mark.wide if turn % 6 != 1 else [])
        for turn, case in enumerate(product(ARCHS, COMMON, (64, 128)))
    ],
)
def test_common_variants_do_not_spill(family, head_dim, name):
    assert_no_spills(report(family, **specs.ALL[name] | {"head_dim": head_dim}))


@pytest.mark.parametrize(
    ("dtype", "head_dim"), [("bfloat16", 512), ("float32", 64), ("float32", 128)]
)
def test_wide_heads_and_float32_are_on_tensor_cores(dtype, head_dim):
    program = ag.emit(ag.Spec(head_dim=head_dim, dtype=dtype, causal=True), arch="sm_86")
    assert program.manifest["requires"]["features"] == ["mma"]
    assert_no_spills(compiled(program, 86))


HALVES = dict(head_dim=128, dtype="bfloat16")
SCALED_PAGES = (*specs.PAGES, *specs.SCALED)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("wide_wgmma", dict(HALVES, head_dim=512)),
        *(
            pytest.param(*case, marks=pytest.mark.wide)
            for case in (
                ("decode_wgmma", dict(HALVES, head_dim=512, q_heads_per_kv=8, takes=("mask",))),
                (
                    "decode_wgmma",
                    HALVES | specs.LATENT | dict(q_heads_per_kv=128, block_size=(1, 1)),
                ),
                ("wide_wgmma", HALVES | specs.LATENT | dict(q_heads_per_kv=16, takes=specs.PAGES)),
                ("wgmma_scheduled", dict(HALVES, kv_dtype=specs.E4M3, takes=SCALED_PAGES)),
                (
                    "wgmma_scheduled",
                    dict(HALVES, dtype="float16", kv_dtype="int8", takes=SCALED_PAGES),
                ),
                ("wgmma_scheduled", dict(HALVES, rope=specs.HALF, takes=specs.PAGES)),
                ("wgmma", dict(HALVES, bias_dtype="bfloat16", takes=("bias",))),
                ("wgmma", dict(HALVES, causal=True, takes=("mask",))),
                ("wgmma", HALVES | specs.LISTED["counted lists"]),
            )
        ),
    ],
)
def test_hopper_takes_wide_heads_small_caches_and_biases_on_wgmma(family, fields):
    schedule = ag.Schedule(decode=family.startswith("decode"))
    program = ag.emit(ag.Spec(**fields), arch="sm_90", schedule=schedule)
    assert program.manifest["schedule"]["family"] == family
    assert_no_spills(compiled(program, 90))


@pytest.mark.wide
@pytest.mark.parametrize("head_dim", [32, 64])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        dict(takes=("mask",)),
        dict(takes=("mask", "kv_lens", "lse")),
        dict(takes=("bias",), bias_dtype="bfloat16"),
    ],
)
def test_wide_tiles_for_short_sequences_do_not_spill(fields, head_dim):
    spec = ag.Spec(**fields, head_dim=head_dim, dtype="bfloat16")
    for schedule in Defaults(spec, PRESETS["sm_90"], ag.Schedule(), 132).prefills:
        if schedule.family == "short_wgmma":
            assert_no_spills(compiled(ag.emit(spec, arch="sm_90", schedule=schedule), 90))


@pytest.mark.wide
@pytest.mark.parametrize(("name", "head_dim"), list(zip(COMMON * 2, cycle([64, 96, 128, 256]))))
def test_defaults_for_other_shapes_do_not_spill(name, head_dim):
    spec = ag.Spec(**specs.ALL[name] | {"head_dim": head_dim, "dtype": "bfloat16"})
    for schedule in Defaults(spec, PRESETS["sm_90"], ag.Schedule(), 132).prefills[1:]:
        assert_no_spills(compiled(ag.emit(spec, arch="sm_90", schedule=schedule), 90))


@pytest.mark.wide
@pytest.mark.parametrize(
    ("family", "name"),
    # The families share the variants' code, and test_lean_source.py renders every pair.
    [
        (family, name)
        for (row, family), (column, name) in product(enumerate(ARCHS), enumerate(specs.ALL))
        if (row + column) % 4 == 0
    ],
)
def test_every_variant_compiles(family, name):
    if "mma" in family and specs.ALL[name].get("head_dim", 8) % 8:
        pytest.skip("left to the general family")
    assert "registers" in report(family, **specs.ALL[name])


@pytest.mark.parametrize("family", ARCHS)
def test_the_smallest_heads_compile(family):
    """Most of their constants are 1, and are folded away."""
    assert "registers" in report(family, head_dim=8 if "mma" in family else 1)


@pytest.mark.parametrize("head_dim", [128, pytest.param(256, marks=pytest.mark.wide)])
@pytest.mark.parametrize("capability", [86, 89, 100, 120])
def test_other_chips(capability, head_dim):
    spec, arch = ag.Spec(head_dim=head_dim, dtype="float16", causal=True), f"sm_{capability}"
    for decode in (False, True):
        program = ag.emit(spec, arch=arch, schedule=ag.Schedule(decode=decode))
        assert program.manifest["requires"]["features"] == ["mma"]
        assert program.manifest["requires"]["shared_bytes"] <= PRESETS[arch].shared_bytes
        assert f"for '{arch}'" in compiled(program, capability)


@pytest.mark.parametrize(("dtype", "decode"), list(product(KERNEL_DTYPES, (False, True))))
def test_sm_75_has_tensor_cores_for_float16_prefill_alone(dtype, decode):
    spec = ag.Spec(head_dim=128, dtype=dtype, causal=True)
    program = ag.emit(spec, arch="sm_75", schedule=ag.Schedule(decode=decode))
    requires = program.manifest["requires"]
    assert requires["features"] == ["mma_k8"] * (dtype == "float16" and not decode)
    assert requires["shared_bytes"] <= 64 * 1024
    assert "for 'sm_75'" in compiled(program, 75)


@pytest.mark.parametrize("capability", [80, pytest.param(75, marks=pytest.mark.wide)])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_append_and_merge(dtype, capability):
    arch, rope = PRESETS[f"sm_{capability}"], ag.Rope(style="half", dim=32)
    packed = ("kv_lens", "page_table", "cu_seqlens_q", "q_lens", "q_positions", "rope_tables")
    for fields in ({}, dict(rope=rope), dict(rope=rope, takes=packed, layout="bshd")):
        spec = ag.Spec(**dict(dtype=dtype, takes=("kv_lens",)) | fields)
        assert_no_spills(compiled(build_append_program(spec, arch, aligned=True), capability))
    for a, out in {(dtype, dtype), (dtype, "float32"), ("float32", dtype)}:
        assert_no_spills(compiled(build_merge_program(arch, a, dtype, out), capability))


def test_the_widest_values_of_a_tall_tile():
    tall = dict(arch="sm_90", schedule=ag.Schedule(family="wgmma", tile_q=192))
    assert "registers" in compiled(ag.emit(ag.Spec(head_dim=192, dtype="float16"), **tall), 90)
    with pytest.raises(ag.UnsupportedError, match="up to 192 columns"):
        ag.emit(ag.Spec(head_dim=200, dtype="float16"), **tall)


def test_a_compiler_error_carries_the_log():
    with pytest.raises(ag.DeviceError, match="no_such_name"):
        nvrtc.compile_source("int x = no_such_name;", "sm_80")


@pytest.mark.parametrize("family", ARCHS)
def test_contiguous_arrays(family):
    spec = ag.Spec(**specs.ALL["rope"] | {"dtype": DTYPES.get(family, "float32")})
    schedule = ag.Schedule(family=family)
    program = ag.emit(spec, arch=ARCHS[family], schedule=schedule, contiguous=True)
    assert "registers" in compiled(program, int(ARCHS[family][3:]))


@pytest.mark.parametrize("family", ["wgmma", pytest.param("mma", marks=pytest.mark.wide)])
def test_sines_need_no_stack(family):
    def waves(score, b, h, q_idx, kv_idx):
        return score + np.cos(0.1 * (q_idx - kv_idx))

    assert_no_spills(report(family, head_dim=64, score_mod=waves))


@pytest.mark.parametrize(
    ("name", "family", "capability"),
    [
        ("latent", "decode_mma", 86),
        pytest.param("paged e4m3", "decode_mma", 90, marks=pytest.mark.wide),
        pytest.param("int8 with gaps", "mma", 80, marks=pytest.mark.wide),
        pytest.param("latent e4m3", "mma", 86, marks=pytest.mark.wide),
        pytest.param("q8_0", "general", 75, marks=pytest.mark.wide),
        pytest.param("q4_0", "decode_general", 75, marks=pytest.mark.wide),
    ],
)
def test_caches_do_not_spill(name, family, capability):
    spec, arch = ag.Spec(**specs.CACHES[name]), f"sm_{capability}"
    program = ag.emit(spec, arch=arch, schedule=ag.Schedule(family=family))
    assert_no_spills(compiled(program, capability))


@pytest.mark.wide
@pytest.mark.parametrize("kind", CACHE_TYPES.values(), ids=CACHE_TYPES)
def test_appends_that_convert(kind):
    takes, rope = ("kv_lens", *specs.SCALED), ag.Rope(style="half")
    spec = ag.Spec(dtype="float16", kv_dtype=kind.name, takes=takes, rope=rope)
    form = dict(aligned=True, compute_scales=kind.full_scale is not None)
    assert_no_spills(compiled(build_append_program(spec, PRESETS["sm_75"], **form), 75))
