"""Lets torch's compiler, exporter and autograd record a public function, without importing it."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from attngen.base.errors import NeedsTorch

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _has_dynamo() -> bool:
    return "torch._dynamo" in sys.modules


# As torch.compiler.assume_constant_result does. If Dynamo traced the lookup, it would copy
# sys.modules, and fail whenever something was imported meanwhile.
_has_dynamo._dynamo_marked_constant = True  # type: ignore[attr-defined]


def compilable(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """While torch traces, or if the call needs torch, an operator stands in for the function."""

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if _has_dynamo():
            import torch  # noqa: PLC0415

            if torch.compiler.is_compiling():
                # Dynamo carries an import out, where it would trace any other way to register.
                from attngen.torch.calls import record  # noqa: PLC0415

                return record(function, *args, **kwargs)  # type: ignore[no-any-return]
            if torch._C._dynamo.eval_frame.get_eval_frame_callback():
                # Dynamo has skipped this frame, and would trace those below, with torch for numpy.
                return torch.compiler.disable(call)(*args, **kwargs)  # type: ignore[no-any-return]
        # Looking for such calls beforehand would cost every call time.
        try:
            return function(*args, **kwargs)
        except NeedsTorch:
            from attngen.torch.calls import through_operator  # noqa: PLC0415
        return through_operator(function.__name__, *args, **kwargs)  # type: ignore[no-any-return]

    return call
