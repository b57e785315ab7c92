"""Attention with FlexAttention functions, inside torch.compile.

Dynamo cannot follow our tracer, but it does turn the function given to a higher-order operator into
a graph, guard the numbers that it captures, and pass the tensors in. We trace that graph instead,
so all that reaches the compiler is one call of `attngen::attention`.
"""

from typing import Any

import torch

from attngen.base.errors import InputError
from attngen.expr.trace import PARAMETERS
from attngen.torch.dynamo import private_names
from attngen.torch.functions import Mod, as_tensors, serialised, traced
from attngen.torch.ops import OPERATOR, Tensor, attend
from attngen.torch.tracing import Tracer, refuse_altered_gradients

with private_names():
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
    from torch._dynamo.variables.higher_order_ops import (
        BaseHOPVariable,
        _hop_name_to_variable_class,
    )
    from torch._higher_order_ops.base_hop import BaseHOP


def attend_in_graph(
    q: Tensor, k: Tensor, v: Tensor, mask_mod: Mod | None, score_mod: Mod | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    def body() -> tuple[Tensor, Tensor | None]:
        if not torch.compiler.is_dynamo_compiling():  # It gave up on this function.
            return attend(q, k, v, *traced(mask_mod, score_mod, q.device, q, k, v), **options)
        # Only if the score requires gradients does an autograd.Function show in the graph.
        like = q if q.requires_grad else k if k.requires_grad else q.detach()
        score, *indices = [_PARAMETER(like, place) for place in range(_PARAMETER_COUNT)]
        # Until this graph is traced, the functions' roles and results stand for text and tables.
        roles, results = "", []
        if mask_mod is not None:
            roles += "mask_mod "
            results.append(torch.as_tensor(mask_mod(*indices)))
        if score_mod is not None:
            roles += "score_mod"
            results.append(torch.as_tensor(score_mod(score, *indices)))
        return attend(q, k, v, roles, results, **options)

    result: tuple[Tensor, Tensor | None] = _TRACE_AND_ATTEND(body)
    return result


class _InDynamo(BaseHOPVariable):  # type: ignore[misc]
    # q, k and v are often views of one tensor.
    supports_aliasing = True

    def _call_function(self, *args: Any, **kwargs: Any) -> Any:
        # Or else an index that is a tensor of one element would be read as a Python integer.
        with TransformGetItemToIndex():
            return super()._call_function(*args, **kwargs)


class _TraceAndAttend(BaseHOP):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("attngen_trace_and_attend")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, graph: Any, *operands: Any) -> Any:
        if not isinstance(graph, torch.fx.GraphModule):
            return graph()
        device = next(x.device for x in operands if isinstance(x, torch.Tensor))
        return _Interpreter(graph, Tracer(device)).run(*operands)


class _Interpreter(torch.fx.Interpreter):  # type: ignore[misc]
    def __init__(self, graph: Any, tracer: Tracer) -> None:
        super().__init__(graph)
        self._tracer, self.extra_traceback = tracer, False

    def run_node(self, node: Any) -> Any:
        tracer = self._tracer
        if node.target is _PARAMETER:
            return tracer.parameters("score_mod")[node.args[1]]
        if getattr(node.target, "__name__", "") == "autograd_function_apply":
            refuse_altered_gradients(self.env.values())
        if node.target is not OPERATOR:
            try:
                with tracer:
                    return super().run_node(node)
            except InputError as error:
                raise InputError(f"mask_mod or score_mod: {error}") from error
        (q, k, v, roles, results, *rest), _ = self.fetch_args_kwargs_from_env(node)
        pairs = zip(roles.split(), results, strict=True)
        nodes = {role: tracer.result(role, result) for role, result in pairs}
        functions, tables = serialised(nodes, tracer.tables)
        if tracer.alters_gradients:
            refuse_altered_gradients((q, k, v, *tables))
        return OPERATOR(q, k, v, functions, as_tensors(tables, q.device), *rest)


def _parameter(like: Tensor, place: int) -> Tensor:
    return like.new_empty((), dtype=torch.int32 if place else torch.float32)


# Marks a parameter of score_mod in the graph. It never runs.
torch.library.define("attngen::_parameter", "(Tensor like, int place) -> Tensor")
torch.library.register_fake("attngen::_parameter", _parameter)
_PARAMETER, _PARAMETER_COUNT = torch.ops.attngen._parameter.default, len(PARAMETERS["score_mod"])
_TRACE_AND_ATTEND = _TraceAndAttend()
_hop_name_to_variable_class[_TRACE_AND_ATTEND.name()] = _InDynamo
