"""The ES module and its type declarations."""

import json
import re

from attngen.base import files
from attngen.compiler.source.jinja import render
from attngen.hosts.bundles import Bundle, distinct_programs
from attngen.hosts.contract import callers_arrays, contract_of


def module_source(bundles: list[Bundle]) -> str:
    programs, choices = distinct_programs(bundles)
    contract = contract_of(programs[0].manifest)
    return render(
        "hosts/js/module.js.jinja",
        arrays=[array["name"] for array in callers_arrays(contract)],
        sizes=contract["sizes"],
        programs=[
            {
                "manifest": files.format_json(contract_of(program.manifest), 2),
                "source": re.sub(r"\\|`|\$\{", r"\\\g<0>", program.source),
            }
            for program in programs
        ],
        bundles=[
            {
                "arch": literal(bundle.destination.name),
                "home": literal(bundle.destination.home),
                "programs": [(literal(when), index) for when, index in chosen],
            }
            for bundle, chosen in zip(bundles, choices, strict=True)
        ],
    )


def declarations(bundles: list[Bundle]) -> str:
    contract = contract_of(bundles[0].programs[0][1].manifest)
    return render(
        "hosts/js/module.d.ts.jinja",
        manifest=contract,
        arrays=callers_arrays(contract),
        archs=[literal(bundle.destination.name) for bundle in bundles],
    )


def literal(value: object) -> str:
    """JSON that stays data even inside a <script> element."""
    return json.dumps(value, allow_nan=False).replace("<", "\\u003c").replace('"\\u003c="', '"<="')
