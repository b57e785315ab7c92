"""What FlexAttention functions capture.

Tensors are listed beside the key, since kernels read their values anyway: a new closure over new
tensors has the old one's key.
"""

from collections.abc import Hashable
from types import MethodType
from typing import Any

import torch

from attngen.expr.captures import Captures

_TENSORS = (torch.Tensor, torch.nn.Parameter)
_CONSTANTS = (torch.dtype, torch.device, torch.Size)


class TensorCaptures(Captures):
    atoms = Captures.atoms.union(_CONSTANTS)
    ends = Captures.ends.union(_CONSTANTS, _TENSORS)
    # The tracer sees the calls of torch's.
    libraries = Captures.libraries | {"torch"}

    def __init__(self, *functions: Any) -> None:
        self.tensors: list[Any] = []
        self.names: list[str] = []
        """Of the variables that hold those tensors."""
        self.is_sure = True
        self.keys = tuple([self.key(function, is_called=True) for function in functions])

    def other(self, value: Any, name: str, depth: int, is_called: bool) -> Hashable:
        if type(value) in _TENSORS:
            for place, other in enumerate(self.tensors):
                if other is value:
                    return place
            self.tensors.append(value)
            self.names.append(name or "table")
            attributes = self.key(vars(value), name, depth) if value.__dict__ else None
            return value.dtype, value.shape, value.device, attributes
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return value  # type: ignore[no-any-return]
        if type(value) is MethodType and isinstance(value.__self__, type(torch.autograd.Function)):
            return value.__self__, self.key(value.__self__.forward, "", depth)
        return super().other(
            value, name, depth, is_called and not isinstance(value, torch.nn.Module)
        )

    def unsure(self) -> Hashable:
        self.is_sure = False
        return None
