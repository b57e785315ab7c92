"""Dawn, Chromium's WebGPU, through node. wgpu cannot launch subgroup matrices, and Dawn can."""

import os
import re
import shutil
from types import SimpleNamespace
from typing import Any

from attngen.base.errors import DeviceError
from attngen.program.arch import MATRIX_TYPES, SUBGROUP_MATRIX
from attngen.runtime.webgpu import cpu_driver
from attngen.runtime.webgpu.dawn_link import DAWN, DEVICE, QUEUE, Link, Remote

_HINT = (
    "Subgroup matrices run on Dawn, which needs Node.js 20 or later and `npm install webgpu`. "
    "Without a GPU, run `attngen setup-cpu` too."
)


class DawnHandle(Remote):
    """Stands where wgpu-py's GPUDevice does."""

    def __init__(self, link: Link) -> None:
        super().__init__(link, DEVICE)
        found = link.adapter
        self.queue, self.features = Remote(link, QUEUE), set(found["features"])
        self.limits = {_dashed(name): value for name, value in found["limits"].items()}
        info = {
            "device": found["name"],
            "description": found["description"],
            "vendor": found["vendor"],
            "architecture": found["architecture"],
            "backend_type": DAWN,
            "adapter_type": "CPU" if found["isFallback"] else "Unknown",
        }
        self.adapter = SimpleNamespace(info=info)

    def subgroups(self) -> dict[str, Any]:
        """The fields of an arch that tell of subgroups and their matrices."""
        fewest, most = self.link.adapter["lanes"]
        offered = self.link.adapter["matrices"]
        # A matrix kernel is laid out for one lane count.
        types = {
            n: tuple(x for x in MATRIX_TYPES if [x, "f32", n, n, n] in offered) for n in (16, 8)
        }
        sizes = [n for n in types if types[n] and fewest == most <= 32]
        features = ("shader-f16", "subgroups", *[SUBGROUP_MATRIX] * bool(sizes))
        return {
            "features": tuple(name for name in features if name in self.features),
            "subgroup_size": min(fewest, 32) * ("subgroups" in self.features),
            "matrix_size": max(sizes, default=0),
            **({"matrix_types": types[max(sizes)]} if sizes else {}),
        }


def start_dawn() -> DawnHandle:
    try:
        if not (node := shutil.which("node")):
            raise DeviceError("there is no `node` on PATH")
        return DawnHandle(Link(node, os.environ | cpu_driver.child_environment()))
    except (DeviceError, OSError) as error:
        raise DeviceError(f"Dawn cannot be opened: {error}. {_HINT}") from error


def _dashed(name: str) -> str:
    return re.sub(r"[A-Z]", lambda match: f"-{match[0].lower()}", name)
