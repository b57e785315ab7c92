"""Tell, without calling it, that a FlexAttention function would trace as it did before.

The key holds its code and every number that it can read. Tensors are listed beside the key, since
kernels read their values anyway: a new closure over new tensors has the old one's key.
"""

import builtins
import dis
from collections.abc import Hashable
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch

_ATOMS = {bool, int, str, type(None), type(...), torch.dtype, torch.device}
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_ENDS = {*_ATOMS, *_TENSORS, float, tuple, list, dict}
# Callables that compute from their arguments alone, or whose calls the tracer sees.
_LIBRARIES = {"torch", "math", "_operator"}
_BUILTINS = {
    *(abs, all, any, bool, dict, divmod, enumerate, float, int, isinstance, len, list, map),
    *(max, min, pow, range, reversed, round, slice, sum, tuple, zip),
}
_TORCH_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_DEEPEST, _LONGEST = 24, 512
_UNBOUND = object()


class _Read(NamedTuple):
    """A variable from outside a function, and the attributes through which the code reads it."""

    scope: str
    """"global", "cell" or "first argument"."""
    name: str
    attributes: tuple[str, ...]


class Captures:
    def __init__(self, *functions: Any) -> None:
        self.tensors: list[Any] = []
        self.names: list[str] = []
        """Of the variables that hold those tensors."""
        self.is_sure = True
        """False if something could change unseen, such as an object that is passed on whole."""
        self.key = tuple([self._key(function, "table", 0, True) for function in functions])

    def _key(self, value: Any, name: str, depth: int, is_called: bool = False) -> Hashable:
        """`is_called` says that the value is only called, so that no one reads its attributes."""
        kind: Any = type(value)
        if kind in _ATOMS:
            return kind, value
        if kind is float:
            return float.hex(value)  # Tells 0.0 from -0.0.
        if kind in _TENSORS:
            return self._tensor(value, name, depth)
        if depth < _DEEPEST:
            if kind is FunctionType:
                code = self._function(value, _UNBOUND, depth + 1)
                return (code, self._key(vars(value), name, depth + 1)) if value.__dict__ else code
            if kind in (tuple, list, torch.Size) and len(value) <= _LONGEST:
                return kind, *[self._key(item, name, depth + 1, is_called) for item in value]
            if kind is dict:
                return kind, self._key(list(value.items()), name, depth + 1)
            if kind is partial:
                function = self._key(value.func, name, depth + 1, is_called)
                bound = self._key((value.args, value.keywords, vars(value)), name, depth + 1)
                return kind, function, bound
            if kind is MethodType:
                return self._method(value, depth + 1)
        if _is_library_callable(value) or isinstance(value, np.number | np.bool_):
            return kind, value
        is_object = callable(value) and not isinstance(value, torch.nn.Module | type)
        if is_called and is_object and depth < _DEEPEST:
            return self._method(value.__call__, depth + 1)
        return self._unsure()

    def _unsure(self) -> Hashable:
        self.is_sure = False
        return None

    def _tensor(self, tensor: Any, name: str, depth: int) -> Hashable:
        for place, other in enumerate(self.tensors):
            if other is tensor:
                return place
        self.tensors.append(tensor)
        self.names.append(name)
        attributes = self._key(vars(tensor), name, depth + 1) if tensor.__dict__ else None
        return tensor.dtype, tensor.shape, tensor.device, attributes

    def _method(self, method: Any, depth: int) -> Hashable:
        function = getattr(method, "__func__", None)
        owner: Any = getattr(method, "__self__", None)
        if isinstance(owner, type(torch.autograd.Function)):
            return owner, self._key(owner.forward, "table", depth)
        if type(function) is not FunctionType or not function.__code__.co_argcount:
            return self._unsure()
        return MethodType, self._function(function, owner, depth)

    def _function(self, function: Any, owner: Any, depth: int) -> Hashable:
        code, scope = function.__code__, function.__globals__
        # The globals of torch's functions, and of ours, never change.
        is_fixed = scope.get("__name__", "").startswith(("torch.", "attngen."))
        if (reads := _reads(code, not is_fixed, owner is not _UNBOUND)) is None:
            return code if is_fixed and not code.co_freevars else self._unsure()
        key = [code]
        for where, name, attributes in reads:
            try:
                if where == "cell":
                    value = function.__closure__[code.co_freevars.index(name)].cell_contents
                elif where == "global":
                    value = scope[name] if name in scope else getattr(builtins, name)
                else:
                    value = owner
                for attribute in attributes:
                    if type(value) in _ENDS:
                        break
                    value, name = getattr(value, attribute), attribute
            except Exception:  # The function may never reach this read. If it does, it will say.
                return self._unsure()
            # torch's `and_masks` and its like do nothing but call what they hold.
            key.append(self._key(value, name, depth, is_fixed))
        if function.__defaults__ or function.__kwdefaults__:
            key.append(self._key((function.__defaults__, function.__kwdefaults__), "table", depth))
        return tuple(key)


def _is_library_callable(value: Any) -> bool:
    if type(value) is BuiltinFunctionType or type(value) is type:
        # A method of an object, such as `tensor.item`, has no module.
        module = (value.__module__ or "").partition(".")[0]
        return (module in _LIBRARIES and type(value) is not type) or value in _BUILTINS
    return isinstance(value, (np.ufunc, *_TORCH_OPERATORS))


@lru_cache(maxsize=1024)
def _reads(code: CodeType, with_globals: bool, is_method: bool) -> tuple[_Read, ...] | None:
    """None if the code imports, or assigns to variables outside it."""
    outer = dict.fromkeys(code.co_freevars, "cell")
    if is_method:
        outer[code.co_varnames[0]] = "first argument"
    found: list[_Read] = []
    is_open = False
    for step in dis.get_instructions(code):
        op, argument = step.opname, step.argval
        if is_open and op in ("LOAD_ATTR", "LOAD_METHOD"):
            found[-1] = found[-1]._replace(attributes=(*found[-1].attributes, argument))
            continue
        is_open = False
        if op in ("IMPORT_NAME", "STORE_GLOBAL") or (op == "STORE_DEREF" and argument in outer):
            return None
        if isinstance(argument, CodeType):
            # It gets its cells from this code, which thereby reads them whole.
            if (inner := _reads(argument, with_globals, False)) is None:
                return None
            found += [read for read in inner if read.scope == "global"]
        elif op in ("LOAD_GLOBAL", "LOAD_NAME"):
            if is_open := with_globals:
                found.append(_Read("global", argument, ()))
        elif "LOAD_FAST" in op or op in ("LOAD_DEREF", "LOAD_CLOSURE"):
            for name in argument if isinstance(argument, tuple) else (argument,):
                if is_open := name in outer:
                    found.append(_Read(outer[name], name, ()))
    return tuple(dict.fromkeys(found))
