"""The specs that several suites run over."""

from attngen.conformance.specs import *  # noqa: F403
