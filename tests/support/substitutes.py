"""Kernels that run another program than their own."""

from attngen.dispatch import loading
from attngen.runtime.launch import Launcher


def substitute(monkeypatch, program_for):
    """Until the test ends, `program_for(spec, schedule)` is loaded, and never from a cache."""

    def load(build, site, *, spec, wanted):
        return Launcher(program_for(spec, wanted), site.device)

    monkeypatch.setattr(loading, "load", load)
    monkeypatch.setattr(loading, "load_together", _UNCACHED)


_UNCACHED = loading.load_together.__wrapped__
