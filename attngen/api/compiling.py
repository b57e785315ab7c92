"""Lets torch.compile and torch.export record a public function, without importing torch."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")


def compilable(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """While torch traces, the function's namesake in `attngen.torch.calls` stands in for it."""

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_compiling():
            # Dynamo carries an import out, where it would trace any other way to register.
            from attngen.torch.calls import record  # noqa: PLC0415

            return record(function, *args, **kwargs)  # type: ignore[no-any-return]
        return function(*args, **kwargs)

    return call
