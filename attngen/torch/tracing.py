"""Trace a FlexAttention function by calling it on symbols that behave as tensors do."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from attngen.base import checks
from attngen.base.errors import InputError, UnsupportedError
from attngen.expr.node import ZERO, Node, const, make, values_only
from attngen.expr.symbols import cast
from attngen.expr.trace import PARAMETERS
from attngen.torch import narrow_integers, values
from attngen.torch.operations import FACTORIES, OPERATIONS, kind_of, perform, unavailable
from attngen.torch.values import Value

_DTYPES = {"bool": torch.bool, "int": torch.int32, "float": torch.float32}
_OPERATORS = (
    *("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "matmul"),
    *("and", "or", "xor", "lshift", "rshift"),
)
_OTHER_DUNDERS = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert", "getitem")
# What these read of a tensor is part of the key under which a trace is kept.
_METADATA = {"shape", "dtype", "device", "ndim", "is_cuda", "size", "dim", "numel", "__len__"}
# What these give is their operand, if its type and device are right already.
_CONVERSIONS = {"to", "bool", "int", "long", "float", "cuda", "cpu"}
_SYMBOLIC_NUMBERS = {torch.SymBool: "bool", torch.SymInt: "int", torch.SymFloat: "float"}


@contextmanager
def _gradients_on() -> Iterator[None]:
    """Out of the sight of torch.export, which cannot save an empty region of its graph."""
    with torch._C.DisableTorchFunction():
        switch = torch.set_grad_enabled(True)
    try:
        yield
    finally:
        with torch._C.DisableTorchFunction():
            torch.set_grad_enabled(switch.prev)


class Tracer(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """While it is on, operations on symbols are traced, and those on tensors alone are run."""

    def __init__(self, device: Any) -> None:
        super().__init__()
        self.device = device
        self.tables: list[Any] = []
        """Tensors, or torch.compile's symbolic numbers. A lookup names one by its place here."""
        self.computed = False
        """Whether an operation ran, so that the trace holds for these values of tensors only."""
        self.alters_gradients = False
        """Whether torch would give other gradients than those of the expression."""

    def parameters(self, role: str) -> list["Symbol"]:
        return [Symbol(self, values.scalar(node)) for node in PARAMETERS[role]]

    def trace(self, role: str, function: object) -> Node:
        if not callable(function):
            raise InputError(f"{role} must be a function; found {checks.shown(function)}.")
        try:
            # With gradients on, a part that turns them off shows.
            with _gradients_on(), self:
                result = function(*self.parameters(role))
        except InputError as error:
            raise InputError(f"{role}: {error}") from error
        except Exception as error:
            names = ", ".join(node.value for node in PARAMETERS[role])
            raise InputError(
                f"{role} raised {type(error).__name__}: {error}. It is called once, as "
                f"{role}({names}), on symbols that stand for tensors of one element."
            ) from error
        return self.result(role, result)

    def result(self, role: str, result: Any) -> Node:
        """The expression for what a function returned."""
        value = self._operand(result)
        if isinstance(value, bool | int | float):
            value = values.scalar(const(value))
        if not isinstance(value, Value) or math.prod(value.shape) != 1:
            found = f"the shape {value.shape}" if isinstance(value, Value) else checks.shown(result)
            raise InputError(f"{role} must give one value for a pair; found {found}.")
        node = value.at((ZERO,) * len(value.shape))
        return cast(node, "float") if role == "score_mod" else values_only(node)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        if _holds_symbol((args, *kwargs.values())) or _makes_one_number(name, args, kwargs):
            if name == "where" and getattr(func, "__objclass__", None):
                return self.where(*args, **kwargs)
            return self.call(name, *args, **kwargs)
        result = func(*args, **kwargs)
        if name not in _METADATA and not (name in _CONVERSIONS and result is args[0]):
            self.computed = True
        return result

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> "Symbol":
        if name.startswith("__"):
            name = name.strip("_")
            if name[0] == "r" and name[1:] in _OPERATORS:
                name, args = name[1:], args[::-1]
        is_augmented = name[0] == "i" and name[1:] in _OPERATORS
        if (name.endswith("_") and name not in OPERATIONS) or is_augmented or name == "setitem":
            raise InputError(f"`{name}` changes a tensor in place. Compute a new value instead.")
        operands = {key: self._operand(x) for key, x in kwargs.items()}
        result = perform(name, self._operand(args), operands)
        is_scaled = name == "embedding" and (any(args[5:6]) or kwargs.get("scale_grad_by_freq"))
        if result.type == "float" and (
            name == "detach" or is_scaled or not torch.is_grad_enabled()
        ):
            self.alters_gradients = True
        return Symbol(self, *narrow_integers.as_in_torch(name, (*args, *kwargs.values()), result))

    def where(self, x: Any, condition: Any, other: Any) -> "Symbol":
        """The method, whose operands stand in another order than the function's."""
        return self.call("where", condition, x, other)

    def _operand(self, x: Any) -> Any:
        if isinstance(x, Symbol):
            return x.value
        if isinstance(x, torch.Tensor) or type(x) in _SYMBOLIC_NUMBERS:
            return self._table(x)
        if isinstance(x, np.generic):
            return x.item()
        if isinstance(x, slice):
            return slice(*self._operand((x.start, x.stop, x.step)))
        if isinstance(x, tuple | list):
            return (list if isinstance(x, list) else tuple)(map(self._operand, x))
        return x

    def _table(self, x: Any) -> Value:
        is_tensor = isinstance(x, torch.Tensor)
        shape = x.shape if is_tensor else ()
        kind: Any = kind_of(x.dtype) if is_tensor else _SYMBOLIC_NUMBERS[type(x)]
        if len(shape) > 4:
            raise InputError(f"a captured tensor may have 4 axes at most; found {tuple(shape)}.")
        place = next((n for n, table in enumerate(self.tables) if table is x), len(self.tables))
        self.tables[place : place + 1] = [x]
        return Value(shape, lambda index: make("lookup", kind, index, place))


