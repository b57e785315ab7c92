"""Host code that launches emitted programs with no Python: JavaScript, its test page, and C++."""
