"""From a Spec to a Program. Needs no device."""
