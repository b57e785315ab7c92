"""The WGSL families."""
