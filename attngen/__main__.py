"""The process of the `attngen` command."""

import atexit
import gc
import sys

from attngen.cli import main


def run() -> None:
    if sys.argv[1:2] == ["emit"]:
        # It is brief and makes little garbage. Looking for some took a fifth of its time.
        gc.disable()
        atexit.register(gc.freeze)
    main(prog_name="attngen")


if __name__ == "__main__":
    run()
