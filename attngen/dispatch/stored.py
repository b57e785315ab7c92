"""Programs kept on disk: a new process takes longer to parse the templates than to load a cubin."""

import json
import sys
from functools import cache

from attngen.base.disk_cache import Slot
from attngen.compiler.programs.attention import build_program
from attngen.program import Program
from attngen.program.arch import Arch
from attngen.program.schedule import Schedule
from attngen.spec import Spec

# By name, since importing the package's face from within would run against the layers.
_PACKAGE = sys.modules["attngen"]


def stored_program(spec: Spec, arch: Arch, wanted: Schedule, *, sliced: bool = False) -> Program:
    """What `build_program` gives.

    Modules and templates load on first use. So once the package has changed on disk, this process
    may hold parts of two releases, and what it builds belongs to neither.
    """
    if (installation := _installation()) is None:
        return build_program(spec, arch, wanted, sliced=sliced)
    slot = Slot("programs", installation, spec.to_json(), arch, wanted, sliced)
    if content := slot.read():
        return Program(**json.loads(content))
    program = build_program(spec, arch, wanted, sliced=sliced)
    if _PACKAGE._file_stamps() == installation:
        slot.write(json.dumps(vars(program)).encode())
    return program


@cache
def _installation() -> object:
    """None for a mix. Asked once, since all that launches a program is loaded by then."""
    stamps = _PACKAGE._file_stamps()
    return stamps if stamps == _PACKAGE._STAMPS_AT_IMPORT else None
