"""What PyTorch's attention functions do to query, key and value before they compute."""

import torch

from attngen.base.errors import InputError, UnsupportedError
from attngen.torch.ops import Tensor

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def checked(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The three tensors, in autocast's type where that is on."""
    is_plain = type(query) is type(key) is type(value) is torch.Tensor
    is_plain = is_plain and not (query.is_nested or key.is_nested or value.is_nested)
    for name, x in () if is_plain else (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, torch.Tensor):
            raise InputError(f"{name} must be a tensor; found {type(x).__name__}.")
        if x.is_nested:
            raise UnsupportedError(
                f"{name} is a nested tensor. Give its values and offsets to attngen.attention, "
                "as packed sequences."
            )
    # attngen itself refuses two GPUs, and comparing devices takes longer.
    is_cuda = query.is_cuda and key.is_cuda and value.is_cuda
    if not (is_cuda or query.device == key.device == value.device):
        raise InputError(
            f"query, key and value must be on one device; found {query.device}, {key.device} and "
            f"{value.device}."
        )
    kind = "cuda" if is_cuda else "cpu"
    if torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
        query, key, value = [x.to(dtype) if x.dtype in _DTYPES else x for x in (query, key, value)]
    return query, key, value


def lies_by_token(query: Tensor) -> bool:
    """Whether a token's heads are neighbours in memory. The output follows, as PyTorch's does."""
    _, head_stride, token_stride, _ = query.stride()
    # One token lies alike either way, and then needs no transposing.
    return bool(0 < head_stride < token_stride and query.shape[2] != 1)
