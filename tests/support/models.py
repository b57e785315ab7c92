"""What the tests of `attngen model` share."""

import json
import shlex

from attngen.calls.attention import read_call
from attngen.oracle.tolerance import expect
from tests.support.commands import attngen

GEMMA3_1B = dict(
    model_type="gemma3_text",
    num_hidden_layers=26,
    hidden_size=1152,
    num_attention_heads=4,
    num_key_value_heads=1,
    head_dim=256,
    query_pre_attn_scalar=256,
    sliding_window=512,
    sliding_window_pattern=6,
    rope_theta=1e6,
    rope_local_base_freq=1e4,
)


def write_model(folder, config, *flags, status=0):
    (folder / "config.json").write_text(json.dumps(config))
    words = ["model", "--config", folder / "config.json", "-o", folder, *flags]
    return attngen(shlex.join(map(str, words)), status)


def share_used(spec, out, q, k, v, *, tight, **options):
    """Of the tolerance, by one sequence's last tokens. Arrays are [tokens, heads, dim]."""
    call = read_call(q[None], k[None], v[None], "bshd", options)
    return expect(spec, call, tight=tight).share_used(out[None])
