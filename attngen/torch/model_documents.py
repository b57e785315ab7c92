"""Documents that a batch of transformers packs into one row, and that must not see each other."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from attngen.base.errors import InputError, UnsupportedError
from attngen.torch.attending import attend_with
from attngen.torch.functions import Mod
from attngen.torch.model_masks import ModelMask, may_read_back
from attngen.torch.ops import Tensor


class Documents(NamedTuple):
    """Where each starts among the tokens of all rows. The last entry is the number of tokens."""

    q_starts: Tensor
    kv_starts: Tensor
    is_padded: bool = False
    """Whether there is an entry for every token, since they could not be counted."""


def documents_of(q: Tensor, k: Tensor, mask: Any, keywords: Mapping[str, Any]) -> Documents | None:
    """They are found once in a forward pass, and kept with its mask."""
    offsets = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    is_told = offsets[0] is not None or offsets[1] is not None
    if not is_told and (q.shape[2] < 2 or q.shape[0] > 1):
        return None
    is_described = isinstance(mask, ModelMask)
    if (positions := keywords.get("position_ids")) is None and is_described:
        positions = mask.positions
    sources = offsets if is_told else [keywords.get("seq_idx"), positions]
    is_kept = is_described and not torch.compiler.is_compiling()
    if is_kept and (key := (*map(id, sources), q.shape[2], k.shape[2])) in mask.documents:
        return mask.documents[key][0]  # type: ignore[no-any-return]
    if is_told:
        if offsets[0] is None or offsets[1] is None:
            raise InputError("Pass both cu_seq_lens_q and cu_seq_lens_k; found one.")
        found: Documents | None = Documents(_to_the_end(offsets[0], q), _to_the_end(offsets[1], k))
    else:
        # As in transformers, positions say nothing where the caller has given a mask.
        found = _implied(q, k, *sources) if is_described and not mask.has_padding else None
    if found is not None and mask is not None and q.shape[2] != k.shape[2]:
        raise UnsupportedError(
            f"The batch packs several documents, and this layer has {k.shape[2]} keys for its "
            f"{q.shape[2]} queries, as with a static cache or one that holds tokens. Pass "
            "use_cache=False, or give each document a row and an attention_mask."
        )
    if is_kept:
        mask.documents[key] = found, sources  # Held, so that no other tensor takes an id.
    return found


def _to_the_end(offsets: Tensor, x: Tensor) -> Tensor:
    """Padding after the last document becomes one more."""
    offsets = torch.as_tensor(offsets).to(x.device, torch.int32)
    return torch.cat([offsets, offsets.new_full((1,), x.shape[0] * x.shape[2])])


def _implied(q: Tensor, k: Tensor, seq_idx: Any, positions: Any) -> Documents | None:
    length, marks = q.shape[2], positions if seq_idx is None else seq_idx
    if not isinstance(marks, torch.Tensor) or marks.shape != (1, length):
        return None
    marks, has_cache = marks[0].to(q.device), length != k.shape[2]
    if seq_idx is not None:
        is_start = marks[1:] != marks[:-1]
    else:
        # Not every model counts from 0. After a cache, tokens may share any later position.
        is_start = marks[1:] == (0 if has_cache else marks.min())
    later = torch.arange(1, length, dtype=torch.int32, device=q.device)
    if is_read := may_read_back(marks):
        later = later[is_start]
        if not len(later):
            return None
    elif has_cache:
        return None
    else:
        later = torch.where(is_start, later, length).sort().values
    starts = _to_the_end(torch.cat([later.new_zeros(1), later]), q)
    return Documents(starts, starts, not is_read)


def attend_within(
    documents: Documents,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    function: Mod | None,
    *,
    has_lists: bool,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """`function` and arrays in `options` count tokens from the start of a row.

    If it `has_lists` of blocks, kernels must count the keys that way too.
    """
    q_starts, starts, is_padded = documents
    chunk = options.pop("chunk", None)
    has_arrays = options.get("mask") is not None or options.get("bias") is not None
    if q.shape[0] == 1 and not (is_padded or has_arrays or has_lists):
        # The packed kernel counts from the start of a document, which it calls `b`.
        def in_row(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
            if function is None:
                return q_idx // chunk == kv_idx // chunk
            return function(torch.zeros_like(b), h, q_idx + starts[b], kv_idx + starts[b])

        options |= {"from_end": True, "q_offset": None, "q_starts": q_starts, "kv_starts": starts}
        return attend_with(q, k, v, None if function is chunk is None else in_row, None, **options)

    q_ids, kv_ids = _numbered(q_starts, q), _numbered(starts, k)
    length = k.shape[2]

    def in_document(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        shown = q_ids[b, q_idx] == kv_ids[b, kv_idx]
        if chunk is not None:
            first = starts[q_ids[b, q_idx]] - b * length
            shown = shown & ((q_idx - first) // chunk == (kv_idx - first) // chunk)
        return shown if function is None else shown & function(b, h, q_idx, kv_idx)

    return attend_with(q, k, v, in_document, None, **options)


def _numbered(starts: Tensor, x: Tensor) -> Tensor:
    """Each token's document, as [batch, length]."""
    # Not by torch.bucketize, which Inductor gets wrong on a GPU for boundaries that are a slice.
    tokens, later = x.shape[0] * x.shape[2], starts[1:]
    counts = starts.new_zeros(tokens + 1).index_add(
        0, later.clamp(0, tokens), torch.ones_like(later)
    )
    return counts[:tokens].cumsum(0, dtype=torch.int32).view(x.shape[0], -1)
