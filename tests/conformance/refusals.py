"""Which conformance cases each family leaves to another, found without its device.

After a change that is meant, `python -m tests.conformance.refusals` rewrites refusals.json.
"""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import attngen as ag
from attngen.conformance.cases import CASES
from attngen.conformance.subject import SUBJECTS, Refused, Subject
from attngen.program.arch import PRESETS, Arch

PINNED = Path(__file__).with_suffix(".json")
FAMILIES = [name for name, subject in SUBJECTS.items() if subject.family]


class Accepted(Exception):
    """The case has come to its first kernel."""


@dataclass(frozen=True)
class OnPaper(Subject):
    preset: Arch | None = None
    arch, is_software = None, True

    def offered(self, arch):
        return self.preset

    def placement(self, **knobs):
        raise Accepted

    def to_device(self, array):
        # Cases slice CUDA's rows as numpy would. Integers may be ones that the host refuses.
        if self.target == "cuda" and np.asarray(array).dtype.kind != "i":
            return array
        return ag.to_device(array, target="wgsl")


def limits_of(name):
    """On the least and the most capable of the presets that offer the family, and can run here."""
    subject = SUBJECTS[name]
    presets = sorted(
        (p for p in PRESETS.values() if p.target == subject.target and p.name != "apple-matrix"),
        key=lambda preset: preset.shared_bytes,
    )
    able = [preset for preset in presets if set(subject.needs) <= set(preset.features)]
    subjects = [OnPaper(subject.target, subject.family, p) for p in {able[0], able[-1]}]
    # Cases fall back to float16, and to a larger head, where a family takes no other.
    types = {s.spec(dtype=wanted).dtype for s in subjects for wanted in (s.dtype, "bfloat16")}
    return {
        "dtypes": sorted(types),
        "head_dim": max(s.head_dim for s in subjects),
        "refuses": sorted({case for s in subjects for case in refused_by(s)}),
    }


def refused_by(subject):
    for case in CASES.values():
        try:
            with contextlib.suppress(Accepted):
                if case.suits(subject):
                    case.run(subject)
        except Refused:
            yield case.name


if __name__ == "__main__":
    PINNED.write_text(json.dumps({name: limits_of(name) for name in FAMILIES}, indent=2) + "\n")
