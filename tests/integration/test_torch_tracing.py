"""Traced torch operations, evaluated by numpy, against torch itself. No kernel runs here."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import or_masks

import attngen as ag
from attngen.base.arrays import narrowed
from attngen.expr.evaluate import evaluate
from attngen.torch import flex_spec, functions
from attngen.torch.elementwise import ELEMENTWISE
from attngen.torch.tracing import Tracer
from tests.integration.dense_attention import over_pairs

torch.manual_seed(0)
SCORES = torch.randn(2, 3, 9, 11) * 3
ROWS, GRID, IDS = torch.randn(11, 4), torch.randn(3, 5, 4), torch.randint(-5, 5, (11, 3))
ONE, LINEAR, EMBEDDING = torch.tensor(0.75), torch.nn.Linear(4, 2), torch.nn.Embedding(11, 4)
BYTES = torch.randint(256, (11, 3), dtype=torch.uint8)
CHARS, SHORTS = BYTES.to(torch.int8), BYTES.short() * 100

# Each is given the score, the signed distance, and the four indices.
EXPRESSIONS = [
    "s + d - 2 * s / 3 + (1 - s) * -d + 2 / (s * s + 1) + (+s)",
    "d // 3 + d % 3 + 7 // (q + 1) + 7 % (q + 1) + d / 4 + s // 0.75 + s % 0.75",
    "d**2 + 2**h + 0.5**d + s.abs() ** 1.5 + torch.pow(2.0, s) + s.pow(exponent=3)",
    "(q & k) + (q | 5) + (3 ^ k) + ~q + (q << 2) + (d >> 1) + (1 << h)",
    "((q > k) & ~(q == 3) | (k <= 2) ^ (s != 0.5) ^ (2 >= h)) * 1.0",
    "(q > 2) + (k > 2)",
    "torch.add(s, d, alpha=2) + torch.sub(input=s, other=q, alpha=3) + torch.rsub(s, 2)",
    "torch.div(d, 3, rounding_mode='trunc') + d.div(-2, rounding_mode='floor') + d.div(2)",
    "torch.div(s, 0.7, rounding_mode='trunc') + d.fmod(3) + s.fmod(-0.7) + d.remainder(-3)",
    "torch.logical_and(q, s > 0) * 1 + torch.logical_not(k) + torch.logical_xor(q, k)",
    "torch.where(q > k, s, -1.0) + torch.where(d > 1, 1, 0) + s.where(k > 3, d)",
    "ONE.where(q > k, s) + s.masked_fill(k > 3, 2) + torch.lerp(s, ONE, 0.3)",
    "torch.where(q >= k, s, -math.inf)",
    "s.clamp(-1, 1) + d.clamp(min=0) + torch.clip(d, max=2) + s.clamp_min(0.5) + d.clamp_max(q)",
    "torch.minimum(q, k) + torch.max(q, k) + q.min(k) + torch.maximum(s, ONE)",
    "s.floor() + s.ceil() + s.trunc() + s.frac() + (d / 2).round() + d.sign() + s.sign()",
    "s.exp() + s.exp2() + (q + 1).log() + (k + 1).log2() + (k + 1).log10() + q.sqrt()",
    "(q + 1).rsqrt() + (q + 1).reciprocal() + s.square() + s.tanh() + torch.erf(s) + abs(d)",
    "s.sin() + torch.cos(d * 1e4) + q.cos() + torch.sin(ROWS[k, h])",
    "(ROWS[q] - ROWS[k]).norm() + torch.norm(ROWS[k], p=1, dim=-1) + GRID[h].norm(3, 0)[b]",
    "torch.linalg.norm(ROWS[q] - ROWS[k], dim=-1) + torch.linalg.norm(GRID[h]) + s.norm()",
    "sum(torch.linalg.vector_norm(ROWS[k], n) for n in (0, 0.5, -2, math.inf, -math.inf))",
    "torch.linalg.vector_norm(GRID[h], ord=1, dim=(0, 1), keepdim=True)[0, 0]",
    "1e3 * ((s / 1e3).expm1() + (s / 1e3).log1p()) + s.expm1() + s.abs().log1p()",
    "torch.sigmoid(s * 40) + F.silu(s) + F.relu(s) + F.leaky_relu(s, 0.2) + F.elu(s)",
    "F.gelu(s) + F.gelu(s, approximate='tanh') + F.softplus(s * 9) + F.logsigmoid(s)",
    "torch.special.expit(s) + F.hardtanh(s) + torch.ops.aten.mul.Tensor(s, q)",
    "s.int() + d.float() / 2 + s.to(torch.int64) + d.bool() + q.to(s) + (q > k).type_as(s)",
    "q.new_ones(()) + s.new_zeros((), dtype=torch.bool) + s.new_full((), 2.5) + q.new_tensor(3)",
    "torch.ones_like(q) / 2 + torch.full_like(s, 3) + torch.zeros_like(s) + torch.ones(())",
    "s * torch.tensor(0.5, device=s.device) + torch.tensor(7) // 2 + torch.full((), 2)",
    "s * np.float32(0.5) + np.int64(2) * q + math.sqrt(ROWS.shape[1]) + int(torch.tensor(3))",
    "ROWS[k, 0] + ROWS[q][h] + ROWS[-1 - k, -1] + GRID[h, IDS[k, h], 1] + ROWS[0][h] + ONE * q",
    "ROWS[:, 1][k] + GRID[..., h][h, b] + GRID[h, 1:4][-1 - b, 0] + GRID[h, ::2, None][b, 0, 3]",
    "torch.tensor([1.0, 4.0, 9.0])[h] + (ROWS * 2).sin()[k, h] + ROWS.sum().item()",
    "torch.dot(ROWS[q], ROWS[k]) + ROWS[q] @ ROWS[k] + (GRID[h] @ ROWS[k])[b]",
    "(ROWS[q, :3] @ GRID[:, b])[h] + (GRID[h, :2, :3] @ GRID[:, b])[b, h]",
    "(ROWS[q] - ROWS[k]).square().sum(-1).sqrt() + GRID[h].mean() + ROWS[k].prod()",
    "GRID[h].amax(0)[b] + GRID[h].amin(dim=(0, 1)) + ROWS[k].max() + (IDS[q] > 0).sum()",
    "(IDS[q] == h.unsqueeze(-1)).any(dim=-1) * 2 + (IDS[k] != 0).all()",
    "GRID[h, IDS[k]].sum() + GRID[h, :, IDS[k, :2] % 4][b, 2] + GRID[b].sum(1, keepdim=True)[h, 0]",
    "GRID[h].reshape(-1)[k] + GRID[h].view(2, 10)[b, -1 - q] + ROWS[k, :1].squeeze()",
    "torch.stack([s, q, d])[h] + sum(x * n for n, x in enumerate(ROWS[k])) + len(ROWS[q])",
    "(ROWS[k] * torch.arange(4)).sum() + LINEAR(EMBEDDING(k))[b]",
    "s.type(torch.int32) + s.new_tensor([1, 2, 3])[h] / 2",
    "torch.add(s, q, alpha=ONE) * (2 if s.is_cuda else 1)",
    "(BYTES[q, 0] - BYTES[k][1]) * 1.0 + ~BYTES[k, h] + -BYTES[q, b] + (BYTES[k, 0] << 3)",
    "CHARS[q, 0] * 3 / 1 + (CHARS[k, 1] + BYTES[q, 2]) + SHORTS[q, h] * SHORTS[k, h]",
    "BYTES[q, 0] * k + BYTES[q, 0].long() * 9 + BYTES[k].sum() * 2 + (BYTES[k] + q.long())[h]",
    "(BYTES[q].amax() + 200) / 1 + (BYTES[k, 0].where(q > k, 7) * 5) + BYTES[q] @ BYTES[k]",
    "d.to(torch.uint8) / 1 + (q > k).to(torch.int8) * 100 * 2 + (d * 50).type_as(CHARS)",
    "torch.stack([BYTES[q, 0], BYTES[k, 1]])[b] * 7",
]


def traced_scores(score_mod):
    spec, tables = flex_spec(score_mod)
    b, h, q_idx, kv_idx = np.ix_(*map(range, SCORES.shape))
    variables = dict(score=SCORES.double().numpy(), b=b, h=h, q_idx=q_idx, kv_idx=kv_idx)
    arrays = {name: narrowed(name, table.detach().numpy()) for name, table in tables.items()}
    return np.broadcast_to(evaluate(spec.score_mod.node, variables, arrays), SCORES.shape)


def score_mod_of(expression):
    names = globals() | dict(math=math, F=F)
    return eval(f"lambda s, b, h, q, k: (lambda d: {expression})(q - k)", names)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_expression_means_what_it_does_in_torch(expression):
    score_mod = score_mod_of(expression)
    with torch.no_grad():
        wanted = over_pairs(score_mod, SCORES).double()
    np.testing.assert_allclose(traced_scores(score_mod), wanted, rtol=1e-5, atol=2e-5)


def test_a_tensor_of_indices():
    """FlexAttention runs this, where the mapping that the others are compared with does not."""
    found = traced_scores(score_mod_of("torch.tensor([q, k, 2.5])[h]"))
    assert found[0, :, 7, 9].tolist() == [7, 9, 2.5]


def test_each_elementwise_name_is_one_of_torchs():
    homes = (torch, torch.ops.aten, F, torch.special)
    for name in ELEMENTWISE:
        assert any(hasattr(x, name) for x in homes) or hasattr(torch.Tensor, f"__{name}__")


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("s.tan()", "`tan` is not available"),
        ("torch.linalg.norm(GRID[h], 2)", "no matrix norm"),
        ("GRID[h].norm('nuc')", "order must be a constant number"),
        ("torch.cumsum(ROWS[q], 0)[0]", "`cumsum` is not available"),
        ("s if q > k else 0.0", "torch.where"),
        ("math.exp(s)", "Python number"),
        ("[1.0, 2.0, 3.0][h]", "make it a tensor"),
        ("s.clamp_(0)", "in place"),
        ("ROWS[s, 0]", "indices must be integers"),
        ("ROWS[q]", r"one value for a pair; found the shape \(4,\)"),
        ("ROWS[q:].sum()", "slice"),
        ("s.type('torch.IntTensor')", "takes a dtype"),
        ("s * (2 if s.is_sparse else 1)", "`is_sparse` is not available"),
        ("s.new_tensor('3')", "made of str"),
        ("(torch.ones(600) * s).sum()", "600 elements"),
        ("q * 2**40", "32 bits"),
        ("s.nonsense", "AttributeError"),
    ],
)
def test_what_a_kernel_cannot_do_is_named(expression, message):
    with pytest.raises(ag.InputError, match=f"score_mod.*{message}"):
        flex_spec(score_mod_of(expression))


class Layer:
    def __init__(self):
        self.reach, self.slopes = 3, torch.rand(3)

    def score_mod(self, score, b, h, q_idx, kv_idx):
        return score + self.slopes[h] * (q_idx - kv_idx).clamp(max=self.reach)

    __call__ = score_mod


@pytest.fixture
def traces(monkeypatch):
    """Gives the operator's arguments for a function, and counts the times that one is traced."""

    def arguments(score_mod):
        return functions.traced(None, score_mod, torch.device("cpu"))

    def counted(self, role, function):
        arguments.count += 1
        return trace(self, role, function)

    arguments.count, trace = 0, Tracer.trace
    monkeypatch.setattr(Tracer, "trace", counted)
    monkeypatch.setattr(functions, "_traces", {})
    monkeypatch.setattr("attngen.torch.numbers._seen", {})
    return arguments


