"""Programs kept on disk: a new process takes longer to parse the templates than to load a cubin."""

import json
import os
from functools import cache
from pathlib import Path

from attngen.arch import Arch
from attngen.disk_cache import Slot
from attngen.emission.attention import build_program
from attngen.emission.rendering import template_folder
from attngen.program import Program
from attngen.schedule import Schedule
from attngen.spec import Spec


def stored_program(spec: Spec, arch: Arch, wanted: Schedule) -> Program:
    """What `build_program` gives."""
    slot = Slot("programs", _installation(), spec.to_json(), arch, wanted)
    if content := slot.read():
        return Program(**json.loads(content))
    program = build_program(spec, arch, wanted)
    slot.write(json.dumps(vars(program)).encode())
    return program


@cache
def _installation() -> list[tuple[str, int, int, int]]:
    """Changes with any edit or upgrade. Some installers give every file one modification time."""
    stamps = []
    for root in {Path(__file__).parent.parent, template_folder()}:
        for folder, _, names in os.walk(root):
            for name in () if folder.endswith("__pycache__") else names:
                status = os.stat(path := os.path.join(folder, name))
                stamps.append((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return sorted(stamps)
