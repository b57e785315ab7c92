"""The command that writes source, and host code for it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from attngen.base.errors import InputError
from attngen.calls.backward import read_form
from attngen.cli.flags import form_flags, inputs_flag, kernel_flags, shape_flags
from attngen.cli.request import Request, backward_options, read_flags, read_layer_kinds, shape_from
from attngen.dispatch.devices import place
from attngen.dispatch.schedules import tuned_schedules, winner_for
from attngen.hosts.bundles import KERNELS, Destination, Winner, bundles_for, program_for
from attngen.hosts.destinations import one_for_each_device, read_destination
from attngen.program import Program, checked_name, files_of, write_generated
from attngen.program.schedule import chosen_fields, leaves_kind_open

_HOST_TARGETS = {"js": "wgsl", "rust": "wgsl", "cpp": "cuda"}


@click.command()
@kernel_flags
@click.option("-o", "--output", type=Path, metavar="DIR", help="Write source and manifest here.")
@click.option("--name", help="The stem of the files in DIR.  [default: that of --kernel]")
@click.option(
    "--kernel", type=click.Choice(KERNELS), default="attention",
    help="append fills the spec's KV cache, merge joins two results, and backward gives gradients."
    "  [default: attention]",
)  # fmt: skip
@form_flags
@click.option(
    "--host", type=click.Choice(list(_HOST_TARGETS)),
    help="Also write an ES module and its test page, a Rust file or a C++ header. Repeat --arch "
    "to bundle.",
)  # fmt: skip
@click.option("--sliced", is_flag=True, help="The WGSL program that also runs very large calls.")
@click.option("--contiguous", is_flag=True, help="For packed arrays only, with fewer parameters.")
@click.option("--offsets", is_flag=True, help="For WGSL arrays that start anywhere in a buffer.")
@click.option("--compute-scales", is_flag=True, help="For append: write each new token's scales.")
@click.option("--tuned", is_flag=True, help="Use this device's tuning result for the shape below.")
@shape_flags
@inputs_flag
def emit(output: Path | None, arch: tuple[str, ...], **flags: Any) -> None:
    """Print a kernel's source. Needs no device, but for --tuned.

    With --config and -o but no --layer, writes one kernel for each kind of layer. The page of
    --host js times the shape below, with the tables of --inputs.
    """
    archs: list[str | None] = [*dict.fromkeys(arch or [None])]
    flags = _checked(flags, output, archs)
    if output is None:
        request = read_flags(flags)
        click.echo(_program(request, _destinations(request, archs, flags), flags).source, nl=False)
        return
    contents: dict[Path, bytes] = {}
    requests, notes = read_layer_kinds(flags), []
    for kind, request in requests.items():
        name, destinations = _stem(kind, len(requests), flags), _destinations(request, archs, flags)
        written = files_of(_program(request, destinations, flags), output, name)
        hosts = _host_files(name, request, destinations, flags) if flags["host"] else {}
        written |= {output / file_name: text.encode() for file_name, text in hosts.items()}
        *most, last = map(str, written)
        layers = ", ".join(map(str, request.layers))
        notes.append(f"Wrote {', '.join(most)} and {last}{layers and f', for layers {layers}'}")
        contents |= written
    write_generated(contents)
    click.echo("\n".join(notes), err=True)


# The one shared flag that may repeat here.
emit.params = [
    click.Option(p.opts, multiple=True, metavar=p.metavar, help=p.help)
    if isinstance(p, click.Option) and p.name == "arch"
    else p
    for p in emit.params
]


def _checked(flags: dict[str, Any], output: Path | None, archs: list[str | None]) -> dict[str, Any]:
    host, target = flags["host"], flags["target"]
    for flag in ("host", "name"):
        if flags[flag] is not None and output is None:
            raise InputError(f"--{flag} is for writing files. Say where, with -o DIR.")
    if len(archs) > 1 and (host is None or flags["tuned"]):
        raise InputError("Several --arch values make a bundle, which needs --host, and no --tuned.")
    if host and target not in (None, needed := _HOST_TARGETS[host]):
        raise InputError(f"--host {host} launches {needed}; found --target {target}.")
    for flag in ("sliced", "contiguous", "offsets"):
        if host and flags[flag]:
            raise InputError(f"--host chooses the programs that it carries. Leave --{flag} out.")
    if flags["inputs"] and (host, flags["kernel"]) != ("js", "attention"):
        raise InputError("--inputs gives tables to the page that --host js writes for attention.")
    if flags["tuned"] and flags["kernel"] in ("append", "merge"):
        raise InputError(f"The {flags['kernel']} kernel is not tuned. Leave --tuned out.")
    if flags["compute_scales"] and flags["kernel"] != "append":
        raise InputError("--compute-scales is for --kernel append.")
    if flags["name"] is not None:
        checked_name(flags["name"])
    placement = {"arch": archs[0], "target": _HOST_TARGETS.get(host, target)}
    return flags | placement | backward_options(flags)


def _stem(kind: str, kinds: int, flags: dict[str, Any]) -> str:
    if flags["name"] is None and flags["kernel"] == "attention":
        return kind
    stem: str = flags["name"] or flags["kernel"]
    return f"{stem}_{kind}" if kinds > 1 else stem


def _destinations(
    request: Request, archs: list[str | None], flags: dict[str, Any]
) -> list[Destination]:
    found = [read_destination(choice, flags["target"], request.spec) for choice in archs]
    if flags["kernel"] == "attention":
        found = one_for_each_device(found)
        for destination in found:
            _note_missing_tuning(destination, request, flags)
    if not flags["tuned"]:
        return found
    if chosen := chosen_fields(request.placement["schedule"]):
        raise InputError(f"--tuned chooses {', '.join(chosen)} itself. Leave that flag out.")
    if found[0].winners and not flags["backward"]:
        return found
    spec, site = request.spec, place(None, flags["target"], flags["arch"])
    form = read_form(spec, site.arch.target, **backward_options(flags))
    schedule = winner_for(spec, shape_from(spec, flags), tuned_schedules(spec, site, form))
    if schedule is None:
        raise InputError(
            "No tuning result is stored for this device, spec and shape. "
            "Run `attngen autotune` with the same flags first."
        )
    if form:
        return [Destination(site.arch.name, site.arch, backward=schedule)]
    winners = {bool(schedule.decode): Winner(site.arch, schedule)}
    return [Destination(site.arch.name, site.arch, winners)]


def _note_missing_tuning(destination: Destination, request: Request, flags: dict[str, Any]) -> None:
    wanted, tried = request.placement["schedule"], {*destination.winners, *destination.failures}
    needed = {False, True} if flags["host"] and leaves_kind_open(wanted) else {bool(wanted.decode)}
    if destination.home and not tried:
        message = "holds no tuning for this spec, so it only describes the device."
    elif destination.home and needed - tried and chosen_fields(wanted).keys() <= {"decode"}:
        kind = "prefill" if True in tried else "decode"
        message = (
            f"holds no {kind} kernel, so that one is a default which its page has not checked."
        )
    else:
        return
    click.echo(f"{destination.name} {message}", err=True)


def _program(request: Request, destinations: list[Destination], flags: dict[str, Any]) -> Program:
    """The one that is printed or saved: that of the first --arch."""
    wanted, first = request.placement["schedule"], destinations[0]
    if flags["tuned"] and first.home is None:
        wanted = replace(wanted, decode=any(first.winners))
    form = {name: flags[name] for name in ("sliced", "contiguous", "offsets")} | _scaling(flags)
    form |= {"deterministic": True} if flags["deterministic"] else {}
    return program_for(flags["kernel"], request.spec, first, wanted, flags["wrt"], **form)


def _scaling(flags: dict[str, Any]) -> dict[str, bool]:
    return {"compute_scales": True} if flags["compute_scales"] else {}


def _host_files(
    name: str, request: Request, destinations: list[Destination], flags: dict[str, Any]
) -> dict[str, str]:
    # These bring in the oracle, which plain `emit` should not wait for.
    from attngen.cli.array_files import read_tables  # noqa: PLC0415
    from attngen.hosts import cpp, javascript, rust  # noqa: PLC0415
    from attngen.hosts.page import html as page  # noqa: PLC0415

    spec, wanted, is_js = request.spec, request.placement["schedule"], flags["host"] == "js"
    form: dict[str, Any] = {"offsets": is_js, **_scaling(flags)}
    if flags["kernel"] == "backward":
        form = {"wrt": flags["wrt"], "deterministic": flags["deterministic"]}
    bundles = bundles_for(flags["kernel"], spec, destinations, wanted, **form)
    if flags["host"] == "cpp":
        return {f"{name}.cuh": cpp.header_source(name, bundles)}
    if flags["host"] == "rust":
        return {f"{name}.rs": rust.file_source(bundles)}
    texts = {
        f"{name}.js": javascript.module_source(bundles),
        f"{name}.d.ts": javascript.declarations(bundles),
    }
    if flags["kernel"] == "attention":
        inputs = read_tables(flags["inputs"], spec)
        html = page.page_source(name, spec, bundles, shape_from(spec, flags), inputs)
        texts["index.html" if name == "attention" else f"{name}.html"] = html
    return texts
