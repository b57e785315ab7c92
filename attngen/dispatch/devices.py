"""Which device a call runs on."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from attngen.base import checks
from attngen.base.arrays import TARGET_OF_HOME, View
from attngen.base.errors import InputError
from attngen.program.arch import SUBGROUP_MATRIX, TARGETS, Arch, ArchChoice, resolve_arch
from attngen.runtime import default_target, open_device, open_matrix_device
from attngen.runtime.device import Device


class Site(NamedTuple):
    """Where a call runs."""

    device: Device
    limit: Arch | None
    """What the caller's `arch` allows."""

    @property
    def arch(self) -> Arch:
        return self.device.arch if self.limit is None else self.device.arch.within(self.limit)


def device_of(views: Mapping[str, View | None]) -> Device | None:
    """The device that these arrays live on; None if they are all on the host."""
    found: tuple[str, Any, str] | None = None
    for name, view in views.items():
        if view is None or view.home == "host":
            continue
        place = (TARGET_OF_HOME[view.home], view.device, name)
        found = found or place
        if place[:2] != found[:2]:
            raise InputError(f"{found[2]} and {name} are on different devices. Move one of them.")
    return open_device(found[0], found[1]) if found else None


def place(home: Device | None, target: str | None, arch: ArchChoice) -> Site:
    """`home` is the device of the call's arrays."""
    if target is not None:
        checks.one_of("target", target, TARGETS)
    if home is not None and target not in (None, home.arch.target):
        raise InputError(
            f"target is {target!r}, but the arrays are on a {home.arch.target} device. "
            "Leave target out, or pass host arrays."
        )
    limit = None if arch is None else resolve_arch(arch, home.arch.target if home else target)
    if limit and SUBGROUP_MATRIX in limit.features:
        if home not in (None, device := open_matrix_device()):
            raise InputError(
                f"arch {arch!r} runs on Dawn, and the arrays are on another device. "
                "Pass that arch to to_device too."
            )
        return Site(device, limit)
    return Site(home or open_device(limit.target if limit else target or default_target()), limit)
