"""From a Spec to a Program. Nothing here needs a device."""

from attngen.arch import Arch
from attngen.emission.header import header_lines
from attngen.emission.manifest import build_manifest
from attngen.emission.rendering import render
from attngen.emission.variant_code import variant_code
from attngen.families import choose, schedule_of
from attngen.program import Program
from attngen.schedule import Schedule
from attngen.spec import Spec


def build_program(spec: Spec, arch: Arch, wanted: Schedule) -> Program:
    family, plan = choose(spec, arch, wanted)
    manifest = build_manifest(spec, arch, plan, schedule_of(family, plan))
    source = render(
        family.template,
        header=header_lines(spec, arch, family, manifest),
        plan=plan,
        variant=variant_code(spec, plan, arch.target),
        manifest=manifest,
    )
    return Program(source, manifest)
