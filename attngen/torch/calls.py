"""attngen's own functions as operators, which is how torch.compile and torch.export record them.

A call is taken apart into tensors, the two numbers that may change from step to step, and the
text of its other settings. The operator puts it together again, and makes it as any other.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from attngen.dispatch.results import AttentionState
from attngen.spec.operands import OPERANDS
from attngen.torch import call_settings
from attngen.torch.dynamo import untraced
from attngen.torch.ops import Tensor, drop_scratch

_POSITIONAL = {
    **dict.fromkeys(("attention", "attention_state"), ("q", "k", "v")),
    **dict.fromkeys(("__call__", "state"), ("self", "q", "k", "v")),
    "append_kv": ("k_cache", "v_cache", "k_new", "v_new"),
    "merge_states": ("parts",),
}
_WRITTEN = ("out", "k_cache", "v_cache")
_MAIN = ("q", "k", "v", "k_new", "v_new", *_WRITTEN)
# Dynamo cannot form a union of types.
_LISTS, _HOST_ARRAYS = (tuple, list), (tuple, list, range, int, float, np.ndarray)


def record(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What `function` gives, from one operator. A call that can be none runs between two graphs."""
    name = function.__name__
    positional = _POSITIONAL.get(name, ())
    given = dict(zip(positional, args)) | kwargs  # noqa: B905
    if name not in _POSITIONAL:
        result = f"attngen.{name} is no operator. Call it outside the compiled code."
    elif len(given) != len(args) + len(kwargs) or any(x not in given for x in positional):
        result = f"attngen's {name} takes the arguments {', '.join(positional)}."
    else:
        result = _merge(given) if name == "merge_states" else _call(name, given)
    if not isinstance(result, str):
        return result
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(msg=result)
    return _as_usual(function, args, kwargs)


@untraced
def _as_usual(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _merge(given: dict[str, Any]) -> Any:
    parts = given.pop("parts")
    if not isinstance(parts, _LISTS):
        return "Give merge_states a list or a tuple."
    states = [x if isinstance(x, AttentionState) else AttentionState(x[0], x[1]) for x in parts]
    layouts = [x for x in [given.get("layout")] + [x.layout for x in states] if x is not None]
    if not states or any(x != layouts[0] for x in layouts):
        return "merge_states takes one or more parts of one layout."
    given["layout"] = layouts[0] if layouts else None
    given["parts"] = [x for state in states for x in (state.out, state.lse)]
    return _call("merge_states", given)


def _call(function: str, given: dict[str, Any]) -> Any:
    """The result, or else why there is no operator for this call."""
    given = {name: value for name, value in given.items() if value is not None}
    scale = given.pop("scale") if isinstance(given.get("scale"), float) else None
    is_number = type(given.get("q_offset")) in (int, torch.SymInt)
    q_offset = given.pop("q_offset") if is_number else None
    settings, places, tensors = {}, [], []
    for name, value in given.items():
        if name == "inputs" and isinstance(value, dict):
            arrays = list(value.items())
        elif name in ("parts", "rope_tables") and isinstance(value, _LISTS):
            arrays = list(enumerate(value))
        elif (name in _MAIN or name in OPERANDS) and not isinstance(value, str):
            arrays = [(None, value)]
        else:
            arrays, settings[name] = [], value
        for key, array in arrays:
            is_side = name not in (*_MAIN, "parts")
            if is_side and isinstance(array, _HOST_ARRAYS):
                tensors.append(torch.as_tensor(np.asarray(array)))
            elif not isinstance(array, torch.Tensor):
                return f"Only tensors can be part of a graph, and {name} is none."
            elif array.requires_grad and torch.is_grad_enabled():
                return f"{name} requires gradients, and attngen has no backward pass."
            else:
                tensors.append(array)
            places.append((name, key, str(tensors[-1].dtype), tensors[-1].ndim))
    if torch.compiler.is_dynamo_compiling():
        from attngen.torch.constants import constant_text  # noqa: PLC0415

        text, problem = constant_text((function, places, settings))
        if problem:
            return problem
    else:
        text = call_settings.as_text(function, places, settings)
    written = [x for x, place in zip(tensors, places, strict=True) if place[0] in _WRITTEN]
    read = [x for x, place in zip(tensors, places, strict=True) if place[0] not in _WRITTEN]
    if written:
        out, lse = _CALL_INTO(text, read, q_offset, scale, written)
    else:
        out, lse = _CALL(text, read, q_offset, scale)
    out = given.get("out", out)
    if function == "merge_states":
        layout = given.get("layout", "bhsd" if lse.shape == out.shape[:-1] else "bshd")
    elif function == "state":
        layout = given["self"].spec.layout
    elif function == "attention_state":
        layout = given.get("layout", "bhsd")
    else:
        return None if function == "append_kv" else out
    return AttentionState(out, lse, layout=layout)


def _arguments(places: Any, read: list[Tensor], written: Any) -> dict[str, Any]:
    given: dict[str, Any] = {}
    sources = {False: iter(read), True: iter(written)}
    for name, key in places:
        tensor = next(sources[name in _WRITTEN])
        if key is None:
            given[name] = tensor
        elif name == "inputs":
            given.setdefault(name, {})[key] = tensor
        else:
            given.setdefault(name, []).append(tensor)
    return given


def _run(text: str, read: list[Tensor], q_offset: Any, scale: Any, written: Any = ()) -> Any:
    settings = call_settings.from_text(text)
    given = _arguments(settings.places, read, written) | settings.keywords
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
    given = _arguments(settings.places, read, written)
    if settings.function == "append_kv":
        return _nothing(written[0]), _nothing(written[0])
    # Results lie where the first array that is on a device does.
    main = given.get("parts") or [given[name] for name in ("q", "k", "v", "out") if name in given]
    like = next((x for x in main if x.is_cuda), main[0])
    if settings.function == "merge_states":
        return like.new_empty(read[0].shape), like.new_empty(read[1].shape, dtype=torch.float32)
    *rows, _ = given["q"].shape
    out = _nothing(like) if written else like.new_empty((*rows, given["v"].shape[-1]))
    if settings.layout == "bshd":
        rows[-2:] = rows[-2:][::-1]
    has_lse = settings.function.endswith("state")
    return out, like.new_empty(rows, dtype=torch.float32) if has_lse else _nothing(like)


def _nothing(like: Tensor) -> Tensor:
    return like.new_empty((0,), dtype=torch.float32)


def _define(name: str, more: str) -> Any:
    # Exported graphs hold these schemas, so an argument may only be added at the end.
    schema = f"(str settings, Tensor[] read, SymInt? q_offset, float? scale{more})"
    tags = (torch.Tag.pt2_compliant_tag,)
    torch.library.define(f"attngen::{name}", f"{schema} -> (Tensor, Tensor)", tags=tags)
    torch.library.impl(f"attngen::{name}", ("cpu", "cuda"), _run)
    torch.library.register_fake(f"attngen::{name}", _shapes)
    return getattr(torch.ops.attngen, name).default


_CALL, _CALL_INTO = _define("call", ""), _define("call_into", ", Tensor(a!)[] written")
