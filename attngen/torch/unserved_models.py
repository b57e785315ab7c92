"""Tells the user of a model whose layers never ask transformers for an attention function."""

import sys
from functools import partial, wraps
from typing import Any, NoReturn

import torch
import transformers

from attngen.base.errors import UnsupportedError

_check = transformers.PreTrainedModel.get_correct_attn_implementation
_logger = transformers.utils.logging.get_logger("transformers.attngen")


def watch_for(name: str) -> None:
    """transformers accepts a registered name for any model, and offers no hook but this method."""

    @wraps(_check)
    def checked(model: Any, *args: Any, **kwargs: Any) -> Any:
        if (chosen := _check(model, *args, **kwargs)) == name:
            _tell(model, name)
        return chosen

    setattr(transformers.PreTrainedModel, _check.__name__, checked)


def _tell(model: Any, name: str) -> None:
    homes = {
        kind.__module__
        for kind in type(model).__mro__
        if transformers.PreTrainedModel in kind.__mro__[1:] and kind.__module__ in sys.modules
    }
    defined = [item for home in homes for item in vars(sys.modules[home]).items()]
    label = model.config.model_type or type(model).__name__
    # Older models look the name up in a table of their own classes.
    tables = [x for key, x in defined if key.endswith("_ATTENTION_CLASSES") and isinstance(x, dict)]
    for table in tables:
        table[name] = partial(_refuse, label, name)
    has_own_layers = any(
        "Attention" in key and issubclass(x, torch.nn.Module) and x.__module__ in homes
        for key, x in defined
        if isinstance(x, type)
    )
    if has_own_layers and not tables and "ALL_ATTENTION_FUNCTIONS" not in dict(defined):
        _logger.warning_once(
            f'attn_implementation="{name}" has no effect on the attention layers of {label}: they '
            "do not use the attention interface of transformers, and keep their own code."
        )


def _refuse(label: str, name: str, /, *_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError(
        f"The attention layers of {label} do not use the attention interface of transformers, so "
        f'they cannot run on attn_implementation="{name}". Load the model with "eager".'
    )
