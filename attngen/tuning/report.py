"""What the tuner shows on stderr."""

import contextlib
import time
from collections.abc import Callable, Iterator

from attngen.program.schedule import chosen_fields
from attngen.tuning.search import Trial

_ROWS = 12


@contextlib.contextmanager
def progress(budget: float) -> Iterator[Callable[[str], None]]:
    from rich import console  # noqa: PLC0415

    start = time.monotonic()
    with console.Console(stderr=True).status("preparing inputs") as status:
        yield lambda text: status.update(f"{text}, {time.monotonic() - start:.0f} of {budget:g} s")


def print_table(trials: list[Trial], default: Trial, best: Trial) -> None:
    from rich import box, console, table, text  # noqa: PLC0415

    timed = sorted((t for t in trials if not t.rejection), key=lambda t: (t is not best, t.seconds))
    wrong = [t for t in trials if t.rejection and t.is_checked]
    shown = [t for rank, t in enumerate(timed) if rank < _ROWS or t is default] + wrong
    names = [n for n in vars(best.schedule) if any(n in chosen_fields(t.schedule) for t in shown)]
    names = [name for name in names if name != "decode"]
    listing = table.Table(*names, "ms", "gain", "", box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for trial in shown:
        roles = [role for role, holder in (("best", best), ("default", default)) if trial is holder]
        cells = [str(getattr(trial.schedule, name) or "") for name in names]
        cells += [f"{trial.seconds * 1e3:.4g}", f"{default.seconds / trial.seconds:.2f}x"]
        listing.add_row(*map(text.Text, [*cells, trial.rejection or ", ".join(roles)]))
    stderr = console.Console(stderr=True, highlight=False)
    stderr.print(listing)
    pruned = len(trials) - len(timed) - len(wrong)
    stderr.print(f"{len(timed)} timed, {len(wrong)} wrong, {pruned} ruled out")
