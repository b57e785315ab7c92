"""The ES module and its type declarations."""

import json
import re

from attngen.base import files
from attngen.compiler.source.jinja import render
from attngen.hosts.arrays import callers_arrays
from attngen.hosts.bundles import Bundle, distinct_programs


def module_source(bundles: list[Bundle]) -> str:
    programs, places = distinct_programs(bundles)
    return render(
        "hosts/js/module.js.jinja",
        arrays=callers_arrays(programs[0].manifest),
        programs=programs,
        bundles=zip(bundles, places, strict=True),
        literal=literal,
        format_json=files.format_json,
        escaped=lambda source: re.sub(r"\\|`|\$\{", r"\\\g<0>", source),
    )


def declarations(bundles: list[Bundle]) -> str:
    manifest = bundles[0].programs[0].manifest
    archs, arrays = [literal(x.destination.name) for x in bundles], callers_arrays(manifest)
    return render("hosts/js/module.d.ts.jinja", manifest=manifest, arrays=arrays, archs=archs)


def literal(value: object, separators: tuple[str, str] | None = None) -> str:
    """JSON that stays data even inside a <script> element."""
    text = json.dumps(value, allow_nan=False, separators=separators)
    return text.replace("<", "\\u003c").replace('"\\u003c="', '"<="')