def shifted(score, b, h, q_idx, kv_idx, layer_slopes, reach):
    return score + layer_slopes[h] * torch.clamp(q_idx - kv_idx, max=reach)


WAYS_TO_CAPTURE = {
    "attributes": lambda x: lambda s, b, h, q, k: s + x.slopes[h] * (q - k).clamp(max=x.reach),
    "a method": lambda x: x.score_mod,
    "a callable object": lambda x: x,
    "a partial": lambda x: partial(shifted, layer_slopes=x.slopes, reach=x.reach),
    "defaults": lambda x: lambda s, b, h, q, k, t=x.slopes, r=x.reach: shifted(s, b, h, q, k, t, r),
    "a list": lambda x: (lambda both: lambda *pair: shifted(*pair, *both))([x.slopes, x.reach]),
}


@pytest.mark.parametrize("way", WAYS_TO_CAPTURE)
def test_a_function_is_traced_again_only_when_a_number_changes(traces, way):
    layer, make = Layer(), WAYS_TO_CAPTURE[way]
    first, _ = traces(make(layer))
    layer.slopes = torch.rand(3)
    again, (table,) = traces(make(layer))
    assert (again, traces.count) == (first, 1)
    assert table is layer.slopes
    layer.reach = 4
    assert traces(make(layer))[0] != first


