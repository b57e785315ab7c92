"""attngen's own functions as operators, which is how torch.compile and torch.export record them.

A call is taken apart into tensors, the two numbers that may change from step to step, and the
text of its other settings. The operator puts it together again, and makes it as any other.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from attngen.base import dtypes
from attngen.base.arrays import as_torch, to_host, view_of
from attngen.base.errors import InputError, UnsupportedError
from attngen.dispatch.results import AttentionState
from attngen.spec.operands import OPERANDS, SCALES
from attngen.torch import call_settings
from attngen.torch.call_operators import CALL, CALL_INTO, SNAPSHOT, WRITTEN, written_by
from attngen.torch.dynamo import untraced
from attngen.torch.gradients import DIFFERENTIABLE_CALL, require_differentiable
from attngen.torch.ops import new_seed

_POSITIONAL = {
    **dict.fromkeys(("attention", "attention_state"), ("q", "k", "v")),
    **dict.fromkeys(("__call__", "state"), ("self", "q", "k", "v")),
    "append_kv": ("k_cache", "v_cache", "k_new", "v_new"),
    "checked_append": ("k_cache", "v_cache", "k_new", "v_new", "q", "held"),
    "merge_states": ("parts",),
}
_WITH_LSE = {"attention": "attention_state", "__call__": "state"}
_MAIN = ("q", "k", "v", "k_new", "v_new", "held", *WRITTEN)
# Dynamo cannot form a union of types.
_LISTS, _HOST_ARRAYS = (tuple, list), (tuple, list, range, int, float, np.ndarray, np.generic)


def record(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What `function` gives, from one operator. A call that can be none runs between two graphs."""
    if not isinstance(result := _attempt(function.__name__, args, kwargs), str):
        return result
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(msg=result)
    return _as_usual(function, args, kwargs)


def through_operator(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """What the function of this name gives, with a backward pass and a seed as it needs them."""
    if name not in _POSITIONAL:
        raise UnsupportedError(
            f"A tensor requires gradients, and attngen's {name} has no backward pass. Call it "
            "under torch.no_grad(), or detach the tensor."
        )
    if isinstance(result := _attempt(name, args, kwargs), str):
        raise UnsupportedError(f"torch must see this call, for its gradients or its seed. {result}")
    return result


def _attempt(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    positional = _POSITIONAL.get(name, ())
    given = dict(zip(positional, args)) | kwargs  # noqa: B905
    if name not in _POSITIONAL:
        return f"attngen.{name} is no operator. Call it outside the compiled code."
    if len(given) != len(args) + len(kwargs) or any(x not in given for x in positional):
        return f"attngen's {name} takes the arguments {', '.join(positional)}."
    return _merge(given) if name == "merge_states" else _call(name, given)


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


def _own_tensor(name: str, array: Any) -> torch.Tensor:
    """A copy, since autograd cannot see the caller change a numpy array that it has saved."""
    if torch.compiler.is_dynamo_compiling():
        shared, may_change = torch.as_tensor(np.asarray(array)), isinstance(array, np.ndarray)
        return SNAPSHOT(shared) if may_change and torch.is_grad_enabled() else shared
    host = to_host(view_of(name, array))
    if dtypes.table_dtype(host.dtype.name) is None:
        raise InputError(f"{name} must hold booleans, integers or floats; found {host.dtype.name}.")
    return as_torch(np.array(host, host.dtype.newbyteorder("="), order="C"))


def _call(function: str, given: dict[str, Any]) -> Any:
    """The result, or else why there is no operator for this call."""
    given = {name: value for name, value in given.items() if value is not None}
    scale = given.pop("scale") if isinstance(given.get("scale"), float) else None
    if not torch.compiler.is_dynamo_compiling() and isinstance(given.get("q_offset"), np.integer):
        given["q_offset"] = int(given["q_offset"])
    is_number = type(given.get("q_offset")) in (int, torch.SymInt)
    q_offset = given.pop("q_offset") if is_number else None
    dropout = given["self"].spec.dropout if "self" in given else given.get("dropout")
    if dropout and "seed" not in given and isinstance(given.get("q"), torch.Tensor):
        given["seed"] = new_seed(given["q"])
    settings, places, tensors = {}, [], []
    if "kv_dtype" in given:
        given["kv_dtype"] = str(given["kv_dtype"]).removeprefix("torch.")
    for name, value in given.items():
        if name == "inputs" and isinstance(value, dict):
            arrays = list(value.items())
        elif name in ("parts", "rope_tables") and isinstance(value, _LISTS):
            arrays = list(enumerate(value))
        elif name in SCALES and isinstance(value, (int, float)):
            arrays, settings[name] = [], value
        elif (name in _MAIN or name in OPERANDS) and not isinstance(value, str):
            arrays = [(None, value)]
        else:
            arrays, settings[name] = [], value
        for key, array in arrays:
            is_side = name not in (*_MAIN, "parts")
            if is_side and isinstance(array, _HOST_ARRAYS):
                tensors.append(_own_tensor(name, array))
            elif not isinstance(array, torch.Tensor):
                return f"Only tensors can be part of a graph, and {name} is none."
            else:
                tensors.append(array)
            places.append((name, key, str(tensors[-1].dtype), tensors[-1].ndim))
    learners = [place[0] for x, place in zip(tensors, places, strict=True) if x.requires_grad]
    trains, called = bool(learners) and torch.is_grad_enabled(), function
    if trains:
        require_differentiable(learners, given)
        called = _WITH_LSE.get(function, function)
    if torch.compiler.is_dynamo_compiling():
        from attngen.torch.constants import constant_text  # noqa: PLC0415

        text, problem = constant_text((called, places, settings))
        if problem:
            return problem
    else:
        text = call_settings.as_text(called, places, settings)
    targets = written_by(given)
    written = [x for x, place in zip(tensors, places, strict=True) if place[0] in targets]
    read = [x for x, place in zip(tensors, places, strict=True) if place[0] not in targets]
    if written:
        out, lse = CALL_INTO(text, read, q_offset, scale, written)
    else:
        out, lse = (DIFFERENTIABLE_CALL if trains else CALL)(text, read, q_offset, scale)
    out = given.get("out", out)
    if function == "merge_states":
        layout = given.get("layout", "bhsd" if lse.shape == out.shape[:-1] else "bshd")
    elif function == "state":
        layout = given["self"].spec.layout
    elif function == "attention_state":
        layout = given.get("layout", "bhsd")
    else:
        return None if function in call_settings.APPENDS else out
    return AttentionState(out, lse, layout=layout)
