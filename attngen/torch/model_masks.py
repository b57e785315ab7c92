"""The mask function for transformers. It describes a mask, where theirs build a dense one."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import masking_utils

from attngen.base.errors import InputError
from attngen.torch import model_positions
from attngen.torch.functions import Mod, traced
from attngen.torch.ops import Tensor, keywords_of


class ModelMask:
    """Made once in a forward pass, and given to each layer in place of a [b, 1, q, kv] tensor.

    A model that computes with its mask gets the additive tensor of eager attention, built then.
    It may write to that tensor, so the layers take it from then on.
    """

    ndim = 4

    def __init__(self, recipe: dict[str, Any]) -> None:
        """`recipe` holds the arguments of transformers' own mask functions."""
        self._recipe, self._dense = recipe, None
        self.shape = (recipe["batch_size"], 1, recipe["q_length"], recipe["kv_length"])
        self.dtype, self.device = recipe["dtype"], recipe["device"]
        self.options: dict[str, Any] = {}
        """Keywords of `attend`."""
        self.mask_mod: Mod | None = None
        """`options` hold its trace, except under torch.compile. A moved mask has only that."""
        self.chunk: int | None = None
        """The size of a chunk, where the mask is causal in chunks and no more."""
        self.has_padding = recipe["attention_mask"] is not None
        self._keywords: dict[str, Any] | None = None
        self.positions: Tensor | None = None
        """The `position_ids` that the model gave to its mask builder."""
        self.documents: dict[Any, Any] = {}

    def describes(self, q: Tensor, k: Tensor) -> bool:
        if self._dense is not None:
            return False
        if not self.options and self.mask_mod is None:
            return True
        batch, _, q_len, kv_len = self.shape
        return bool(batch == q.shape[0] and q_len == q.shape[2] and kv_len == k.shape[2])

    def serves(self, q: Tensor, k: Tensor) -> bool:
        """Whether `keywords` are all that a layer with these needs."""
        (batch, _, q_len, _), (kv_batch, _, kv_len, _) = q.shape, k.shape
        is_traced = self.mask_mod is None or "functions" in self.options
        fits = self.shape == (batch, 1, q_len, kv_len) and batch == kv_batch
        return fits and is_traced and self._dense is None

    def keywords(self) -> dict[str, Any]:
        """`options` as attngen takes them, worked out once for all the layers."""
        if self._keywords is None:
            self._keywords = keywords_of(**self.options)
        return self._keywords

    def traced(self) -> tuple[Mod | None, dict[str, Any]]:
        """A function and keywords, for `attend_with`."""
        return None if "functions" in self.options else self.mask_mod, self.options

    def untraced(self) -> tuple[Mod | None, dict[str, Any]]:
        """A function and keywords, for `attend_within`."""
        options = {k: v for k, v in self.options.items() if k not in ("functions", "tables")}
        if self.chunk is not None:
            return None, options | {"causal": True, "chunk": self.chunk}
        if self.mask_mod is None and "functions" in self.options:
            return None, {"mask": self.dense() == 0}
        return self.mask_mod, options

    def dense(self) -> Tensor:
        if self._dense is None:
            self._dense = masking_utils.eager_mask(**self._recipe).to(self.device)
        return self._dense

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Hooks that spread a model over devices call this on every argument of a layer."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        is_untraced = self.mask_mod is not None and "functions" not in self.options
        if target.dtype != self.dtype or is_untraced or self._dense is not None:
            return self.dense().to(*args, **kwargs)
        if target.device == self.device:
            return self
        moved = ModelMask(self._recipe)
        moved.device, moved.chunk, moved.positions = target.device, self.chunk, self.positions
        moved.options = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda x: x.to(target.device), self.options
        )
        return moved

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"attngen's attention mask has no attribute {name!r}")
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = torch.utils._pytree.tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return func(*args, **kwargs)


def _on_dense(name: str) -> Callable[..., Any]:
    return lambda self, *operands: getattr(self.dense(), name)(*operands)


