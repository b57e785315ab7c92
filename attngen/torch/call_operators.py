"""The operators that make a call of attngen's own functions, from its settings and tensors."""

from collections.abc import Mapping
from typing import Any

import torch

from attngen.dispatch.results import AttentionState
from attngen.spec.caches import CACHE_TYPES
from attngen.spec.operands import SCALES
from attngen.torch import call_settings
from attngen.torch.call_settings import APPENDS, Settings
from attngen.torch.ops import Tensor, drop_scratch

WRITTEN = ("out", "k_cache", "v_cache")


def written_by(keywords: Mapping[str, Any]) -> tuple[str, ...]:
    return (*WRITTEN, *SCALES) if keywords.get("compute_scales") else WRITTEN


def arguments_of(settings: Settings, read: list[Tensor], written: Any) -> dict[str, Any]:
    absent = ("v_cache", "v_new") if settings.function in APPENDS else ("v",)
    given: dict[str, Any] = {} if settings.function == "merge_states" else dict.fromkeys(absent)
    sources = {False: iter(read), True: iter(written)}
    for name, key in settings.places:
        tensor = next(sources[name in written_by(settings.keywords)])
        if key is None:
            given[name] = tensor
        elif name == "inputs":
            given.setdefault(name, {})[key] = tensor
        else:
            given.setdefault(name, []).append(tensor)
    return given


def _run(text: str, read: list[Tensor], q_offset: Any, scale: Any, written: Any = ()) -> Any:
    settings = call_settings.from_text(text)
    given = arguments_of(settings, read, written) | settings.keywords
    given |= {name: x for name, x in (("q_offset", q_offset), ("scale", scale)) if x is not None}
    like = next((x for x in (*written, *read) if x.is_cuda), read[0])
    function = call_settings.callable_for(text, like.device)
    if settings.function == "merge_states":
        parts = given["parts"] = list(zip(read[::2], read[1::2], strict=True))
        result = function(**given)
        # A lone part comes back as it is, and an operator may not return its operands.
        packed = torch.contiguous_format
        return tuple(x.clone(memory_format=packed) if len(parts) == 1 else x for x in result)
    result = function(**given)
    drop_scratch(like)
    out, lse = result if isinstance(result, AttentionState) else (result, None)
    return _nothing(like) if written else out, _nothing(like) if lse is None else lse


def _shapes(text: str, read: list[Tensor], q_offset: Any, scale: Any, written: Any = ()) -> Any:
    settings = call_settings.from_text(text)
    given = arguments_of(settings, read, written)
    if settings.function in APPENDS:
        return _nothing(written[0]), _nothing(written[0])
    # Results lie where the first array that is on a device does.
    main = given.get("parts") or [given.get(name) for name in ("q", "k", "v", "out")]
    main = [x for x in main if x is not None]
    like = next((x for x in main if x.is_cuda), main[0])
    if settings.function == "merge_states":
        return like.new_empty(read[0].shape), like.new_empty(read[1].shape, dtype=torch.float32)
    *rows, _ = given["q"].shape
    out = _nothing(like) if written else like.new_empty((*rows, _value_dim(settings, given["v"])))
    if settings.layout == "bshd":
        rows[-2:] = rows[-2:][::-1]
    has_lse = settings.function.endswith("state")
    return out, like.new_empty(rows, dtype=torch.float32) if has_lse else _nothing(like)


def _value_dim(settings: Settings, v: Tensor | None) -> Any:
    known = settings.kernel["spec"] if settings.kernel else settings.keywords
    if v is None:
        return known.get("v_head_dim", 0)
    kind = CACHE_TYPES.get(known.get("kv_dtype", ""))
    return (
        v.shape[-1] // kind.block_bytes * kind.block if kind and kind.block_bytes else v.shape[-1]
    )


def _nothing(like: Tensor) -> Tensor:
    return like.new_empty((0,), dtype=torch.float32)


def define(
    name: str, schema: str, run: Any = _run, shapes: Any = _shapes, devices: Any = ("cpu", "cuda")
) -> Any:
    torch.library.define(f"attngen::{name}", schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(f"attngen::{name}", devices, run)
    torch.library.register_fake(f"attngen::{name}", shapes)
    return getattr(torch.ops.attngen, name).default


# Exported graphs hold these schemas, so an argument may only be added at the end.
ARGUMENTS = "str settings, Tensor[] read, SymInt? q_offset, float? scale"
CALL = define("call", f"({ARGUMENTS}) -> (Tensor, Tensor)")
CALL_INTO = define("call_into", f"({ARGUMENTS}, Tensor(a!)[] written) -> (Tensor, Tensor)")
# A compiler would drop a plain clone, and save its source for the backward pass.
SNAPSHOT = define(
    "snapshot", "(Tensor x) -> Tensor", torch.clone, lambda x: torch.empty_like(x), "cpu"
)
