"""The kernels in generated/. Run as a module, it writes them anew."""

import shutil
from dataclasses import replace
from pathlib import Path

import attngen as ag
from attngen.compiler.programs.backward import build_backward_program
from attngen.program.arch import PRESETS
from examples import variants

FOLDER = Path(__file__).parents[2] / "generated"

LLAMA = ag.Spec(head_dim=128, dtype="bfloat16", layout="bshd", q_heads_per_kv=4, causal=True)
GEMMA = ag.Spec(head_dim=256, dtype="bfloat16", causal=True, window=(4095, 0), softcap=50)
PACKED = ag.Spec(
    dtype="float16", layout="bshd", causal=True, takes=("cu_seqlens_q", "cu_seqlens_kv", "lse")
)
ROPE = ag.Rope(style="half", base=500_000, scaling=ag.scaling.Llama3(8, 8192))
LLAMA_ROPE = replace(LLAMA, rope=ROPE)
LLAMA_PAGED = replace(LLAMA, rope=replace(ROPE, rotate="q"), takes=("kv_lens", "page_table"))
SERVING = replace(LLAMA_PAGED, takes=(*LLAMA_PAGED.takes, "cu_seqlens_q"))
VIT = ag.Spec(dtype="float16", layout="bshd")

SWIN = ag.Spec(head_dim=32, dtype="float16", bias_dtype="float16", takes=("bias",))
KERNELS = {
    "portable_causal": (ag.Spec(causal=True), "portable"),
    "portable_vit": (VIT, "portable"),
    "portable_documents": (variants.documents, "portable"),
    "portable_neighbourhood": (variants.image, "portable"),
    "desktop_llama": (LLAMA, "desktop"),
    "desktop_streaming": (variants.streaming, "desktop"),
    "desktop_alibi": (variants.alibi, "desktop"),
    "dawn_matrix_llama": (replace(LLAMA, dtype="float16"), "dawn-matrix"),
    "apple_matrix_llama": (LLAMA, "apple-matrix"),
    "mobile_llama": (LLAMA, "mobile"),
    "sm_75_vit": (VIT, "sm_75"),
    "sm_80_float32": (ag.Spec(causal=True), "sm_80"),
    "sm_80_llama": (LLAMA, "sm_80"),
    "sm_75_float32": (ag.Spec(causal=True), "sm_75"),
    "sm_90_serving": (SERVING, "sm_90"),
    "desktop_serving": (SERVING, "desktop"),
    "sm_80_packed": (PACKED, "sm_80"),
    "sm_90_vae": (ag.Spec(head_dim=512, dtype="bfloat16"), "sm_90"),
    "sm_90_vit": (VIT, "sm_90"),
    "sm_80_swin": (SWIN, "sm_80"),
    "sm_90_swin": (SWIN, "sm_90"),
    "sm_90_llama": (LLAMA, "sm_90"),
    "sm_90_gemma": (GEMMA, "sm_90"),
    "sm_90_alibi": (variants.alibi, "sm_90"),
    "sm_90_documents": (variants.documents, "sm_90"),
    "sm_90_llama_rope": (LLAMA_ROPE, "sm_90"),
    "desktop_q8_0": (replace(LLAMA, kv_dtype="q8_0"), "desktop"),
    "desktop_llama_rope": (LLAMA_ROPE, "desktop"),
    "portable_decode": (ag.Spec(dtype="float16", causal=True, takes=("kv_lens",)), "portable"),
    "desktop_paged_decode": (LLAMA_PAGED, "desktop"),
    "sm_80_paged_decode": (LLAMA_PAGED, "sm_80"),
}
SCHEDULES = {
    "sm_80_swin": ag.Schedule(family="short_mma"),
    "sm_90_swin": ag.Schedule(family="short_wgmma", tile_kv=64),
}
# With what they differentiate beside q, k and v.
BACKWARD = {
    "portable_causal_backward": (ag.Spec(causal=True), "portable", ()),
    "sm_80_llama_backward": (replace(LLAMA_ROPE, takes=("bias",)), "sm_80", ("bias",)),
    "sm_90_llama_backward": (LLAMA, "sm_90", ()),
    "sm_80_float32_backward": (ag.Spec(causal=True), "sm_80", ()),
}


def write(folder):
    for name, (spec, arch) in KERNELS.items():
        schedule = SCHEDULES.get(name) or ag.Schedule(decode="decode" in name)
        program = ag.emit(spec, arch=arch, schedule=schedule)
        program.save(folder / program.manifest["target"], name=name)
    for name, (spec, arch, wrt) in BACKWARD.items():
        program = build_backward_program(spec, PRESETS[arch], wrt)
        program.save(folder / program.manifest["target"], name=name)


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    write(FOLDER)