def test_what_is_read_out_of_sight_is_never_stale(traces):
    layer, array, tensor = Layer(), np.array([3.0]), torch.tensor([3.0])

    def imports(s, b, h, q, k):
        from tests.integration.test_torch_tracing import LINEAR  # noqa: PLC0415

        return s * LINEAR.reach

    score_mods = [
        lambda s, b, h, q, k: s * vars(layer)["reach"],
        lambda s, b, h, q, k: s * (lambda x: x.reach)(layer),
        lambda s, b, h, q, k: s * sum(layer.reach for _ in "ab"),
        lambda s, b, h, q, k: s * array[0],
        lambda s, b, h, q, k: s / tensor.item(),
        lambda s, b, h, q, k: s + (1 if tensor[0] > 3 else 2),
        lambda s, b, h, q, k: s * tensor.reach,
        imports,
    ]
    for score_mod in score_mods:
        found = []
        for number in (3, 5):
            layer.reach = array[0] = tensor[0] = tensor.reach = LINEAR.reach = number
            text, tables = traces(score_mod)
            found.append((text, [table.tolist() for table in tables]))
        assert found[0] != found[1]


class Identity:
    def __call__(self, x):
        return x

    def score_mod(self, score, b, h, q_idx, kv_idx):
        return score * sum(self.reach for _ in "ab")


