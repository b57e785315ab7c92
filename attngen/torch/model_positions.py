"""Carries `position_ids` to the mask, for the models that keep them from their attention.

Such a model still gives them to transformers' mask builders. Those prepare their arguments in one
function and then call ours, but hand the positions on only where there is no cache.
"""

import inspect
import threading
from functools import wraps
from typing import Any

import torch
from transformers import masking_utils

_PREPARE = "_preprocess_mask_arguments"
_running = threading.local()
# Dynamo follows a plain dictionary, and compiles on one thread at a time.
_compiling: dict[str, Any] = {}


def watch_for(name: str) -> None:
    """Does nothing where transformers has laid this out otherwise."""
    prepare = getattr(masking_utils, _PREPARE, None)
    if prepare is None or hasattr(prepare, "attngen_hook"):
        return
    parameters = tuple(inspect.signature(prepare).parameters)

    @wraps(prepare, updated=())
    def noting(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(parameters, args)) | kwargs  # noqa: B905
        prepared = prepare(*args, **kwargs)
        # Its first result says that no mask will be built.
        if given["config"]._attn_implementation == name and not prepared[0]:
            _notes()["positions"] = given.get("position_ids")
        return prepared

    noting.attngen_hook = True  # type: ignore[attr-defined]
    setattr(masking_utils, _PREPARE, noting)


def take() -> Any:
    """Those of the mask that is being built, or None."""
    return _notes().pop("positions", None)


def _notes() -> dict[str, Any]:
    return _compiling if torch.compiler.is_dynamo_compiling() else vars(_running)
