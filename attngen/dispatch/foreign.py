"""A call on other libraries' arrays, made as one on numpy's or CuPy's."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from attngen.base import dlpack
from attngen.base.arrays import view_of
from attngen.base.errors import InputError
from attngen.dispatch.results import leader_of

Arguments = dict[str, Any]


def has_foreign_arrays(arguments: Arguments) -> bool:
    return any(dlpack.is_foreign(x) for item in arguments.items() for x in _arrays_in(*item))


def run_on_imports(
    run: Callable[[Arguments], list[Any]],
    arguments: Arguments,
    leaders: Sequence[str],
    updates: Sequence[str],
) -> list[Any]:
    for name in ("out", *updates):
        if dlpack.is_foreign(arguments.get(name)):
            raise InputError(
                f"{name} belongs to a library that would not know of the write, and JAX's arrays "
                "never change. Use a numpy, CuPy or torch array, or one from attngen.to_device."
            )
    # By identity, so that an array that is given twice stays one.
    imports: dict[int, Any] = {}

    def own(name: str, x: Any) -> Any:
        if not dlpack.is_foreign(x):
            return x
        if id(x) not in imports:
            imports[id(x)] = dlpack.imported(name, x)
        return imports[id(x)]

    plain = {name: _replaced(name, value, own) for name, value in arguments.items()}
    results = run(plain)
    if borrowed := [x for x in imports.values() if not isinstance(x, np.ndarray)]:
        from attngen.runtime.cuda.borrowed import hold_until_done  # noqa: PLC0415

        hold_until_done(borrowed)
    names = [name for name in leaders if arguments.get(name) is not None]
    leader, _ = leader_of(map(arguments.get, names), (view_of(x, plain[x]) for x in names))
    return [dlpack.in_kind_of(leader, x) for x in results] if id(leader) in imports else results


def _arrays_in(name: str, value: Any) -> Iterable[Any]:
    if name == "inputs" and isinstance(value, Mapping):
        return value.values()
    return value if name == "rope_tables" and isinstance(value, tuple | list) else [value]


def _replaced(name: str, value: Any, own: Callable[[str, Any], Any]) -> Any:
    if name == "inputs" and isinstance(value, Mapping):
        return {key: own(f"inputs[{key!r}]", x) for key, x in value.items()}
    if name == "rope_tables" and isinstance(value, tuple | list):
        return [own(name, x) for x in value]
    return own(name, value)
