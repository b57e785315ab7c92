"""Seeded random mask and score functions."""

from attngen.conformance.random_functions import *  # noqa: F403
