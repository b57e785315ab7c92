"""The command that writes one JavaScript module for a whole model."""

from pathlib import Path
from typing import Any

import click

from attngen.base.dtypes import KERNEL_DTYPES
from attngen.cli.flags import Choice
from attngen.hosts.model import model_texts
from attngen.program import checked_name, write_generated
from attngen.spec.caches import CACHE_TYPES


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
def model(
    config: Path, output: Path, name: str, arch: tuple[str, ...], no_rope: bool, **types: Any
) -> None:
    """Write one ES module with a model's attention and KV cache. Needs no device."""
    checked_name(name)
    texts = model_texts(config, archs=[*dict.fromkeys(arch)], rope=not no_rope, **types)
    contents = {output / (name + suffix): text.encode() for suffix, text in texts.items()}
    write_generated(contents)
    click.echo(f"Wrote {' and '.join(map(str, contents))}", err=True)
