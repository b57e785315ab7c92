"""The custom operator `attngen::attention`, through which every function here runs."""

import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import torch

from attngen.api.attending import ATTENTION, ATTENTION_STATE, BY_TOKEN
from attngen.base.arrays import needs_gradients
from attngen.base.errors import InputError, NeedsTorch, UnsupportedError
from attngen.calls.precision import was_read
from attngen.runtime import open_device
from attngen.spec import Spec

Tensor: TypeAlias = torch.Tensor
_PLAIN = (torch.Tensor, torch.nn.Parameter)

# Exported graphs hold this schema, so an argument may only be added at its end, with a default.
# `functions` is the JSON of a Spec that holds a mask_mod and a score_mod, or is empty. `tables` are
# its inputs, in the order of their names.
torch.library.define(
    "attngen::attention",
    "(Tensor q, Tensor k, Tensor v, str functions, Tensor[] tables, Tensor? mask, Tensor? bias, "
    "Tensor? sinks, Tensor? q_offset, bool from_end, bool causal, int? left, int? right, "
    "float? softcap, float? scale, bool by_token, bool lse, Tensor? q_starts=None, "
    "Tensor? kv_starts=None, float dropout=0.0, Tensor? seed=None) -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
OPERATOR = torch.ops.attngen.attention.default


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    functions: str = "",
    tables: Sequence[Tensor] = (),
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    q_offset: Tensor | None = None,
    from_end: bool = False,
    causal: bool = False,
    left: int | None = None,
    right: int | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    by_token: bool = False,
    lse: bool = False,
    q_starts: Tensor | None = None,
    kv_starts: Tensor | None = None,
    dropout: float = 0.0,
) -> tuple[Tensor, Tensor | None]:
    """Attention on [batch, heads, length, dim]: the output, and the log-sum-exp if `lse`.

    Queries stand at `q_offset`, else at the last keys if `from_end`, else at the first. `by_token`
    lays the output out in memory as [batch, length, heads, dim]. With `q_starts` and `kv_starts`,
    the one row holds packed sequences.
    """
    arguments: tuple[Any, ...] = (
        *(q, k, v, functions, list(tables), mask, bias, sinks, q_offset),
        *(from_end, causal, left, right, softcap, scale, by_token, lse, q_starts, kv_starts),
    )
    if dropout:
        arguments += (float(dropout), new_seed(q))
    if not is_watched(q):
        # The dispatcher would take about as long as the rest of the call.
        try:
            return _launch(*arguments)
        except UnsupportedError:
            _needs_gradients(arguments)  # Refuses a tangent in the caller's own terms.
            raise
    _needs_gradients(arguments)
    out, log_sum = OPERATOR(*arguments)
    return out, log_sum if lse else None


def new_seed(like: Tensor) -> Tensor:
    """On the device, so that nothing waits, and each replay of a CUDA graph draws another."""
    return torch.randint(-(2**31), 2**31, (1,), dtype=torch.int32, device=like.device)


