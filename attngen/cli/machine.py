"""Commands about this machine: devices and setup-cpu."""

import subprocess
import sys
from collections.abc import Iterator

import click

from attngen.base import files
from attngen.base.errors import DeviceError
from attngen.cli.flags import Choice, json_flag
from attngen.program.arch import DEVICE_FILE_VERSION, TARGETS, offers_text
from attngen.runtime.device import Device, device_record
from attngen.runtime.webgpu import cpu_driver


@click.command()
@click.option("--target", type=Choice(TARGETS), help="List only this target's devices.")
@json_flag
def devices(target: str | None, as_json: bool) -> None:
    """List the devices, best first. The JSON serves as an --arch file."""
    found: list[Device] = []
    for name, outcome in _survey(target):
        if isinstance(outcome, DeviceError):
            click.echo(f"Not usable: {name}: {outcome}", err=True)
        else:
            found.append(outcome)
    if not found:
        raise DeviceError("No usable device. Without a GPU, run `attngen setup-cpu`.")
    if as_json:
        records = list(map(device_record, found))
        click.echo(files.format_json({"version": DEVICE_FILE_VERSION, "devices": records}))
    else:
        _print_table(found)


@click.command()
@click.option("--force", is_flag=True, help="Install even if there is a sound adapter.")
def setup_cpu(force: bool) -> None:
    """Install a Vulkan driver for the CPU, if no WebGPU adapter is sound. Needs no root."""
    if not force and _adapter_problem() is None:
        click.echo("There is a sound WebGPU adapter, so nothing was installed.", err=True)
        return
    click.echo(f"Installing lavapipe from conda-forge into {cpu_driver.prefix()}", err=True)
    cpu_driver.install()
    if problem := _adapter_problem():
        raise DeviceError(f"lavapipe is installed, but there is still no sound adapter:\n{problem}")
    click.echo("WGSL kernels can now run on the CPU.", err=True)


def _adapter_problem() -> str | None:
    """Asks a new process, since wgpu looks for drivers only once."""
    command = [sys.executable, "-m", "attngen", "devices", "--target", "wgsl"]
    result = subprocess.run(command, capture_output=True, text=True)
    return None if result.returncode == 0 else result.stderr.strip() or "The driver crashed."


def _survey(target: str | None) -> Iterator[tuple[str, Device | DeviceError]]:
    if target != "wgsl":
        try:
            from attngen.runtime.cuda.device import cuda_device_count, open_cuda  # noqa: PLC0415

            yield from (("CUDA", open_cuda(ordinal)) for ordinal in range(cuda_device_count()))
        except DeviceError as error:
            yield "CUDA", error
    if target != "cuda":
        from attngen.runtime.webgpu.adapters import survey  # noqa: PLC0415

        yield from survey()


def _print_table(found: list[Device]) -> None:
    from rich import box, console, table, text  # noqa: PLC0415

    listing = table.Table("Target", "Device", "Driver", "Offers", box=box.SIMPLE_HEAD)
    for device in found:
        cells = (device.arch.target, device.name, device.driver, offers_text(device.arch.to_dict()))
        listing.add_row(*map(text.Text, cells))
    console.Console().print(listing)
