"""Make a call's settings a constant of the graph that Dynamo is tracing.

Dynamo cannot follow our tracer, so it would not see what a mask function captures. We rebuild the
real settings from its variables instead, and add a guard that does so again before each run: the
graph is used for as long as their text is the same.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, is_dataclass
from functools import partial
from types import CellType, FunctionType
from typing import Any

from attngen.api.kernel import Kernel
from attngen.base.errors import Error, UnsupportedError
from attngen.expr.captures import Captures, MayChange, Read, frozen
from attngen.expr.trace import PARAMETERS
from attngen.program.schedule import Schedule
from attngen.spec.rope import Rope
from attngen.torch.call_settings import as_text
from attngen.torch.dynamo import private_names

with private_names():
    from torch._dynamo import variables
    from torch._dynamo.comptime import comptime
    from torch._dynamo.guards import _get_closure_vars, install_guard
    from torch._dynamo.source import ShapeEnvSource
    from torch._dynamo.variables.base import AttributeMutationExisting
    from torch._dynamo.variables.misc import CellVariable
    from torch._dynamo.variables.tensor import SymNodeVariable

# Builds a value from those that lie outside the compiled code.
Recipe = Callable[[Sequence[Any]], Any]


def constant_text(call: Any) -> tuple[str, str]:
    """`as_text(*call)`, or else what stands in its way."""
    result = ("", "")
    comptime(_set_result)
    return result


def _set_result(context: Any) -> None:
    with private_names():
        frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        reader = _Reader(frame)
        try:
            recipe = reader.recipe(frame.symbolic_locals["call"])
            scope = {"G": frame.output.global_scope, "L": frame.output.local_scope}
            call = recipe([eval(x.name, scope, _get_closure_vars()) for x in reader.sources])
            _Unchanged(frame.output.side_effects).check([call[2].get(role) for role in PARAMETERS])
            result = as_text(*call), ""
        except Error as error:
            result = "", str(error)
        else:
            if reader.may_change:
                _guard(reader.sources, partial(_is_same, recipe, _key(call[2]), result[0]))
        frame.symbolic_locals["result"] = variables.ConstantVariable.create(result)


def _guard(sources: Sequence[Any], holds: Callable[..., bool]) -> None:
    def attngen_settings(builder: Any, guard: Any) -> None:
        with private_names():
            names = ", ".join(builder.arg_ref(source.name) for source in sources)
            builder.add_python_lambda_leaf_guard_to_root(
                [f"holds({names})"],
                ["the settings of an attngen call, or what its functions capture, changed"],
                {**_get_closure_vars(), "holds": holds},
            )

    install_guard(ShapeEnvSource().make_guard(attngen_settings))


def _is_same(recipe: Recipe, key: Hashable, text: str, *outside: Any) -> bool:
    try:
        call = recipe(outside)
        return (key is not None and _key(call[2]) == key) or as_text(*call) == text
    except Error:  # Compiling again will raise it.
        return False


def _key(settings: dict[str, Any]) -> Hashable:
    """Spares the guard from tracing functions. None if they could change unseen."""
    try:
        values = settings.values()
        return tuple([x if type(x) in (Kernel, Rope, Schedule) else frozen(x) for x in values])
    except MayChange:
        return None


class _Unchanged(Captures):
    """Refuses functions that read what the compiled code has changed: Dynamo defers such writes."""

    def __init__(self, effects: Any) -> None:
        self._effects = effects
        self._found: list[str] = []
        # A cell has a name only in the outermost frame, and None stands for the others.
        self._names = {
            variable.local_name if isinstance(variable, CellVariable) else name
            for variable, names in effects.store_attr_mutations.items()
            if isinstance(variable.mutation_type, AttributeMutationExisting)
            for name in names
        }

    def key(self, value: Any, name: str = "", depth: int = 0, is_called: bool = False) -> Hashable:
        if value in self._effects and self._effects.is_modified(self._effects[value]):
            self._found.append(name)
        return super().key(value, name, depth, is_called)

    def follow(self, value: Any, read: Read, depth: int, is_called: bool) -> Hashable:
        names = (read.name, *read.attributes, None if read.scope == "cell" else read.name)
        if not self._names.isdisjoint(names):
            self._found.append(".".join((read.name, *read.attributes)))
        return super().follow(value, read, depth, is_called)

    def unsure(self) -> Hashable:
        if self._names:
            self._found.append("an object as a whole")
        return None

    def check(self, functions: list[Any]) -> None:
        self.key(functions, is_called=True)
        if self._found:
            raise UnsupportedError(
                f"mask_mod or score_mod reads {self._found[0]}, which the compiled code may have "
                "changed. Pass the value through `inputs`."
            )


class _Reader:
    def __init__(self, frame: Any) -> None:
        self._frame, self._effects = frame, frame.output.side_effects
        self.sources: list[Any] = []
        self.may_change = False

    def recipe(self, variable: Any) -> Recipe:
        variable = variable.realize()
        if isinstance(variable, variables.ConstantVariable | SymNodeVariable):
            is_symbolic = isinstance(variable, SymNodeVariable)
            value = variable.evaluate_expr() if is_symbolic else variable.value
            return lambda outside: value
        if variable.source is not None and not self._is_modified(variable):
            place, self.may_change = len(self.sources), True
            self.sources.append(variable.source)
            return lambda outside: outside[place]
        if isinstance(variable, variables.NestedUserFunctionVariable):
            self.may_change = True  # It may read globals.
            cells = variable.closure.items if variable.closure else ()
            make = partial(_function, variable.get_code(), variable.f_globals)
            parts = (variable.defaults, variable.kwdefaults, *map(self._effects.load_cell, cells))
            return self._made(make, parts)
        kind = variable.python_type()
        if kind in (tuple, list):
            return self._made(lambda *items: kind(items), variable.items)
        if kind is dict:
            names = [key.vt.as_python_constant() for key in variable.items]
            return self._named(dict, names, variable.items.values())
        if kind is partial:
            bound = self._named(dict, list(variable.keywords), variable.keywords.values())
            first = self._made(partial, (variable.func, *variable.args))
            return lambda outside: partial(first(outside), **bound(outside))
        if is_dataclass(kind) and kind.__module__.startswith("attngen."):
            names = [field.name for field in fields(kind)]
            return self._named(kind, names, [variable.var_getattr(self._frame, x) for x in names])
        if variable.is_python_constant():
            constant = variable.as_python_constant()
            return lambda outside: constant
        raise UnsupportedError(
            f"A setting of this call holds a {kind.__name__} that the compiled code makes or "
            "changes. Pass a tensor through `inputs`, and make other objects beforehand."
        )

    def _is_modified(self, variable: Any) -> bool:
        return bool(variable.mutation_type and self._effects.is_modified(variable))

    def _made(self, make: Callable[..., Any], parts: Any) -> Recipe:
        recipes = [None if part is None else self.recipe(part) for part in parts]
        return lambda outside: make(*[recipe and recipe(outside) for recipe in recipes])

    def _named(self, make: Any, names: list[str], parts: Any) -> Recipe:
        return self._made(lambda *values: make(**dict(zip(names, values, strict=True))), parts)


def _function(code: Any, scope: Any, defaults: Any, keyword_defaults: Any, *cells: Any) -> Any:
    function = FunctionType(code, scope, None, defaults, tuple(map(CellType, cells)))
    function.__kwdefaults__ = keyword_defaults
    return function
