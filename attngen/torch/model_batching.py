"""Makes the continuous batching of transformers accept attngen, and leave its cache ungathered.

It tells the implementations that it serves by their names, and has no hook for another.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from transformers.generation import continuous_batching

from attngen.torch import model_pages


def admit(name: str) -> None:
    """Does nothing where transformers has laid these out otherwise."""
    setup = getattr(continuous_batching, "initialization", None)
    manager = continuous_batching.ContinuousBatchingManager
    cache = continuous_batching.PagedAttentionCache
    hooks: list[tuple[Any, str, Callable[..., Any]]] = [
        (manager, "switch_to_cb_friendly_attn", _keep_attention),
        (setup, "is_flash_attention_requested", _needs_no_mask),
        (setup, "ensure_block_table_is_available", _keep_block_table),
        (cache, "update", _update),
    ]
    if not hasattr(continuous_batching, "cache_allocators") or not all(
        hasattr(owner, attribute) for owner, attribute, _ in hooks
    ):
        return
    for owner, attribute, hook in hooks:
        if not hasattr(original := getattr(owner, attribute), "attngen_hook"):
            setattr(owner, attribute, _replacement(original, partial(hook, name, original)))
    cache.update = torch.compiler.disable(cache.update)


def _replacement(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original, updated=())
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return hook(*args, **kwargs)

    replacement.attngen_hook = hook  # type: ignore[attr-defined]
    return replacement


def _keep_attention(
    name: str, switch: Any, manager: Any, model: Any, *args: Any, **kw: Any
) -> None:
    if model.config._attn_implementation != name:
        switch(manager, model, *args, **kw)


def _needs_no_mask(name: str, is_flash: Any, config: Any, *args: Any, **kw: Any) -> bool:
    """That turns CUDA graphs and asynchronous batches on by default."""
    return bool(config._attn_implementation == name or is_flash(config, *args, **kw))


def _keep_block_table(
    name: str, ensure: Any, config: Any, settings: Any, *args: Any, **kw: Any
) -> None:
    """A cache with a kind of layer that has no block table never uses one, whatever this says."""
    if config._attn_implementation != name:
        ensure(config, settings, *args, **kw)


def _update(
    name: str,
    update: Any,
    cache: Any,
    key_states: Any,
    value_states: Any,
    layer_idx: int,
    kwargs: dict[str, Any],
) -> Any:
    gather = partial(update, cache, key_states, value_states, layer_idx, kwargs)
    if cache.config._attn_implementation != name:
        return gather()
    allocator = cache.layer_to_allocator[layer_idx]
    return model_pages.write(allocator, key_states, value_states, layer_idx, kwargs, gather)
