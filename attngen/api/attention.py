"""The public functions."""

from typing import Any, Unpack

import numpy as np

from attngen.api.attending import ATTENTION, ATTENTION_STATE, describe
from attngen.api.compiling import compilable
from attngen.api.kernel import Kernel
from attngen.api.keywords import AttentionOptions
from attngen.api.placing import resident
from attngen.base import dtypes
from attngen.base.arrays import Array, DeviceArray
from attngen.base.errors import InputError
from attngen.compiler.programs.attention import build_program
from attngen.dispatch.devices import place
from attngen.dispatch.results import AttentionState
from attngen.oracle import attention as oracle
from attngen.program import Program
from attngen.program.arch import ArchChoice, resolve_arch
from attngen.program.schedule import Schedule, as_schedule
from attngen.spec import Spec, as_spec


@compilable
def attention(q: Any, k: Any, v: Any, **options: Unpack[AttentionOptions]) -> Any:
    """softmax(q k^T * scale) v, on a kernel compiled for this variant on first use.

    q, k and v are numpy, CuPy or torch arrays, or come from `to_device`, and the result is of the
    same kind. Their axes are [batch, heads, length, dim], where batch may be left out. Sizes, dtype
    and the grouping of heads are read off them.

    Keywords, for which None means absent:
        layout, causal, window, softcap, mask_mod, score_mod, rope, dropout: As in `Spec`.
        kv_dtype: How k and v are stored. Only "q8_0" and "q4_0" need naming: their arrays are
            uint8, and the last axis counts bytes.
        k_scale, v_scale: The kernel computes with `k * k_scale`. A number, or an array that
            broadcasts against k with 1 as its last axis.
        v_head_dim: With `v=None`, the values are so many of the first columns of k.
        scale: Default `head_dim ** -0.5`.
        q_lens, kv_lens: [batch] valid lengths. Padded query rows give zeros.
        q_offset: Position of the first query: an integer, a [batch] array, or "end" (the default).
        mask, bias: Boolean and additive arrays that broadcast to [batch, heads, q_len, kv_len].
        sinks: [heads] extra softmax logits.
        inputs: The tables that mask_mod and score_mod name.
        cu_seqlens_q, cu_seqlens_kv: [batch + 1] offsets of packed sequences.
        q_positions, kv_positions: [length] or [batch, length], for RoPE only.
        rope_tables: The caller's own (cos, sin), each [positions, dim / 2].
        page_table: [batch, max_pages]. k and v are then pools of pages.
        key_blocks, block_size: [batch, heads, query blocks, n] lists of the blocks of keys that
            each block of rows may see, with -1 where unused; and the blocks' `(rows, keys)`.
        seed: A 32-bit integer or an array of one, which decides what dropout drops. With torch
            tensors it defaults to one from torch's generator.
        out: An array to write into.
        target, arch, schedule, batch_invariant: As in `compile`. `target` defaults to where the
            arrays live.
    """
    arguments: dict[str, Any] = {"q": q, "k": k, "v": v, **options}
    return (ATTENTION.run(arguments) or [arguments["out"]])[0]


@compilable
def attention_state(q: Any, k: Any, v: Any, **options: Unpack[AttentionOptions]) -> AttentionState:
    """`attention`, with each row's log-sum-exp beside the output."""
    return ATTENTION_STATE.state({"q": q, "k": k, "v": v, **options})


@compilable
def reference(q: Any, k: Any, v: Any, **options: Unpack[AttentionOptions]) -> Array:
    """What `attention` should give, as a float64 numpy array computed on the host.

    It takes the same keywords, and float64 inputs too. `target`, `arch` and `schedule` have no
    effect.
    """
    spec, call = describe(q, k, v, options, exact=True)
    out = call.out
    if out is not None and (out.home != "host" or dtypes.table_dtype(out.dtype) != "float32"):
        raise InputError("reference computes on the host, so out must be a host array of floats.")
    result, _ = oracle.solve(spec, call)
    if out is None:
        return result
    out.data[...] = result
    return np.asarray(out.data)


@compilable
def emit(
    spec: Spec,
    *,
    target: str | None = None,
    arch: ArchChoice = None,
    schedule: Schedule | None = None,
    batch_invariant: bool | None = None,
    sliced: bool = False,
    contiguous: bool = False,
    offsets: bool = False,
) -> Program:
    """The source and manifest of a kernel. Needs no device, and gives the same bytes everywhere.

    Args:
        target: "wgsl" or "cuda". Defaults to that of `arch`, or else "wgsl".
        arch: What the kernel may use: "portable" (the WGSL default), "desktop", "sm_80" (the CUDA
            default), "sm_90", another CUDA preset, or a file from `attngen devices --json`.
        schedule: Fields left out are chosen.
        batch_invariant: Keep each sequence's bits the same, whatever else is in its call.
        sliced: For WGSL, the program that also runs calls too large for one launch.
        contiguous: For packed arrays only. The kernel works out all that follows from the sizes.
        offsets: For WGSL, the program whose arrays may start anywhere in their buffers.
    """
    chosen = as_spec(spec), resolve_arch(arch, target), as_schedule(schedule, batch_invariant)
    return build_program(*chosen, sliced=sliced, contiguous=contiguous, offsets=offsets)


@compilable
def compile(
    spec: Spec,
    *,
    target: str | None = None,
    arch: ArchChoice = None,
    schedule: Schedule | None = None,
    batch_invariant: bool | None = None,
) -> Kernel:
    """Compile `spec` for the device at hand.

    Args:
        target: "wgsl" or "cuda". Defaults to that of `arch`, or else to CUDA if it works.
        arch: Use no more than this offers, such as "sm_80" on an H100.
        schedule: Fields left out are chosen.
        batch_invariant: Keep each sequence's bits the same, whatever else is in its call.
    """
    spec, schedule = as_spec(spec), as_schedule(schedule, batch_invariant)
    return Kernel(spec, place(None, target, arch), schedule)


@compilable
def to_device(array: Any, *, target: str | None = None, arch: ArchChoice = None) -> DeviceArray:
    """Copy `array` to the device of `target`, where it stays between calls.

    Integers are held in 32 bits, and float64 becomes float32. An 8-bit array of three or more axes
    may be a cache, and stays as it is. `arch` matters for "dawn-matrix", which runs on a device of
    its own.
    """
    return resident(array, place(None, target, arch).device)
