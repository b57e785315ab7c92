"""The Jinja environment."""

import operator
import re
import textwrap
import threading
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path

import jinja2

from attngen.compiler.source.renaming import named_apart

_PACKAGE = Path(__file__).parents[2]
# Wheels carry the templates inside the package; a checkout has them beside it.
_FOLDERS = (_PACKAGE / "_templates", _PACKAGE.parent / "templates")
_rendering = threading.Lock()


def render(template: str, **context: object) -> str:
    # Threads that came at once would each parse the templates anew.
    with _rendering:
        text = _environment().get_template(template).render(context)
    return re.sub(r"\n{3,}", "\n\n", text).strip() + "\n"


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(next(path for path in _FOLDERS if path.is_dir())),
        undefined=jinja2.StrictUndefined,
        # With the space, since PTX writes `{%0, %1}` and C++ writes `{{0}}`.
        block_start_string="{% ",
        variable_start_string="{{ ",
        comment_start_string="{# ",
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
        # A process renders too little to repay it.
        optimized=False,
    )
    environment.filters["each"] = _each
    environment.filters["formatted"] = lambda values, pattern: [pattern % x for x in values]
    environment.filters["named_apart"] = named_apart
    environment.filters["outdented"] = partial(re.compile(r"^  ", re.MULTILINE).sub, "")
    environment.filters["wrapped"] = _wrapped
    environment.tests["contains"] = operator.contains
    return environment


def _each(values: Iterable[object], pattern: str) -> list[str]:
    """`range(2) | each("o[#]")` gives `["o[0]", "o[1]"]`."""
    return [pattern.replace("#", str(value)) for value in values]


def _wrapped(items: Iterable[str], indent: int, quote: str = "") -> str:
    """`items` between commas, on lines that continue at `indent`."""
    lines = textwrap.wrap(", ".join(items), 96 - indent, break_long_words=False)
    return f"\n{' ' * indent}".join(quote + line + quote for line in lines)
