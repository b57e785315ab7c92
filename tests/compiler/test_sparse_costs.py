"""A sparse mask's scratch and workgroups grow with the length, and not with its square."""

import math

import numpy as np
import pytest

import attngen as ag
from attngen import variants
from attngen.compiler.programs.backward import build_backward_program
from attngen.conformance.specs import following
from attngen.program import formula
from attngen.program.arch import PRESETS

DOCUMENTS = dict(mask_mod=variants.documents(), inputs={"document_ids": ag.Input("int32", 1)})
PACKED = dict(layout="bshd", takes=("cu_seqlens_q", "cu_seqlens_kv"))
MASKS = {
    "a window with a table": dict(DOCUMENTS, window=(16, 0)),
    "documents": dict(DOCUMENTS, causal=True),
    "packed documents": DOCUMENTS | PACKED,
    "short lists": following(128, 128, are_short=True),
}


def costs(manifest, length):
    """The words of scratch, and the workgroups of all passes."""
    is_packed = "cu_seqlens_q" in manifest["spec"].get("takes", ())
    values = dict(batch=length // 1024 if is_packed else 1, heads=1, q_len=length, kv_len=length)
    values |= dict(align_end=1, q_shift=0, multiprocessors=132)
    for name, entry in manifest["spec"]["inputs"].items():
        shape = (1, 1, length // 128, 8)[: entry["rank"]] if entry["rank"] > 1 else (length,)
        values |= {f"in_{name}_size{axis}": size for axis, size in enumerate(shape)}
    for name, size in manifest["derived"].items():
        values[name] = formula.evaluate(size, values)

    def total(shapes):
        return sum(math.prod(formula.evaluate(x, values) for x in shape) for shape in shapes)

    masks = [x for x in manifest["arrays"] if x["role"] == "scratch" and x["dtype"] == "int32"]
    return np.array(
        [total(x["shape"] for x in masks), total(x["grid"] for x in manifest["passes"])]
    )


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("mask", MASKS)
def test_on_cuda(arch, mask):
    spec = ag.Spec(**MASKS[mask], dtype="float16")
    backward = build_backward_program(spec, PRESETS[arch], deterministic=True)
    for program in (ag.emit(spec, arch=arch), backward):
        short, long = (costs(program.manifest, n) for n in (2**20, 2**21))
        assert all(long <= 2.01 * short)
        assert 4 * long[0] <= 48 * 2**21


def test_a_window_with_a_table_on_wgsl():
    manifest = ag.emit(ag.Spec(**MASKS["a window with a table"], dtype="float16")).manifest
    assert all(costs(manifest, 1_024_000) <= 10 * costs(manifest, 102_400))
