"""What a run consists of, and the outcome of each part."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from attngen.base import checks
from attngen.base.errors import Error, InputError
from attngen.conformance.cases import CASES
from attngen.conformance.differential import CALLS_PER_DRAW, run_draw
from attngen.conformance.subject import SUBJECTS, Refused, Subject

RANDOM = "random"
DRAWS_PER_FAMILY = 10


@dataclass(frozen=True)
class Task:
    subject: str
    case: str
    """A fixed case's name, or random/SEED."""

    @property
    def seed(self) -> int | None:
        return _seed_in(self.case)

    @property
    def cases(self) -> int:
        return 1 if self.seed is None else CALLS_PER_DRAW

    @property
    def command(self) -> str:
        """Runs this task alone."""
        subject = SUBJECTS[self.subject]
        family = f" --family {subject.family.name}" if subject.family else ""
        return f"attngen verify --all --target {subject.target}{family} --only {self.case}"

    def run(self) -> None:
        if self.seed is None:
            CASES[self.case].run(SUBJECTS[self.subject])
        else:
            run_draw(SUBJECTS[self.subject], self.seed)


@dataclass(frozen=True)
class Outcome:
    task: Task
    status: str
    """"passed", "failed", or "refused" if the family leaves the case to another."""
    message: str = ""


def attempt(task: Task) -> Outcome:
    try:
        task.run()
    except Refused:
        return Outcome(task, "refused")
    except Exception as error:  # Whatever goes wrong belongs in the report.
        kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
        lines = [kind + str(error).strip(), *getattr(error, "__notes__", ())]
        return Outcome(task, "failed", "\n".join(lines))
    return Outcome(task, "passed")


def obstacle(subject: Subject) -> str | None:
    """Why `subject` cannot run on this machine."""
    try:
        subject.offered(subject.arch)
    except Error as error:
        return str(error)
    return None


def select(subjects: Sequence[Subject], only: Sequence[str], draws: int | None) -> list[Task]:
    """`only` holds names of cases, leading parts of names, or glob patterns. Empty means all."""
    patterns = [pattern.rstrip("/") for pattern in only] or ["*"]
    seeds = [seed for seed in map(_seed_in, patterns) if seed is not None]
    for pattern in patterns:
        if _seed_in(pattern) is None and not _matching([*CASES, RANDOM], [pattern]):
            groups = sorted({name.partition("/")[0] for name in CASES} | {RANDOM})
            hint = checks.nearest(pattern, [*groups, *CASES])
            raise InputError(
                f"No case matches {checks.shown(pattern)}.{hint} Groups: {', '.join(groups)}."
            )
    # One case's families are neighbours, so that a run cut short has seen something of each.
    fixed = [(s, name) for name in _matching(CASES, patterns) for s in subjects]
    tasks = [Task(s.name, name) for s, name in fixed if CASES[name].suits(s)]

    families = [subject for subject in subjects if subject.family]
    drawn = [(subject, seed) for seed in seeds for subject in families]
    if families and _matching([RANDOM], patterns):
        count = DRAWS_PER_FAMILY * len(families) if draws is None else draws
        drawn += [(families[n % len(families)], n // len(families)) for n in range(count)]
    return tasks + list(dict.fromkeys(Task(s.name, f"{RANDOM}/{seed}") for s, seed in drawn))


def _matching(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [
        name
        for name in names
        if any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}/*") for p in patterns)
    ]


def _seed_in(name: str) -> int | None:
    group, _, digits = name.partition("/")
    return int(digits) if group == RANDOM and digits.isdecimal() and len(digits) < 20 else None
