"""The keywords of a call, for type checkers and editors. docs/api.md gives their meaning."""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from attngen.program.arch import ArchChoice
from attngen.program.schedule import Schedule
from attngen.spec.plain_fields import Window
from attngen.spec.rope import Rope


class CallOptions(TypedDict, total=False):
    """What may change from one call of a kernel to the next."""

    scale: float | None
    q_lens: Any
    kv_lens: Any
    q_offset: Any
    mask: Any
    bias: Any
    sinks: Any
    inputs: Mapping[str, Any] | None
    cu_seqlens_q: Any
    cu_seqlens_kv: Any
    q_positions: Any
    kv_positions: Any
    rope_tables: tuple[Any, Any] | None
    page_table: Any
    seed: Any
    key_blocks: Any
    out: Any
    k_scale: Any
    v_scale: Any


class AttentionOptions(CallOptions, total=False):
    layout: str | None
    causal: bool | None
    window: Window | None
    softcap: float | None
    mask_mod: Callable[..., Any] | None
    score_mod: Callable[..., Any] | None
    rope: Rope | None
    dropout: float | None
    block_size: tuple[int, int] | None
    target: str | None
    arch: ArchChoice
    schedule: Schedule | None
    kv_dtype: Any
    v_head_dim: int | None
    batch_invariant: bool | None