for _name in "getitem setitem add radd sub rsub mul rmul truediv neg lt le gt ge eq ne".split():  # noqa: SIM905
    setattr(ModelMask, f"__{_name}__", _on_dense(f"__{_name}__"))


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Mod = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    dtype: Any = torch.float32,
    use_vmap: bool = False,
    device: Any = "cpu",
    local_size: int | None = None,
    config: Any = None,
    **unused: Any,
) -> Any:
    """Row `i` sees key `j` if it is no padding and `mask_function` shows it at those offsets.

    It is never None, which would leave the meaning to each layer's `is_causal`.
    """
    positions = model_positions.take()
    if isinstance(attention_mask, ModelMask):
        # `generate` made it for a static cache, and the model asks again.
        return attention_mask
    if isinstance(q_offset, torch.Tensor):
        # A static cache advances its own tensor in the first layer.
        q_offset = q_offset.to(torch.int32, copy=True)
    device = torch.device(device)
    mask = ModelMask(
        dict(batch_size=batch_size, q_length=q_length, kv_length=kv_length, q_offset=q_offset)
        | dict(kv_offset=kv_offset, mask_function=mask_function, attention_mask=attention_mask)
        | dict(dtype=dtype, use_vmap=use_vmap, device=device)
    )
    options, function, mask.positions = mask.options, None, positions
    shift = q_offset if isinstance(kv_offset, int) and kv_offset == 0 else q_offset - kv_offset
    is_causal = mask_function is masking_utils.causal_mask_function
    if mask_function is not masking_utils.bidirectional_mask_function:
        options.update(_alignment(shift, mask.shape, device))
        if is_causal:
            options["causal"] = True
        else:
            function = _shifted(mask_function, kv_offset, device)

    if attention_mask is not None:
        if 1 < (rows := attention_mask.shape[0]) < batch_size:
            raise InputError(f"attention_mask has {rows} rows for a batch of {batch_size}.")
        padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        if kv_offset or padding.shape[1] != kv_length:
            padding = padding[:, kv_offset : kv_offset + kv_length]
        knows_last = is_causal and not isinstance(shift, torch.Tensor)
        reach = shift + q_length if knows_last else kv_length
        shown = padding.cpu().numpy() if may_read_back(padding) else None
        if shown is not None and shown.all():
            pass  # Tokenizers give a mask even where nothing is padding.
        elif shown is None or (spans := _spans(shown)) is None:
            options["mask"] = padding[:, None, None, :]
        elif spans[:, 0].any() or (spans[:, 1] < min(reach, kv_length)).any():
            # One row may stand for every sequence.
            spans = np.resize(spans, (batch_size, 2))
            function = _within(torch.from_numpy(spans).to(device), function)
    elif not use_vmap and local_size == getattr(config, "attention_chunk_size", None):
        mask.chunk = local_size

    if function is None:
        return mask
    mask.mask_mod = function
    if torch.compiler.is_dynamo_compiling():
        return mask
    # A model's own function may use any operation, and then the dense mask is the way to honour it.
    with contextlib.suppress(InputError):
        options["functions"], options["tables"] = traced(function, None, device)
        return mask
    return mask.dense()


def _alignment(shift: Any, shape: tuple[int, int, int, int], device: Any) -> dict[str, Any]:
    """Keywords that stand the first query `shift` keys from the first key."""
    batch, _, q_len, kv_len = shape
    if isinstance(shift, torch.Tensor):
        return {"q_offset": shift.expand(batch).contiguous()}
    if shift == kv_len - q_len:
        return {"from_end": True}
    if shift == 0:
        return {"from_end": False}
    return {"q_offset": torch.full((batch,), shift, dtype=torch.int32, device=device)}


def _shifted(function: Mod, kv_offset: Any, device: Any) -> Mod:
    """Kernels count from the first key that the cache still holds, and `function` from token 0."""
    if kv_offset == 0:
        return function
    first = torch.full((), kv_offset, dtype=torch.int32, device=device)
    return lambda b, h, q_idx, kv_idx: function(b, h, q_idx + first, kv_idx + first)


def _within(spans: Tensor, function: Mod | None) -> Mod:
    """Limits on the key let a kernel jump over padding, with no pass to look for it."""

    def unpadded(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        shown = (kv_idx >= spans[b, 0]) & (kv_idx < spans[b, 1])
        return shown if function is None else shown & function(b, h, q_idx, kv_idx)

    return unpadded


def may_read_back(padding: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    if type(padding) is not torch.Tensor or padding.is_meta or not padding.numel():
        return False
    return not (padding.is_cuda and torch.cuda.is_current_stream_capturing())


def _spans(padding: Any) -> Any:
    """Where each sequence's tokens start and end, as [batch, 2]. None if some have a gap."""
    shown = padding != 0
    starts, counts = shown.argmax(1), shown.sum(1)
    ends = np.where(counts, shown.shape[1] - shown[:, ::-1].argmax(1), 0)
    return np.stack([starts, ends], 1).astype(np.int32) if (ends - starts == counts).all() else None
