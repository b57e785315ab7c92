"""Dealings with Dynamo that do not import it, which takes seconds."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from attngen.base.errors import UnsupportedError

_R = TypeVar("_R")


def untraced(function: Callable[..., _R]) -> Callable[..., _R]:
    """`torch.compiler.disable`, from the moment that something else has imported Dynamo."""
    disabled: Callable[..., _R] = torch._disable_dynamo(function)
    return lambda *args: (disabled if "torch._dynamo" in sys.modules else function)(*args)


@contextmanager
def private_names() -> Iterator[Any]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(
            f"torch {torch.__version__} has moved a private name that attngen needs under "
            f"torch.compile: {error}. Upgrade attngen, use torch 2.11 to 2.13, or make this call "
            "in a function marked with torch.compiler.disable."
        ) from error
