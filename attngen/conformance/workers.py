"""Runs tasks in processes of their own, so that a crash or a hang is one failure among others."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import wait
from typing import Any
from unittest.mock import patch

from attngen.conformance.tasks import Outcome, Task, attempt

# The slowest case takes about a minute on a CPU driver.
_PATIENCE_SECONDS = 900.0

Attempt = Callable[[Task], Outcome]


class _Worker:
    def __init__(self, work: Attempt, environment: Mapping[str, str]) -> None:
        # A forked process could not use the drivers that its parent has opened.
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, work), daemon=True)
        # numpy reads its thread count on import, before a new process runs any of our code.
        with patch.dict(os.environ, environment):
            self._process.start()
        far_end.close()

    def begin(self, task: Task) -> None:
        self._task, self.began = task, time.monotonic()
        # If the process has died, `outcome` says so.
        with contextlib.suppress(OSError):
            self.pipe.send(task)

    def outcome(self) -> Outcome:
        try:
            if self.pipe.poll():
                outcome: Outcome = self.pipe.recv()
                return outcome
            problem = f"no answer after {time.monotonic() - self.began:.0f} s"
        except (EOFError, OSError):
            self._process.join(10)
            problem = f"the process died, with exit code {self._process.exitcode}"
        return Outcome(self._task, "failed", problem)

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


def run_tasks(
    tasks: Sequence[Task], jobs: int, work: Attempt = attempt, patience: float = _PATIENCE_SECONDS
) -> Iterator[Outcome]:
    """The outcomes, as they come."""
    waiting, workers = deque(tasks), list[_Worker]()
    # An empty cache keeps tuning results out of the run, and its kernels out of the user's cache.
    with tempfile.TemporaryDirectory(prefix="attngen-", ignore_cleanup_errors=True) as cache:
        environment = dict(ATTNGEN_CACHE_DIR=cache, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        try:
            while waiting or workers:
                while waiting and len(workers) < jobs:
                    workers.append(_Worker(work, environment))
                    workers[-1].begin(waiting.popleft())
                oldest = min(workers, key=lambda worker: worker.began)
                ready = wait([w.pipe for w in workers], oldest.began + patience - time.monotonic())
                worker = min(
                    (w for w in workers if w.pipe in ready), key=lambda w: w.began, default=oldest
                )
                outcome = worker.outcome()
                # A failure may leave the device unusable for the rest of its process.
                if waiting and outcome.status != "failed":
                    worker.begin(waiting.popleft())
                else:
                    workers.remove(worker)
                    worker.stop()
                yield outcome
        finally:
            for worker in workers:
                worker.stop()


def _serve(pipe: Any, work: Attempt) -> None:
    # Ctrl-C is the parent's to handle, and stdout is for its report.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            pipe.send(work(pipe.recv()))
