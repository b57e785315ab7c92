"""Tell, without calling it, that a function would trace as it did before.

Its key holds its code, and every value that the code can read.
"""

import builtins
import dis
from collections.abc import Hashable
from functools import lru_cache, partial
from inspect import Signature
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from attngen.expr.trace import Traced

SCALARS = frozenset({bool, int, float, str, type(None)})
_BUILTINS = {
    *(abs, all, any, bool, dict, divmod, enumerate, float, int, isinstance, len, list, map),
    *(max, min, pow, range, reversed, round, slice, sum, tuple, zip, *np.sctypeDict.values()),
}
_DEEPEST, _LONGEST = 24, 512
_UNBOUND = object()


class MayChange(Exception):
    """A value could change unseen, as a host array can, or an object that is passed on whole."""


class Read(NamedTuple):
    """A variable from outside a function, and the attributes through which the code reads it."""

    scope: str
    """"global", "cell" or "first argument"."""
    name: str
    attributes: tuple[str, ...]


class Captures:
    atoms = frozenset({*SCALARS, type(...), Traced, np.ufunc, type(np.where)} - {float})
    """Types whose values never change."""
    ends = frozenset({*SCALARS, tuple, list, dict})
    """Types that are keyed whole, whichever attribute is read."""
    libraries = frozenset({"math", "_operator", "numpy"})
    """Their built-in functions compute from their arguments alone."""

    def key(self, value: Any, name: str = "", depth: int = 0, is_called: bool = False) -> Hashable:
        """`is_called` says that the value is only called, so that no one reads its attributes."""
        kind: Any = type(value)
        if kind in self.atoms:
            return kind, value
        if kind is float:
            return float.hex(value)  # Tells 0.0 from -0.0.
        if (depth := depth + 1) > _DEEPEST:
            return self.unsure()
        if kind is FunctionType:
            code = self._function(value, _UNBOUND, depth)
            return (code, self.key(vars(value), name, depth)) if value.__dict__ else code
        if kind in (tuple, list) and len(value) <= _LONGEST:
            return kind, *[self.key(item, name, depth, is_called) for item in value]
        if kind is dict:
            return kind, *[(self.key(k), self.key(x, name, depth)) for k, x in value.items()]
        if kind is partial:
            bound = self.key((value.args, value.keywords, vars(value)), name, depth)
            return kind, self.key(value.func, name, depth, is_called), bound
        return self.other(value, name, depth, is_called)

    def other(self, value: Any, name: str, depth: int, is_called: bool) -> Hashable:
        kind: Any = type(value)
        if kind is Signature:  # That of combined masks, which follows from them.
            return tuple(value.parameters)
        if kind is BuiltinFunctionType or kind is type:
            # A method of an object, such as `tensor.item`, has no module.
            is_pure = (value.__module__ or "").partition(".")[0] in self.libraries
            return value if (is_pure and kind is not type) or value in _BUILTINS else self.unsure()
        if isinstance(value, np.number | np.bool_):
            return kind, value
        is_object = kind is not MethodType and callable(value) and not isinstance(value, type)
        method = value.__call__ if is_called and is_object else value
        function = method.__func__ if type(method) is MethodType else None
        if type(function) is not FunctionType or not function.__code__.co_argcount:
            return self.unsure()
        return MethodType, self._function(function, method.__self__, depth)

    def unsure(self) -> Hashable:
        raise MayChange

    def follow(self, value: Any, read: Read, depth: int, is_called: bool) -> Hashable:
        name = read.name
        for attribute in read.attributes:
            if type(value) in self.ends:
                break
            value, name = getattr(value, attribute), attribute
        return self.key(value, name, depth, is_called)

    def _function(self, function: Any, owner: Any, depth: int) -> Hashable:
        code, scope = function.__code__, function.__globals__
        # Ours and torch's read no globals that change, and do nothing to an object but call it.
        is_fixed = scope.get("__name__", "").startswith(("torch.", "attngen."))
        if (reads := _reads(code, not is_fixed, owner is not _UNBOUND)) is None:
            return code if is_fixed and not code.co_freevars else self.unsure()
        key = [code]
        for read in reads:
            where, name, _ = read
            try:
                if where == "cell":
                    value = function.__closure__[code.co_freevars.index(name)].cell_contents
                elif where == "global":
                    value = scope[name] if name in scope else getattr(builtins, name)
                else:
                    value = owner
                key.append(self.follow(value, read, depth, is_fixed))
            except Exception:  # The function may never reach this read. If it does, it will say.
                return self.unsure()
        if function.__defaults__ or function.__kwdefaults__:
            key.append(self.key((function.__defaults__, function.__kwdefaults__), "", depth))
        return tuple(key)


frozen = Captures().key


@lru_cache(maxsize=1024)
def _reads(code: CodeType, with_globals: bool, is_method: bool) -> tuple[Read, ...] | None:
    """None if the code imports, or assigns to variables outside it."""
    outer = dict.fromkeys(code.co_freevars, "cell")
    if is_method:
        outer[code.co_varnames[0]] = "first argument"
    found: list[Read] = []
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
                found.append(Read("global", argument, ()))
        elif "LOAD_FAST" in op or op in ("LOAD_DEREF", "LOAD_CLOSURE"):
            for name in argument if isinstance(argument, tuple) else (argument,):
                if is_open := name in outer:
                    found.append(Read(outer[name], name, ()))
    return tuple(dict.fromkeys(found))
