"""Specs from the config.json of a published model. docs/models.md lists the families."""

from attngen.spec.configs.layers import LayerKind, from_config, layer_kinds

__all__ = ["LayerKind", "from_config", "layer_kinds"]
