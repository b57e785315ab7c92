"""The command that writes one JavaScript module for a whole model."""

from pathlib import Path
from typing import Any

import click

from attngen.base.dtypes import KERNEL_DTYPES
from attngen.base.errors import InputError
from attngen.cli.flags import Choice
from attngen.hosts.destinations import read_destination
from attngen.hosts.model import cached_kinds, model_texts
from attngen.program import checked_name, write_generated
from attngen.spec.caches import CACHE_TYPES
from attngen.spec.configs.settings import load


@click.command()
@click.option("--config", type=Path, metavar="config.json", required=True, help="The model's.")
@click.option("-o", "--output", type=Path, metavar="DIR", required=True, help="Write here.")
@click.option("--name", default="model", show_default=True, help="The stem of the files in DIR.")
@click.option(
    "--dtype", type=Choice(KERNEL_DTYPES), default="float32", show_default=True,
    help="Of q, k, v and out.",
)  # fmt: skip
@click.option(
    "--kv-dtype", type=Choice(list(CACHE_TYPES)), help="Of the cache.  [default: the dtype]"
)
@click.option(
    "--arch", metavar="NAME|FILE", multiple=True, default=["desktop"], show_default=True,
    help="Bundle kernels for it, and for lesser devices. May repeat.",
)  # fmt: skip
@click.option("--no-rope", is_flag=True, help="For an engine that rotates q and k itself.")
@click.option(
    "--print-spec", type=int, metavar="LAYER", help="Also print that layer's spec, to tune it."
)
def model(config: Path, output: Path, name: str, arch: tuple[str, ...], **flags: Any) -> None:
    """Write one ES module with a model's attention and KV cache. Needs no device."""
    checked_name(name)
    given, archs, layer = load(config).given, [*dict.fromkeys(arch)], flags.pop("print_spec")
    kinds = cached_kinds(given, rope=not flags.pop("no_rope"), **flags)
    printed = [kind.spec.to_json() for kind in kinds if layer in kind.layers]
    if layer is not None and not printed:
        raise InputError(f"--print-spec names layer {layer}, and {config} has no attention there.")
    texts = model_texts(given, kinds, archs)
    contents = {output / (name + suffix): text.encode() for suffix, text in texts.items()}
    write_generated(contents)
    click.echo("".join(printed), nl=False)
    for choice in archs:
        found = [read_destination(choice, "wgsl", kind.spec) for kind in kinds]
        if found[0].home and not any(x.winners for x in found):
            click.echo(
                f"{found[0].name} holds no tuning for any layer, so it only describes the device. "
                "--print-spec gives the spec to tune.",
                err=True,
            )
    click.echo(f"Wrote {' and '.join(map(str, contents))}", err=True)
