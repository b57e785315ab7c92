"""A kernel family as the subject of conformance cases."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from attngen.api import attention as api
from attngen.api.attending import describe
from attngen.api.kernel import Kernel
from attngen.base.arrays import DeviceArray, view_of
from attngen.base.errors import DeviceError, UnsupportedError
from attngen.compiler.families import FAMILIES, choose
from attngen.compiler.families.base import Family
from attngen.dispatch.devices import place
from attngen.dispatch.results import AttentionState
from attngen.program.arch import PRESETS, TARGETS, Arch
from attngen.program.schedule import Schedule
from attngen.runtime.device import Device
from attngen.spec import Spec
from attngen.spec.rope import Rope

_SOFTWARE_DRIVERS = ("llvmpipe", "swiftshader", "basic render")


class Refused(Exception):
    """The family leaves this case to another. That is neither a pass nor a failure."""


@dataclass(frozen=True)
class Subject:
    """With no family: the target as a whole, which chooses one for each call."""

    target: str
    family: Family | None = None

    @property
    def name(self) -> str:
        return f"{self.target}-{self.family.name}" if self.family else self.target

    @property
    def needs(self) -> tuple[str, ...]:
        return self.family.needs if self.family else ()

    @property
    def decodes(self) -> bool:
        return bool(self.family and self.family.decodes)

    @cached_property
    def arch(self) -> str | None:
        """What reaches the family here. Raises DeviceError or UnsupportedError if nothing does."""
        if self.target == "wgsl" and self.family and not self.needs:
            return "portable"
        if self.is_offered_by(None):
            return None
        for name, preset in PRESETS.items():
            if preset.target == self.target and set(self.needs) <= set(preset.features):
                try:
                    if self.is_offered_by(name):
                        return name
                except DeviceError as error:
                    raise UnsupportedError(str(error)) from error
        raise UnsupportedError(f"the device lacks {' or '.join(self.needs)}")

    @property
    def device(self) -> Device:
        return place(None, self.target, self.arch)[0]

    @property
    def is_software(self) -> bool:
        return any(driver in self.device.name.lower() for driver in _SOFTWARE_DRIVERS)

    @cached_property
    def dtype(self) -> str:
        """The most precise type in which the family takes RoPE."""
        spec = Spec(dtype="float32", rope=Rope(style="half", rotate="q"))
        return "float32" if self.takes(spec) else "float16"

    @cached_property
    def head_dim(self) -> int:
        """A small head size that the family takes."""
        sizes = (n for n in (16, 32, 64) if self.takes(Spec(dtype=self.dtype, head_dim=n)))
        return next(sizes, 128)

    @cached_property
    def tile_kv(self) -> int:
        """That of the default schedule for this type and size."""
        return choose(self.spec(), self.offered(self.arch), self.schedule())[1].tile_kv

    def offered(self, arch: str | None) -> Arch:
        return place(None, self.target, arch).arch

    def is_offered_by(self, arch: str | None) -> bool:
        return set(self.needs) <= set(self.offered(arch).features)

    def schedule(self, **knobs: Any) -> Schedule:
        return Schedule(family=self.family.name if self.family else None, **knobs)

    def placement(self, **knobs: Any) -> dict[str, Any]:
        return dict(target=self.target, arch=self.arch, schedule=self.schedule(**knobs))

    def takes(self, spec: Spec, **knobs: Any) -> bool:
        try:
            choose(spec, self.offered(self.arch), self.schedule(**knobs))
        except UnsupportedError:
            return False
        return True

    def spec(self, **fields: Any) -> Spec:
        """A spec of these fields, in the family's own type and size unless they say otherwise."""
        fields = {"dtype": self.dtype, "head_dim": self.head_dim, **fields}
        spec = Spec(**fields)
        if spec.dtype == "bfloat16" and not self.takes(spec):
            spec = replace(spec, dtype="float16")
        self._require(spec)
        return spec

    def compile(self, knobs: dict[str, Any] | None = None, /, **fields: Any) -> Kernel:
        return api.compile(self.spec(**fields), **self.placement(**knobs or {}))

    def attention(self, q: Any, k: Any, v: Any, /, **options: Any) -> Any:
        self._require(describe(q, k, v, options)[0])
        return api.attention(q, k, v, **options, **self.placement())

    def attention_state(self, q: Any, k: Any, v: Any, /, **options: Any) -> AttentionState:
        self._require(describe(q, k, v, options, lse=True)[0])
        return api.attention_state(q, k, v, **options, **self.placement())

    def to_device(self, array: Any) -> DeviceArray:
        return api.to_device(array, target=self.target, arch=self.arch)

    def unseen(self, array: Any) -> DeviceArray:
        """On the device, like a CuPy or torch array: the host knows none of its values."""
        on_device = self.to_device(array)
        view_of("array", on_device).known = None
        return on_device

    def _require(self, spec: Spec) -> None:
        if not self.takes(spec):
            raise Refused


SUBJECTS = {
    subject.name: subject
    for target in TARGETS
    for subject in (*(Subject(target, f) for f in FAMILIES if f.target == target), Subject(target))
}
