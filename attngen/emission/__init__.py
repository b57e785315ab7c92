"""From a description to a Program. Nothing here needs a device."""

from attngen.emission.attention import build_program

__all__ = ["build_program"]
