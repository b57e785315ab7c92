"""From FlexAttention functions to the operator's `functions` and `tables`, once for each."""

import json
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from attngen.expr.node import Node, make, rewrite, walk
from attngen.expr.trace import Traced
from attngen.spec import Input, Spec, spec_record
from attngen.spec.operands import ELEMENT_TYPES
from attngen.torch.captures import TensorCaptures
from attngen.torch.dynamo import untraced
from attngen.torch.numbers import with_changing_numbers_lifted
from attngen.torch.ops import Tensor
from attngen.torch.tracing import Tracer, refuse_altered_gradients

Mod = Callable[..., Any]
_MOST_TRACES = 1024
_TABLE_DTYPES = {kind: dtype for dtype, kind in ELEMENT_TYPES.items()}
_NUMBER_DTYPES = {
    **dict.fromkeys((bool, torch.SymBool), torch.bool),
    **dict.fromkeys((int, torch.SymInt), torch.int32),
    **dict.fromkeys((float, torch.SymFloat), torch.float32),
}


class _Trace(NamedTuple):
    functions: str
    sources: Sequence[tuple[int | None, Any]]
    """For each table: its place among the captured tensors, or else the number that it holds."""
    alters_gradients: bool


_traces: dict[Hashable, _Trace] = {}


@untraced
def traced(
    mask_mod: Mod | None, score_mod: Mod | None, device: Any, *qkv: Tensor
) -> tuple[str, list[Tensor]]:
    captures = TensorCaptures(mask_mod, score_mod)
    key = (captures.keys, device)
    if captures.is_sure and (trace := _traces.get(key)):
        tensors = captures.tensors
        if trace.alters_gradients:
            refuse_altered_gradients((*qkv, *tensors))
        return trace.functions, [
            _as_tensor(number, device) if place is None else tensors[place]
            for place, number in trace.sources
        ]
    tracer = Tracer(device)
    functions, tables = serialised(_expressions(tracer, mask_mod, score_mod), tracer.tables)
    if tracer.alters_gradients:
        refuse_altered_gradients((*qkv, *tables))
    places = {id(tensor): place for place, tensor in enumerate(captures.tensors)}
    are_captured = all(id(x) in places or type(x) in (int, float) for x in tables)
    if captures.is_sure and are_captured and not tracer.computed:
        if len(_traces) >= _MOST_TRACES:
            _traces.clear()
        sources = [(places[id(x)], None) if id(x) in places else (None, x) for x in tables]
        _traces[key] = _Trace(functions, sources, tracer.alters_gradients)
    return functions, as_tensors(tables, device)


def serialised(nodes: Mapping[str, Node], tables: Sequence[Any]) -> tuple[str, list[Any]]:
    """Of expressions whose lookups name `tables` by place. Some of the results may be numbers."""
    nodes, numbers = with_changing_numbers_lifted(nodes, len(tables))
    places = _places(nodes)
    # The operator takes tables in the order of their names.
    names = {place: f"table{n:0{len(str(len(places)))}}" for n, place in enumerate(places)}
    everything = [*tables, *numbers]
    return _as_json(tuple(_named(nodes, names).items())), [everything[n] for n in places]


def both(first: Mod, second: Mod | None) -> Mod:
    """The mask that shows what both of these do."""
    if second is None:
        return first
    return lambda b, h, q_idx, kv_idx: first(b, h, q_idx, kv_idx) & second(b, h, q_idx, kv_idx)


def as_tensors(tables: Sequence[Any], device: Any) -> list[Tensor]:
    return [x if isinstance(x, torch.Tensor) else _as_tensor(x, device) for x in tables]


def spec_fields(
    mask_mod: Mod | None, score_mod: Mod | None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A Spec's functions and inputs, and the tables, named after the variables that hold them."""
    captures = TensorCaptures(mask_mod, score_mod)
    tracer = Tracer(captures.tensors[0].device if captures.tensors else torch.device("cpu"))
    nodes = _expressions(tracer, mask_mod, score_mod)
    variables = dict(zip(map(id, captures.tensors), captures.names, strict=True))
    names: dict[int, str] = {}
    for place in _places(nodes):
        stem = variables.get(id(tracer.tables[place]), "table")
        # A Spec's names are ASCII, and these endings belong to a table's own parameters.
        stem = re.sub(r"_(?=(size\d*|stride\d*|start)$)", "", stem[:56])
        stem = stem if stem.isascii() and stem.isidentifier() else "table"
        candidates = (stem, *(f"{stem}_{n}" for n in range(2, len(names) + 2)))
        names[place] = next(name for name in candidates if name not in names.values())
    tables = {name: tracer.tables[place] for place, name in names.items()}
    return _fields(_named(nodes, names)), tables


def _expressions(tracer: Tracer, mask_mod: Mod | None, score_mod: Mod | None) -> dict[str, Node]:
    functions = {"mask_mod": mask_mod, "score_mod": score_mod}
    return {role: tracer.trace(role, f) for role, f in functions.items() if f is not None}


def _places(nodes: Mapping[str, Node]) -> list[int]:
    return list(dict.fromkeys(x.value for x in walk(*nodes.values()) if x.op == "lookup"))


def _named(nodes: Mapping[str, Node], names: Mapping[int, str]) -> dict[str, Node]:
    def rule(node: Node) -> Node:
        is_lookup = node.op == "lookup"
        return make("lookup", node.type, node.args, names[node.value]) if is_lookup else node

    return {role: rewrite(root, rule) for role, root in nodes.items()}


def _fields(nodes: Mapping[str, Node]) -> dict[str, Any]:
    lookups = [node for node in walk(*nodes.values()) if node.op == "lookup"]
    inputs = {x.value: Input(_TABLE_DTYPES[x.type], len(x.args)) for x in lookups}
    return {"inputs": inputs, **{role: Traced(role, node) for role, node in nodes.items()}}


@lru_cache(maxsize=256)
def _as_json(nodes: tuple[tuple[str, Node], ...]) -> str:
    """On one line, since Inductor quotes an operator's arguments in comments of its own code."""
    return json.dumps(spec_record(Spec(**_fields(dict(nodes)))), separators=(",", ":"))


def _as_tensor(number: Any, device: Any) -> Tensor:
    """A fill, unlike a copy from the host, neither waits for the device nor upsets a CUDA graph."""
    return torch.full((), number, dtype=_NUMBER_DTYPES[type(number)], device=device)
