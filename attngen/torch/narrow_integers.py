"""Integers of 8 and 16 bits. Kernels hold them in 32, and torch's arithmetic on them wraps."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from attngen.expr.node import Node
from attngen.torch import values
from attngen.torch.elementwise import ELEMENTWISE
from attngen.torch.values import Value

_NARROW = (torch.uint8, torch.int8, torch.int16)
_WIDENING = {"int", "long", "sum", "prod"}
_AS_THE_LAST_TENSOR = {"to", "type_as", "embedding"}
_PRODUCTS = {"matmul", "dot", "mv", "linear"}
_PROMOTING = {*ELEMENTWISE, *_PRODUCTS, "stack", "min", "max"} - {"masked_fill"}
# The others give what their operands' type holds.
_MAY_WRAP = {
    *("add", "sub", "subtract", "rsub", "mul", "multiply", "pow", "square", "neg", "negative"),
    *("abs", "absolute", "bitwise_not", "invert", "bitwise_left_shift", "lshift"),
    *("to", "type", "type_as", "tensor", "as_tensor", "sum", "prod", *_PRODUCTS),
}


def as_in_torch(name: str, operands: Sequence[Any], result: Value) -> tuple[Value, Any]:
    """The `result` of an operation, and its torch type if that is a narrow one."""
    if result.type != "int" or (dtype := _result_dtype(name, operands)) not in _NARROW:
        return result, None
    lowest, count = int(torch.iinfo(dtype).min), 1 << 8 * int(dtype.itemsize)

    def wrapped(x: Node) -> Node:
        return (x - lowest) % count + lowest

    return values.broadcast(wrapped, [result]) if name in _MAY_WRAP else result, dtype


def _result_dtype(name: str, operands: Sequence[Any]) -> Any:
    named = [x for x in operands if isinstance(x, torch.dtype | type)]
    if named or name in _WIDENING:
        return named[0] if named else None
    if name == "stack":
        operands = torch.utils._pytree.tree_leaves(operands)
    tensors = [x for x in operands if isinstance(getattr(x, "dtype", None), torch.dtype)]
    if name not in _PROMOTING:
        return tensors[-1 if name in _AS_THE_LAST_TENSOR else 0].dtype if tensors else None
    integers = [x for x in tensors if x.dtype != torch.bool]
    # A tensor that has axes decides over those that have none.
    deciding = [x.dtype for x in integers if x.ndim] or [x.dtype for x in integers]
    if not any(dtype in _NARROW for dtype in deciding):
        return None
    return reduce(torch.promote_types, deciding)
