"""Other libraries' words for what attngen has, and where their meanings differ.

They come from flash-attn, PyTorch, transformers, JAX, xformers and ONNX.
"""

_TRUE_IS_VISIBLE = (
    "True means visible, so invert a mask in which it means hidden, as nn.MultiheadAttention's "
    "does. An additive mask is a bias."
)
_ALIGNED = (
    "The last query stands at the last key, as in flash-attn. SDPA and JAX put the first query at "
    "the first key, as ONNX does with no cache: for that, set q_offset to 0."
)
_PACKED = "It goes with cu_seqlens_kv, and the layout bshd."
_ALIBI = (
    "Use attngen.variants.alibi, or a score_mod that subtracts slopes[h] * abs(q_idx - kv_idx) "
    "with your slopes as a table."
)
_DISTANCES = "It is a pair (left, right) of inclusive distances, with None for no limit, not -1."

# Their names, then our equivalent if there is one, then what else must be known.
_KEYS = (
    ("softmax_scale sm_scale scaling attn_scale attention_scale qk_scale", "scale", ""),
    ("is_causal", "causal", _ALIGNED),
    ("attn_mask", "mask", _TRUE_IS_VISIBLE),
    (
        "attention_mask", "mask",
        "It holds booleans, True where visible. A tokenizer's [batch, keys] mask becomes "
        "attention_mask[:, None, None, :] != 0, and an additive mask is a bias.",
    ),
    (
        "key_padding_mask src_key_padding_mask", "mask",
        "Here True means visible. For nn.MultiheadAttention's, where it means hidden, that is "
        "~key_padding_mask[:, None, None, :]. Padding at the end can be kv_lens instead.",
    ),
    ("attn_bias attention_bias position_bias", "bias", "It is an array, added to scaled scores."),
    ("block_mask", "mask_mod", "Give the function itself: hidden tiles are skipped anyway."),
    ("window_size local_window_size left_window_size right_window_size", "window", _DISTANCES),
    ("sliding_window", "window", "For the last W keys, the query's own included, it is (W-1, 0)."),
    (
        "attn_logit_softcapping logits_soft_cap logit_cap attn_logits_soft_cap", "softcap",
        "Leave it out for no cap.",
    ),
    ("s_aux learnable_sink attention_sinks", "sinks", ""),
    ("query_seq_lengths seqused_q", "q_lens", ""),
    (
        "key_value_seq_lengths seqused_k nonpad_kv_seqlen cache_seqlens context_lens", "kv_lens",
        "Attention's counts the queries' own keys, and append_kv's is the length before them.",
    ),
    ("cu_seqlens cu_seq_lens_q cu_seq_q", "cu_seqlens_q", _PACKED),
    ("cu_seqlens_k cu_seq_lens_k cu_seq_k", "cu_seqlens_kv", ""),
    ("block_table block_tables", "page_table", ""),
    ("indices topk_indices block_indices", "key_blocks", "It needs a block_size."),
    (
        "position_ids", "q_positions",
        "It is for RoPE only, and keys have kv_positions. It neither moves the causal edge nor "
        "separates documents.",
    ),
    (
        "rotary_cos rotary_sin cos_cache sin_cache cos sin position_embeddings", "rope_tables",
        "That is the pair (cos, sin), each [positions, dim / 2], and it needs a rope.",
    ),
    ("rotary_interleaved", "rope", "Its style is 'interleaved' for True, and 'half' for False."),
    ("rope_theta", "rope", "The number is its base."),
    ("num_key_value_groups", "q_heads_per_kv", ""),
    ("alibi_slopes alibi", None, _ALIBI),
    ("dropout_p dropout_rate attention_dropout p", "dropout", ""),
    (
        "enable_gqa q_num_heads kv_num_heads num_heads num_key_value_heads", None,
        "Heads are read off the arrays. A Spec's q_heads_per_kv says how they are grouped.",
    ),
    ("max_seqlen_q max_seqlen_k max_length_q max_length_k", None, "It is not needed."),
    (
        "return_lse return_softmax_lse return_residual return_aux", None,
        "attention_state and Kernel.state give the log-sum-exp, as does taking 'lse'.",
    ),
    (
        "return_attn_probs need_weights output_attentions", None,
        "The attention weights are never stored, so they cannot be returned.",
    ),
    (
        "past_key past_value past_key_value past_key_values", None,
        "Give the whole cache as k and v, with kv_lens. append_kv writes new tokens into it.",
    ),
    ("q_descale", None, "Queries have no 8-bit type. Widen q, and multiply scale by this."),
    ("k_descale", "k_scale", "It broadcasts against k, with 1 as its last axis."),
    ("v_descale", "v_scale", "It broadcasts against v, with 1 as its last axis."),
    ("kv_cache_dtype kv_data_type", "kv_dtype", ""),
    ("slot_mapping", None, "Slots follow from kv_lens and page_table."),
)  # fmt: skip
KEYS = {name: (ours, note) for names, ours, note in _KEYS for name in names.split()}
SPEC_ONLY = ("causal", "window", "softcap", "mask_mod", "rope", "q_heads_per_kv")

# By our value, its other spellings. None stands for real values that we lack.
_VALUES = {
    "float32": "fp32 f32",
    "float16": "fp16 f16 half",
    "bfloat16": "bf16",
    "bshd": "btnh nhd",
    "bhsd": "bnth hnd",
    "half": "neox gpt_neox rotate_half",
    "interleaved": "gptj",
    "wgsl": "webgpu",
    None: "bhds bsdh",
}
VALUES = {name: ours for ours, names in _VALUES.items() for name in names.split()}