def refuse_altered_gradients(tensors: Iterable[Any]) -> None:
    """For a function that `alters_gradients`, and the tensors of its call."""
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tensors):
        raise UnsupportedError(
            "mask_mod or score_mod uses detach, torch.no_grad, scale_grad_by_freq or an "
            "autograd.Function, and attngen has no backward pass for those: it differentiates what "
            "the function computes. Write it in plain operations, and detach captured tensors "
            "outside it."
        )


def _name_of(func: Any) -> str:
    name: str = getattr(func, "__name__", repr(func))
    if name == "__get__":
        return str(func.__self__.__name__)
    # Operators come as "add.Tensor", and torch.special's functions as "special_expit".
    return name.partition(".")[0].removeprefix("special_")


def _holds_symbol(x: Any) -> bool:
    if isinstance(x, slice):
        x = (x.start, x.stop, x.step)
    return any(map(_holds_symbol, x)) if isinstance(x, tuple | list) else isinstance(x, Symbol)


def _makes_one_number(name: str, args: Any, kwargs: Any) -> bool:
    """Such as `torch.tensor(0.5)` or `torch.ones(())`, which become constants."""
    if name in ("tensor", "as_tensor", "scalar_tensor"):
        return bool(args) and (
            isinstance(args[0], int | float) or type(args[0]) in _SYMBOLIC_NUMBERS
        )
    if name not in FACTORIES or name in ("arange", "new_tensor") or name.endswith("_like"):
        return False
    size = (*args[name.startswith("new_") :], kwargs.get("size"))[0]
    return isinstance(size, tuple | list) and not size


class Symbol:
    """Stands for a tensor whose values only the kernel has."""

    requires_grad = False
    # Makes numpy's scalars leave operators to this class.
    __array_ufunc__ = None

    def __init__(self, tracer: Tracer, value: Value, narrow_dtype: Any = None) -> None:
        self.tracer, self.value = tracer, value
        self.shape, self.ndim = value.shape, len(value.shape)
        self.dtype, self.device = narrow_dtype or _DTYPES[value.type], tracer.device
        self.is_cuda = self.device.type == "cuda"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise InputError("a symbol is used outside the function that it was given to.")

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        if name not in OPERATIONS and (name.startswith("_") or not hasattr(torch.Tensor, name)):
            raise AttributeError(f"a tensor has no attribute {name!r}")
        if name not in OPERATIONS and not callable(getattr(torch.Tensor, name)):
            raise unavailable(name)
        return partial(self.tracer.call, name, self)

    def where(self, condition: Any, other: Any) -> "Symbol":
        return self.tracer.where(self, condition, other)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def __len__(self) -> int:
        return int(self.shape[0])

    def unbind(self, dim: int = 0) -> tuple["Symbol", ...]:
        return tuple(self.select(dim, n) for n in range(self.shape[dim]))

    def __iter__(self) -> Iterator["Symbol"]:
        return iter(self.unbind())

    def item(self) -> Any:
        if self.shape or (node := self.value.at(())).op != "const":
            raise InputError(
                "a value that only the kernel has is used as a Python number or condition. For "
                "`if`, `and`, `or`, `not`, `min` and `max`, write torch.where, &, |, ~, "
                "torch.minimum and torch.maximum. For math, use torch's; to index a list, make it "
                "a tensor."
            )
        return node.value

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        return range(self.item()).stop


def _forwarded(name: str) -> Callable[..., Symbol]:
    return lambda self, *operands: self.tracer.call(name, self, *operands)


for _name in (*_OPERATORS, *(f"r{name}" for name in _OPERATORS), *_OTHER_DUNDERS):
    setattr(Symbol, f"__{_name}__", _forwarded(f"__{_name}__"))
