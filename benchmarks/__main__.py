"""Run suites by name, and print a Markdown table for each."""

import importlib
import os
import sys
import tempfile
import traceback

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
    failed = []
    for name in suites or SUITES:
        try:
            record = _measured(name)
        except (Exception, SystemExit):
            # A missing peer or a wrong side costs one suite, and not the rest of a long run.
            traceback.print_exc()
            failed.append(name)
            continue
        print(f"### {name}\n\n{records.table(name, record)}\n", flush=True)
        if store:
            records.store(name, record)
    if failed:
        raise click.ClickException(f"These suites have no result: {', '.join(failed)}.")


def _measured(name: str) -> records.Record:
    module, function = SUITES[name].function.split(".")
    suite, results = getattr(importlib.import_module(f"benchmarks.{module}"), function), []
    for result in suite():
        against = f" against {result.winner}" if result.winner else ""
        print(f"{name}: {result.case}: {result.ratio:.2f}{against}", file=sys.stderr)
        results.append(result)
    return records.record_of(name, open_device(name.partition("-")[0]).name, results)


main()
