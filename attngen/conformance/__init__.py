"""The conformance suite: fixed cases and random draws, on each family that a device offers.

It is in the package so that `attngen verify --all` needs nothing else. None of it is public.
"""
