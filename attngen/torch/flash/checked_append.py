"""An append that happens only if the attention call after it will be accepted."""

from inspect import unwrap
from typing import Any

from attngen.api.append import append_kv
from attngen.api.attending import ATTENTION, ATTENTION_STATE
from attngen.api.compiling import compilable
from attngen.base.errors import InputError
from attngen.calls.append import read_append

_SHARED = ("layout", "page_table", "rope", "rope_tables")
_append = unwrap(append_kv)


@compilable
def checked_append(
    k_cache: Any,
    v_cache: Any,
    k_new: Any,
    v_new: Any,
    q: Any,
    held: Any,
    *,
    with_lse: bool,
    **keywords: Any,
) -> None:
    """`keywords` are those of the attention call, and `held` the lengths before the append.

    It is one operator under torch.compile, which could drop or move a check of its own.
    """
    given = dict(k_cache=k_cache, v_cache=v_cache, k_new=k_new, v_new=v_new, kv_lens=held)
    given |= {name: keywords[name] for name in _SHARED if name in keywords}
    attention = ATTENTION_STATE if with_lse else ATTENTION
    try:
        attention.check({"q": q, "k": k_cache, "v": v_cache, **keywords})
    except InputError:
        read_append(given, computes=False)  # Of a full cache, the append gives the better account.
        raise
    _append(**given)