def is_watched(q: Tensor) -> bool:
    """Whether something records or reroutes operators, and so must see this one."""
    return bool(
        torch.compiler.is_compiling()
        or type(q) not in _PLAIN
        or q.is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def _needs_gradients(arguments: tuple[Any, ...]) -> bool:
    """Refuses the derivatives that attngen cannot give."""
    if not torch.is_grad_enabled() and torch.autograd.forward_ad._current_level < 0:
        return False
    q, k, v, _, tables, _, bias, sinks = arguments[:8]
    named = [("query", q), ("key", k), ("value", v), ("The bias", bias), ("sinks", sinks)]
    named += [("A captured tensor", table) for table in tables]
    return any([needs_gradients(name, x) for name, x in named if x is not None])  # noqa: C419


def _launch(*arguments: Any, trains: bool = False) -> tuple[Tensor, Tensor | None]:
    (q, k, v), (by_token, lse, *starts) = arguments[:3], arguments[15:]
    keywords = keywords_of(*arguments[3:15])
    # The dispatcher leaves out the last arguments where they have their defaults.
    if len(starts) == 4:
        keywords["dropout"], keywords["seed"] = starts[2:]
    elif len(starts) == 3 and starts[2]:
        raise InputError("The operator takes a seed with dropout.")
    if not starts or starts[0] is None:
        return (_with_gradients if trains else launch)(q, k, v, keywords, by_token, lse)
    keywords |= {"layout": "bshd", "cu_seqlens_q": starts[0], "cu_seqlens_kv": starts[1]}
    rows = q[0].transpose(0, 1), k[0].transpose(0, 1), v[0].transpose(0, 1)
    if trains or _needs_gradients(arguments):
        out, log_sum = _with_gradients(*rows, keywords, False, lse)
        out = out.transpose(0, 1)[None]
        out = out if by_token else out.contiguous()
    else:
        out = _new_output(q, v, by_token)
        keywords["out"] = out[0].transpose(0, 1)
        _, log_sum = launch(*rows, keywords, False, lse)
    return out, None if log_sum is None else log_sum[None]


def keywords_of(
    functions: str = "",
    tables: Sequence[Tensor] = (),
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    q_offset: Tensor | None = None,
    from_end: bool = False,
    causal: bool = False,
    left: int | None = None,
    right: int | None = None,
    softcap: float | None = None,
    scale: float | None = None,
) -> dict[str, Any]:
    """Those of `attngen.attention`. Each costs host time, so the absent ones are left out."""
    keywords: dict[str, Any] = {"causal": causal, "scale": scale}
    keywords["q_offset"] = q_offset if q_offset is not None else "end" if from_end else 0
    if left is not None or right is not None:
        keywords["window"] = (left, right)
    if softcap is not None:
        keywords["softcap"] = softcap
    if mask is not None:
        keywords["mask"] = mask
    if bias is not None:
        keywords["bias"] = _as_bias(bias)
    if sinks is not None:
        keywords["sinks"] = _narrowed(sinks)
    if functions:
        mods, names = _read_functions(functions)
        if len(tables) != len(names):
            raise InputError(f"The functions read {len(names)} tables; found {len(tables)}.")
        keywords |= mods | {"inputs": dict(zip(names, map(_as_table, tables), strict=True)) or None}
    return keywords


def launch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keywords: dict[str, Any],
    by_token: bool,
    lse: bool = False,
    transposes: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The shortest way, for a caller who has made sure that nothing `is_watched`.

    If it `transposes`, the output is [batch, length, heads, dim].
    """
    arguments = {"q": q, "k": k, "v": v, **keywords}
    if not q.is_cuda:
        arguments["target"] = "wgsl"
        if "out" not in keywords:
            arguments["out"] = _new_output(q, v, by_token)
    elif by_token:
        arguments[BY_TOKEN] = True
    try:
        made = (ATTENTION_STATE if lse else ATTENTION).run(arguments)
    except NeedsTorch:
        out, log_sum = _with_gradients(q, k, v, keywords, by_token, lse)
    except UnsupportedError:
        for name, x in (("query", q), ("key", k), ("value", v)):
            needs_gradients(name, x)  # Refuses a tangent by torch's names.
        raise
    else:
        out, log_sum = (
            arguments["out"] if "out" in arguments else made[0],
            made[-1] if lse else None,
        )
        if BY_TOKEN in arguments:
            return out if transposes else out.transpose_(1, 2), log_sum
    return out.transpose(1, 2) if transposes else out, log_sum


def _with_gradients(
    q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any], by_token: bool, lse: bool
) -> tuple[Tensor, Tensor | None]:
    # It imports this module.
    from attngen.torch.calls import through_operator  # noqa: PLC0415

    keywords = keywords | ({} if q.is_cuda else {"target": "wgsl"})
    if by_token:
        q, k, v, keywords["layout"] = (
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            "bshd",
        )
    out, log_sum = through_operator("attention_state", q, k, v, **keywords)
    return out.transpose(1, 2) if by_token else out, log_sum if lse else None


def _new_output(q: Tensor, v: Tensor, by_token: bool) -> Tensor:
    batch, heads, length, _ = q.shape
    dim = v.shape[3]
    if not by_token:
        return q.new_empty((batch, heads, length, dim))
    strides = (length * heads * dim, dim, heads * dim, 1)
    return q.new_empty_strided((batch, heads, length, dim), strides)


@lru_cache(maxsize=512)
def _read_functions(functions: str) -> tuple[dict[str, Any], tuple[str, ...]]:
    spec = Spec.from_json(functions)
    return {"mask_mod": spec.mask_mod, "score_mod": spec.score_mod}, tuple(spec.inputs)


def _narrowed(x: Tensor) -> Tensor:
    """In the type that kernels read. attngen would convert it too, but then plan each call anew."""
    if x.dtype in (torch.float32, torch.int32, torch.bool) or x.is_complex():
        return x
    dtype = torch.float32 if x.is_floating_point() else torch.int32
    if 0 not in (strides := x.stride()) or x.requires_grad:
        return x.to(dtype)
    return x[tuple(slice(None if stride else 1) for stride in strides)].to(dtype).expand(x.shape)


def _as_bias(x: Tensor) -> Tensor:
    """Kernels read 16 bits where they lie, and fastest if a row's keys are neighbours."""
    if x.dtype not in (torch.float16, torch.bfloat16):
        return _narrowed(x)
    strides = x.stride()
    return x.contiguous() if strides and strides[-1] > 1 and 0 not in strides else x


def _as_table(x: Tensor) -> Tensor:
    """attngen must see the values that 32 bits may not hold. After that the device watches them."""
    if x.dtype == torch.int64 and was_read(x):
        narrow, memory = _narrowed(x), open_device("cuda", x.get_device()).memory("torch")
        memory.report_if((narrow != x).any(), "NARROWED_TABLE")  # type: ignore[attr-defined]
        return narrow
    return x if x.itemsize > 4 or x.dtype == torch.uint32 else _narrowed(x)


def drop_scratch(like: Tensor) -> None:
    """torch.compile warms its CUDA graphs up on a side stream, in a pool where nothing may stay."""
    if like.is_cuda:
        sys.modules["attngen.runtime.cuda.memory"].drop_kept_scratch(like.get_device())


def _kernel(*arguments: Any) -> tuple[Tensor, Tensor]:
    q = arguments[0]
    out, lse = _launch(*arguments)
    drop_scratch(q)
    return out, q.new_empty((0,), dtype=torch.float32) if lse is None else lse


def _under_autograd(keys: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Autograd's step. Below it torch.func has unwrapped its tensors, and would find zeros."""
    if _needs_gradients(arguments):
        q, k, v, functions, tables, *rest = arguments
        if functions and not functions.startswith("{"):
            # See compiled.py. This never runs, and need only show that gradients pass through.
            q, functions, tables = q + sum(x.sum().to(q.dtype) for x in tables), "", []
        out, lse = _launch(q, k, v, functions, tables, *rest, trains=True)
        return out, out.new_empty((0,), dtype=torch.float32) if lse is None else lse
    if not is_watched(arguments[0]):
        return _kernel(*arguments)
    with torch._C._AutoDispatchBelowAutograd():
        out, lse = OPERATOR.redispatch(keys & torch._C._after_autograd_keyset, *arguments)
    return out, lse


def _shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    (q, _, v), (by_token, lse) = arguments[:3], arguments[15:17]
    lse_shape = q.shape[:3] if lse else (0,)
    return _new_output(q, v, by_token), q.new_empty(lse_shape, dtype=torch.float32)


def sliced(x: Any, axis: Any, n: int) -> Any:
    """Slice `n` of a tensor, or of those in a list, along the axes that vmap gives."""
    if axis is None:
        return x
    if isinstance(x, list):
        return [sliced(*pair, n) for pair in zip(x, axis, strict=True)]
    return x.select(axis, n)


def _mapped(info: Any, axes: Any, *arguments: Any) -> tuple[Any, tuple[int, int]]:
    """A call for each slice. Folding them into the batch would change the functions' `b`."""
    results = [OPERATOR(*sliced([*arguments], axes, n)) for n in range(info.batch_size)]
    return tuple(map(torch.stack, zip(*results, strict=True))), (0, 0)


_LIBRARY = torch.library.Library("attngen", "IMPL")
_LIBRARY.impl("attention", _under_autograd, "Autograd", with_keyset=True)
torch.library.impl("attngen::attention", ("cpu", "cuda"), _kernel)
torch.library.register_fake("attngen::attention", _shapes)
torch.library.register_vmap("attngen::attention", _mapped)
