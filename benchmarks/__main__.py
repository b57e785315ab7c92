"""Run suites by name, and print a Markdown table for each."""

import importlib
import os
import sys
import tempfile

import click

from attngen.runtime import open_device
from benchmarks import records
from benchmarks.suites import SUITES


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--store", is_flag=True, help="Replace these suites' files in benchmarks/results.")
def main(suites: tuple[str, ...], store: bool) -> None:
    """Measure SUITES, or all of them, beside their peers."""
    # An empty cache, so that no stored tuning result stands in for a default schedule.
    cache = tempfile.TemporaryDirectory()
    os.environ["ATTNGEN_CACHE_DIR"] = cache.name
    for name in suites or SUITES:
        module, function = SUITES[name].function.split(".")
        suite, results = getattr(importlib.import_module(f"benchmarks.{module}"), function), []
        for result in suite():
            print(f"{name}: {result.case}: {result.ratio:.2f}", file=sys.stderr)
            results.append(result)
        record = records.record_of(name, open_device(name.partition("-")[0]).name, results)
        print(f"### {name}\n\n{records.table(name, record)}\n", flush=True)
        if store:
            records.store(name, record)


main()
