"""The slopes of FlexAttention functions at ties and corners, where learned tables often start."""

from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import attngen as ag
from attngen.expr.derivative import derivative
from attngen.expr.evaluate import evaluate
from attngen.expr.node import walk
from attngen.expr.numbers import as_numbers, as_table
from attngen.oracle.slopes import slopes_of
from attngen.spec import traced_functions
from attngen.torch import flex_attention, flex_spec
from tests.integration.dense_attention import qkv

ROWS = torch.tensor(list(product((-1.0, 0.0, 0.5, 1.0), repeat=4)))
# Each takes one row. Its first entries serve as an operand and its limits.
FUNCTIONS = {
    "relu": lambda x: x[0].relu(),
    "leaky_relu": lambda x: F.leaky_relu(x[0], 0.25),
    "elu": lambda x: F.elu(x[0], 0.5),
    "hardtanh": lambda x: F.hardtanh(x[0]) + F.hardtanh(x[1], 0, 0.5),
    "softplus": lambda x: F.softplus(x[0], 2, 1) + F.softplus(x[1] * 90, 1, 100),
    "abs": lambda x: x[0].abs() + x[1].sign(),
    "maximum": lambda x: torch.maximum(x[0], x[1]).maximum(x[2]),
    "minimum": lambda x: torch.min(x[0], x[1]),
    "clamp": lambda x: x[0].clamp(0, 1) + x[1].clip(0, 0) + x[2].clamp(1, 0),
    "clamp on one side": lambda x: x[0].clamp(min=0) + x[1].clamp(max=0),
    "clamp_min and clamp_max": lambda x: x[0].clamp_min(x[1]) + x[2].clamp_max(x[3]),
    "clamp to tensors": lambda x: x[0].clamp(x[1], x[2]),
    "clamp of an integer": lambda x: x[0].long().clamp(x[1], x[2]),
    "amax": lambda x: x.amax(),
    "amin": lambda x: x[:3].amin(0),
    "max and min": lambda x: x[:3].max() + 2 * x[1:].min(),
    "amax of amax": lambda x: x.view(2, 2).amax(1).amax(),
    "amax of repeats": lambda x: torch.stack([x[0], x[0], x[1], x[2].relu()]).amax(),
    "prod": lambda x: x.prod(),
    "remainders": lambda x: x[0].fmod(x[1] - 2) + x[2] % (x[3] + 2),
    "pow": lambda x: x[0].abs() ** (x[1] + 2),
    **{
        f"norm {p}": lambda x, p=p: torch.linalg.vector_norm(x[:3], p)
        for p in (0.5, 1, 2, 3, -1, torch.inf, -torch.inf)
    },
    "embedding": lambda x: F.embedding((x[0] > 0).long(), x.view(2, 2), padding_idx=-1).sum(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_slopes_are_torchs(name):
    function, rows = FUNCTIONS[name], ROWS.double().requires_grad_()
    values = torch.stack([function(row) for row in rows])
    (wanted,) = torch.autograd.grad(values.sum(), rows)
    spec, tables = flex_spec(lambda score, b, h, q_idx, kv_idx: function(ROWS[kv_idx]), head_dim=4)
    traced = traced_functions(ag.Spec.from_json(spec.to_json()))["score_mod"]
    keys, tables = np.arange(len(ROWS)), dict.fromkeys(tables, as_table(ROWS.numpy()))

    def at_each_row(node):
        return np.broadcast_to(evaluate(node, {"kv_idx": keys}, tables), keys.shape)

    np.testing.assert_allclose(at_each_row(traced.node), values.detach(), atol=1e-6)
    by_compiler, by_oracle = np.zeros((2, *ROWS.shape))
    for lookup in (x for x in walk(traced.node) if x.op == "lookup"):
        slope = at_each_row(derivative(traced.node, lookup))
        np.add.at(by_compiler, tuple(map(at_each_row, lookup.args)), slope)
    arguments = list(map(as_numbers, (0.0, 0, 0, 0, keys)))
    for _, places, slope in slopes_of(traced, arguments, tables, dict.fromkeys(tables, (256, 4)))[
        1
    ]:
        np.add.at(by_oracle.reshape(-1), places, slope)
    np.testing.assert_allclose(by_compiler, wanted, atol=1e-6)
    np.testing.assert_allclose(by_oracle, wanted, atol=1e-6)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_tables_that_start_at_zero_learn_as_in_torch(torch_device, is_compiled):
    def bias(table, h, kv_idx):
        row = table[h, kv_idx]
        return row[..., 0].relu() + row[..., 1].clamp(0, 1) + row[..., 2:].amax(-1)

    def layer(q, k, v, table):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + bias(table, h, j))

    q, k, v = qkv(torch_device, 8)
    table = torch.zeros(2, 8, 5, device=torch_device, requires_grad=True)
    if is_compiled:
        layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.enable_grad():
        dense = bias(table, slice(None), slice(None))[:, None]
        outs = layer(q, k, v, table), (q @ k.mT / 4 + dense).softmax(-1) @ v
        found, wanted = (torch.autograd.grad(out.square().sum(), table)[0] for out in outs)
    assert wanted[..., 1:].all()
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def test_slopes_leave_the_forward_kernel_and_the_size_limit_alone():
    table = torch.zeros(8, 512)

    def source(function):
        spec, _ = flex_spec(lambda score, b, h, i, j: function(score * table[h, 0]), head_dim=4)
        return ag.emit(spec).source.partition("\n\n")[2]

    assert source(torch.relu) == source(lambda x: x.maximum(torch.tensor(0.0)))
    spec, _ = flex_spec(lambda score, b, h, i, j: (table[i] * table[j]).amax(), head_dim=4)
    assert ag.Spec.from_json(spec.to_json()) == spec


def test_an_embedding_that_scales_its_gradients_is_refused():
    table = torch.zeros(8, 1, requires_grad=True)

    def score_mod(score, b, h, q_idx, kv_idx):
        return score + F.embedding(kv_idx, table, scale_grad_by_freq=True)[0]

    with pytest.raises(ag.UnsupportedError, match="scale_grad_by_freq"):
        flex_attention(*qkv("cpu", 8), score_mod)
