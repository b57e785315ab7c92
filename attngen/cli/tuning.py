"""The commands that tune, and that manage tuning results."""

import warnings
from pathlib import Path
from typing import Any

import click

from attngen import tuning
from attngen.base import files
from attngen.base.errors import InputError
from attngen.cli.array_files import read_tables
from attngen.cli.flags import backward_flags, inputs_flag, json_flag, kernel_flags, shape_flags
from attngen.cli.request import backward_options, read_flags, shape_from
from attngen.dispatch import tuned as tuning_store
from attngen.program.schedule import Schedule, chosen_fields


@click.command()
@kernel_flags
@backward_flags
@shape_flags
@click.option("--budget", type=float, default=30, metavar="SECONDS", show_default=True)
@click.option("--force", is_flag=True, help="Search even if a result is stored.")
@inputs_flag
@json_flag
def autotune(budget: float, force: bool, inputs: Path | None, as_json: bool, **flags: Any) -> None:
    """Find the fastest schedule for a shape on this device, store it, and print its flags."""
    request = read_flags(flags)
    if flags["batch_invariant"]:
        raise InputError("A batch-invariant call runs one kernel at every shape, so none is tuned.")
    if chosen := chosen_fields(request.placement["schedule"]):
        raise InputError(f"autotune chooses {', '.join(chosen)} itself. Leave that flag out.")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tuning.NotStoredWarning)
        best = tuning.autotune(
            request.spec,
            shape=shape_from(request.spec, flags)._asdict(),
            target=flags["target"],
            arch=flags["arch"],
            inputs=read_tables(inputs, request.spec),
            budget=budget,
            force=force,
            verbose=True,
            **backward_options(flags),
        )
    click.echo(files.format_json(chosen_fields(best)) if as_json else _as_flags(best))
    for warning in caught:
        if warning.category is tuning.NotStoredWarning:
            raise InputError(str(warning.message))
        click.echo(f"Warning: {warning.message}", err=True)


@click.group()
def tuned() -> None:
    """List, clear, export and import tuning results."""


@tuned.command("list")
@json_flag
def list_results(as_json: bool) -> None:
    """Print each stored result."""
    found = _readable_entries()
    if as_json:
        click.echo(tuning_store.as_document(found), nl=False)
        return
    for entry in found:
        key, (heads, q_len, kv_len) = entry.key, entry.bucket
        spec = ", ".join(
            f"{name} {_brief(value)}"
            for name, value in key["spec"].items()
            if value and name != "version"
        )
        is_current = key["generator"] == tuning_store.GENERATOR
        stale = "" if is_current else ", from another generator and not used"
        click.echo(f"{key['device']!r}, {key['driver']!r}{stale}\n  {spec}")
        if form := key.get("backward"):
            flags = [f"--wrt {name}" for name in form["wrt"]]
            flags += ["--deterministic"] * form["deterministic"]
            click.echo(" ".join(["  --kernel backward", *flags]))
        click.echo(f"  up to {heads} heads in all, {q_len} queries and {kv_len} keys")
        click.echo(f"  {_as_flags(entry.schedule)}: {entry.default_seconds / entry.seconds:.2f}x")
    click.echo(f"{len(found)} results", err=True)


@tuned.command()
def clear() -> None:
    """Remove all stored results."""
    click.echo(f"Removed {tuning_store.clear()} results", err=True)


@tuned.command()
@click.argument("file", type=Path)
def export(file: Path) -> None:
    """Write all stored results to FILE."""
    found = _readable_entries()
    files.write_outputs({file: tuning_store.as_document(found)})
    click.echo(f"Wrote {len(found)} results to {file}", err=True)


@tuned.command("import")
@click.argument("file", type=Path)
def import_results(file: Path) -> None:
    """Store the results in FILE, each in place of any for the same device, spec and shape."""
    found = tuning_store.read_document(file)
    for entry in found:
        if problem := tuning_store.save(entry):
            raise InputError(f"Cannot store results: {problem}. Set ATTNGEN_CACHE_DIR.")
    click.echo(f"Stored {len(found)} results", err=True)


def _readable_entries() -> list[tuning_store.Entry]:
    for problem in tuning_store.problems():
        click.echo(f"Left out: {problem}", err=True)
    return tuning_store.entries()


def _as_flags(schedule: Schedule) -> str:
    named = {name.replace("_", "-"): value for name, value in chosen_fields(schedule).items()}
    return " ".join(
        f"--{'no-' * (not value)}{name}" if isinstance(value, bool) else f"--{name} {value}"
        for name, value in named.items()
    )


def _brief(value: object) -> str:
    text = str(value)
    return text if len(text) <= 40 else "(custom)"
