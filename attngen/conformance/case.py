"""A conformance case, and the decorator that declares some."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from attngen.conformance.subject import Subject

Body = Callable[..., None]


@dataclass(frozen=True)
class Case:
    name: str
    """Such as faults/softcap_of_large_scores/44. It needs no quotes in a shell."""
    run: Callable[[Subject], None]
    """Raises if the result is wrong."""
    per_family: bool
    """Whether it runs on each family, or once on each target."""

    def suits(self, subject: Subject) -> bool:
        return self.per_family == (subject.family is not None)


DECLARED: dict[str, Case] = {}


def case(*, per_family: bool = True, **parameters: Iterable[Any]) -> Callable[[Body], Body]:
    """Declares a case for each combination of the parameters' values. A dict names its values."""

    def declare(body: Body) -> Body:
        group = body.__module__.rpartition(".")[2]
        for chosen in product(*map(_labelled, parameters.values())):
            name = "/".join([group, body.__name__, *(label for label, _ in chosen)])
            values = dict(zip(parameters, (value for _, value in chosen), strict=True))
            if name in DECLARED:
                raise ValueError(f"Two cases are named {name}.")
            DECLARED[name] = Case(name, partial(body, **values), per_family)
        return body

    return declare


def _labelled(values: Iterable[Any]) -> list[tuple[str, Any]]:
    pairs = values.items() if isinstance(values, Mapping) else [(x, x) for x in values]
    return [("_".join(re.findall(r"[\w.-]+", str(label))) or "none", x) for label, x in pairs]