@pytest.mark.parametrize("holder", [Identity(), lambda x: x, partial(abs)])
def test_the_attributes_of_something_callable_are_never_stale(traces, holder):
    score_mods = [
        lambda s, b, h, q, k: s * (lambda x: x.reach)(holder),
        lambda s, b, h, q, k, held=(holder,): s * held[0].reach,
        partial(lambda x, s, b, h, q, k: s * x.reach, holder),
        *([holder.score_mod] if isinstance(holder, Identity) else []),
    ]
    for score_mod in score_mods:
        holder.reach = 3
        before = traces(score_mod)
        holder.reach = 5
        assert traces(score_mod) != before


def test_masks_that_are_objects_are_joined_and_traced_once(traces):
    class Near:
        def __call__(self, b, h, q_idx, kv_idx):
            return abs(q_idx - kv_idx) < 3

    for _ in range(2):
        functions.traced(or_masks(Near(), Near()), None, torch.device("cpu"))
    assert traces.count == 1


def test_the_operators_text_is_one_line(traces):
    """Inductor's CUDA code quotes it in a comment."""
    assert "\n" not in traces(Layer())[0]


def test_a_tensor_computed_inside_follows_its_source(traces):
    slopes = torch.ones(3)
    for value in (1.0, 2.0):
        slopes.fill_(value)
        _, (table,) = traces(lambda s, b, h, q, k: s + (slopes * 3)[h])
        assert table.tolist() == [3 * value] * 3


def test_one_tensor_under_two_names_is_not_taken_for_two(traces):
    def make(x, y):
        return lambda s, b, h, q, k: s + x[q] - y[k]

    x, y = torch.rand(2, 11)
    assert [len(traces(make(*pair))[1]) for pair in ((x, x), (x, y), (y, y))] == [1, 2, 1]


def test_a_changing_number_is_not_taken_for_a_tensor_in_its_place(traces):
    traces(lambda s, b, h, q, k: s * ONE)
    for factor in (0.5, 1.5, 2.5, 3.5):
        _, tables = traces(lambda s, b, h, q, k, factor=factor: s * factor)
    assert [table.item() for table in tables] == [3.5]


def test_numbers_that_could_overflow_stay_in_sight_of_the_check(traces):
    for factor in range(1000, 1006):
        _, tables = traces(lambda s, b, h, q, k, factor=factor: s + (q * factor) % 7)
        assert not tables
