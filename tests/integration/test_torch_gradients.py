"""Autograd through attngen, against PyTorch's own in float64.

A CPU driver takes seconds to compile each variant, so the tests share a few.
"""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attngen as ag
from attngen.expr.derivative import derivative
from attngen.expr.evaluate import evaluate
from attngen.expr.node import SCORE
from attngen.expr.symbols import Symbol
from attngen.torch import flex_attention
from attngen.torch import scaled_dot_product_attention as sdpa
from attngen.torch.elementwise import ELEMENTWISE
from attngen.torch.ops import OPERATOR
from tests.integration.dense_attention import TOLERANCES, on_cpu_only, qkv

LENGTH = 40


@pytest.fixture
def device(torch_device):
    with torch.enable_grad():
        yield torch_device


def learners(device, **sizes):
    return [x.requires_grad_() for x in qkv(device, LENGTH, **sizes)]


def eager(q, k, v, adjust=lambda scores: scores, *, causal=True, sinks=None):
    """The output and the log-sum-exp, in float64."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = adjust(q.double() @ k.mT * q.shape[-1] ** -0.5)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., : v.shape[2]] @ v, scores.logsumexp(-1)


def assert_same_gradients(found, wanted, leaves, dtype=torch.float32):
    """`found` and `wanted` are results, or tuples of them."""
    found, wanted = (x if isinstance(x, tuple) else (x,) for x in (found, wanted))
    upstream = [torch.randn_like(x) for x in found]
    ours = torch.autograd.grad(found, leaves, upstream)
    theirs = torch.autograd.grad(wanted, leaves, [x.double() for x in upstream])
    for x, y, leaf in zip(ours, theirs, leaves, strict=True):
        assert (x.dtype, x.shape, x.device) == (leaf.dtype, leaf.shape, leaf.device)
        assert y.abs().max() > 0
        tolerance = max(TOLERANCES[dtype], TOLERANCES[leaf.dtype]) * float(y.abs().max())
        torch.testing.assert_close(x, y, atol=tolerance, rtol=0)


def compiled(function, device):
    return torch.compile(
        function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager"
    )


def causal_sdpa(q, k, v):
    return sdpa(q, k, v, is_causal=True)


WAYS = {
    "attention": lambda q, k, v: ag.attention(q, k, v, causal=True),
    "sdpa": causal_sdpa,
    "checkpoint": lambda *x: checkpoint(causal_sdpa, *x, use_reentrant=False),
    "reentrant checkpoint": lambda *x: checkpoint(causal_sdpa, *x, use_reentrant=True),
    "operator": lambda *x: OPERATOR(
        *x, "", [], *[None] * 4, False, True, *[None] * 4, False, False
    )[0],
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_in(device, way):
    q, k, v = leaves = learners(device)
    # The gradient of a sum is a broadcast view.
    WAYS[way](q, k, v).sum().backward()
    wanted = torch.autograd.grad(eager(q, k, v)[0].sum(), leaves)
    torch.testing.assert_close([x.grad for x in leaves], list(wanted), atol=1e-4, rtol=0)


def test_a_kernel_and_one_learner(device):
    q, k, v = qkv(device, LENGTH)
    spec = ag.Spec(head_dim=16, causal=True)
    kernel = ag.compile(spec, target="cuda" if device == "cuda" else "wgsl")
    assert_same_gradients(kernel(q, k, v.requires_grad_()), eager(q, k, v)[0], [v])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_states_merge(device, is_compiled):
    def in_shards(q, k, v):
        # The first queries see nothing of the second shard.
        parts = [
            ag.attention_state(q, k[:, :, a:b], v[:, :, a:b], causal=True, q_offset=-a)
            for a, b in ((0, 21), (21, LENGTH))
        ]
        return tuple(ag.merge_states(parts))

    leaves = learners(device)
    found = (compiled(in_shards, device) if is_compiled else in_shards)(*leaves)
    assert_same_gradients(found, eager(*leaves), leaves)


def test_sdpa_compiles_for_any_length_and_keeps_its_layout(device):
    def layer(*tokens):
        out = causal_sdpa(*(x.transpose(1, 2) for x in tokens))
        return out.transpose(1, 2).view(*tokens[0].shape[:2], -1)

    backend = "inductor" if device == "cuda" else "aot_eager"
    whole = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for length, stance in ((70, "default"), (33, "fail_on_recompile")):
        leaves = [torch.randn(2, length, 2, 16, device=device, requires_grad=True) for _ in "qkv"]
        with torch.compiler.set_stance(stance):
            found = whole(*leaves)
        wanted = eager(*(x.transpose(1, 2) for x in leaves))[0].transpose(1, 2).flatten(2)
        assert_same_gradients(found, wanted, leaves)


@pytest.mark.parametrize("shape", [(LENGTH, LENGTH), (2, 1, 1, LENGTH)])
@pytest.mark.parametrize("is_expanded", [False, True])
def test_a_learned_mask_under_autocast(device, shape, is_expanded):
    q, k, v = leaves = learners(device, kv_heads=1)
    bias = torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True)
    given = bias.expand(2, 2, LENGTH, LENGTH) if is_expanded else bias
    with torch.autocast(device, torch.bfloat16):
        found = sdpa(q, k, v, given, enable_gqa=True)
    wanted, _ = eager(q, k, v, lambda scores: scores + bias.double(), causal=False)
    assert found.dtype == torch.bfloat16
    assert_same_gradients(found, wanted, [*leaves, bias], torch.bfloat16)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_flex_attention_teaches_what_it_captures(device, is_compiled):
    def layer(q, k, v, slopes):
        def score_mod(score, b, h, q_idx, kv_idx):
            return torch.tanh(score / 2) * 2 - slopes[h].exp() * (q_idx - kv_idx)

        def mask_mod(b, h, q_idx, kv_idx):
            return q_idx >= kv_idx

        return flex_attention(q, k, v, score_mod, mask_mod=mask_mod, return_lse=True)

    leaves = [*learners(device), torch.tensor([-2.0, -4.0], device=device, requires_grad=True)]
    places = torch.arange(LENGTH, device=device)
    decay = leaves[3].double().exp()[:, None, None] * (places[:, None] - places)
    wanted = eager(*leaves[:3], lambda scores: torch.tanh(scores / 2) * 2 - decay)
    found = (compiled(layer, device) if is_compiled else layer)(*leaves)
    assert_same_gradients(found, wanted, leaves)
    frozen = [x.detach() for x in leaves[:3]]
    decay = leaves[3].double().exp()[:, None, None] * (places[:, None] - places)
    wanted = eager(*frozen, lambda scores: torch.tanh(scores / 2) * 2 - decay)
    found = (compiled(layer, device) if is_compiled else layer)(*frozen, leaves[3])
    assert_same_gradients(found, wanted, leaves[3:])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_numpy_argument_may_change_before_the_backward_pass(device, is_compiled):
    def layer(q, k, v, lens):
        return ag.attention(q, k, v, kv_lens=lens)

    q, k, v = learners(device)
    lens = np.full(len(q), 5)
    found = (compiled(layer, device) if is_compiled else layer)(q, k, v, lens)
    lens += 4
    assert_same_gradients(found, eager(q, k[:, :, :5], v[:, :, :5], causal=False)[0], [q, k, v])


def test_numpy_arguments_are_read_as_without_gradients(device):
    q, k, v = learners(device)
    backwards = np.tri(LENGTH, dtype=bool)[::-1].copy()[::-1]
    options = dict(mask=backwards, q_offset=np.int64(0), kv_lens=np.full(len(q), LENGTH, ">i4"))
    assert_same_gradients(ag.attention(q, k, v, **options), eager(q, k, v)[0], [q, k, v])
    dropped = [ag.attention(q, k, v, dropout=0.25, seed=x) for x in (3, np.int32(3))]
    assert torch.equal(*dropped)
    for bias, message in (
        (np.ma.masked_less(np.arange(LENGTH, dtype=np.float32), 5), "masked array"),
        ([[1], [1, 2]], "not a regular array"),
        (["one"], "must hold"),
    ):
        with pytest.raises(ag.InputError, match=message):
            ag.attention(q, k, v, bias=bias)


@pytest.mark.parametrize(
    "write",
    [
        lambda k, new: ag.append_kv(k, k.clone(), new, new, kv_lens=[0] * len(k)),
        lambda k, new: ag.attention(new, new, new, out=k),
    ],
    ids=["append_kv", "out"],
)
def test_autograd_notices_a_write_to_what_it_saved(device, write):
    q, k, v = qkv(device, LENGTH)
    out = ag.attention(q.requires_grad_(), k, v, causal=True)
    write(k, v)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
    with torch.inference_mode():
        write(fresh := k.clone(), v)
    assert torch.equal(fresh, k)


@pytest.mark.parametrize(
    "name",
    [
        "elu",
        "fmod",
        "remainder",
        "expm1",
        "log1p",
        "softplus",
        "gelu",
        "silu",
        "logsigmoid",
        "frac",
        "erf",
    ],
)
def test_slopes_at_zero_are_torchs(name):
    """Tables often start there."""
    others = [2.0] * (name in ("fmod", "remainder"))
    function = getattr(torch, name, None) or getattr(torch.nn.functional, name)
    x = torch.tensor([-0.7, 0, 0.7], requires_grad=True)
    function(x, *others).sum().backward()
    slope = derivative(ELEMENTWISE[name](Symbol(SCORE), *others).node, SCORE)
    found = evaluate(slope, {SCORE.value: x.detach().numpy()}, {})
    np.testing.assert_allclose(found, x.grad, rtol=1e-5)


def with_dropout(q, k, v):
    return sdpa(q, k, v, dropout_p=0.25, is_causal=True)


@pytest.mark.parametrize("way", ["sdpa", "attention", "checkpoint", "compiled"])
def test_dropout_follows_torchs_generator(device, way):
    function = {
        "sdpa": with_dropout,
        "attention": lambda q, k, v: ag.attention(q, k, v, causal=True, dropout=0.25),
        "checkpoint": lambda *x: checkpoint(with_dropout, *x, use_reentrant=False),
        "compiled": compiled(with_dropout, device),
    }[way]
    q, k, v = leaves = [x.requires_grad_() for x in qkv(device, 16)]

    def seeded(*arguments):
        torch.manual_seed(5)
        return function(*arguments)

    # With one-hot values, the output is the weights.
    one_hot = torch.eye(16, device=device).expand_as(v).contiguous().requires_grad_()
    is_kept, weights = seeded(q, k, one_hot) > 0, eager(q, k, one_hot.detach())[0]
    assert 0.68 < is_kept.sum() / (weights > 0).sum() < 0.82
    assert not torch.equal(function(q, k, one_hot) > 0, is_kept)
    assert_same_gradients(seeded(q, k, v), (weights * is_kept / 0.75) @ v.double(), leaves)


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.floor()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@on_cpu_only
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("change", [lambda x: x - x.detach() / 2, Rounded.apply])
def test_a_function_with_gradients_of_its_own_is_refused(device, change, is_compiled):
    def layer(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, q_idx, kv_idx: change(score))

    with pytest.raises(Exception, match="no backward pass for those"):
        (compiled(layer, device) if is_compiled else layer)(*learners(device))


@pytest.mark.parametrize("way", ["is_grads_batched", "vmap"])
def test_a_batch_of_gradients(device, way):
    leaves = learners(device)
    found, wanted = ag.attention_state(*leaves, causal=True), eager(*leaves)
    upstream = [torch.randn(3, *x.shape, device=device) for x in found]

    def gradients(results, upstream):
        if way == "vmap":
            return torch.vmap(lambda *x: torch.autograd.grad(results, leaves, x))(*upstream)
        return torch.autograd.grad(results, leaves, upstream, is_grads_batched=True)

    torch.testing.assert_close(
        gradients(tuple(found), upstream),
        gradients(wanted, [x.double() for x in upstream]),
        atol=1e-4,
        rtol=0,
    )


def test_a_batch_of_batches_of_gradients_is_refused(device):
    q, k, v = learners(device)
    out = causal_sdpa(q, k, v)

    def inner(upstream):
        return torch.autograd.grad(out, q, upstream, is_grads_batched=True)[0]

    with pytest.raises(ag.UnsupportedError, match="one level of is_grads_batched"):
        torch._vmap_internals._vmap(inner)(torch.ones(2, 3, *out.shape, device=device))


def test_a_vectorised_jacobian(device):
    q, k, v = qkv(device, LENGTH)
    found, wanted = (
        torch.autograd.functional.jacobian(
            lambda q, f=f: f(q, k, v)[0, 0, 5, :2], q, vectorize=True
        )
        for f in (causal_sdpa, lambda *x: eager(*x)[0].float())
    )
    assert wanted.any()
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def test_what_has_no_gradient_is_refused(device):
    q, k, v = learners(device)
    (slope,) = torch.autograd.grad(causal_sdpa(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(ag.UnsupportedError, match="no second derivative"):
        slope.sum().backward()
    angles = torch.ones(LENGTH, 8, device=device, requires_grad=True)
    for options, message in (
        (dict(out=torch.empty_like(q)), "a call that writes into `out`"),
        (dict(page_table=[[0], [1]]), "a page_table's cache"),
        (dict(rope=ag.Rope(style="half"), rope_tables=(angles, angles)), "rope_tables"),
    ):
        with pytest.raises(ag.UnsupportedError, match=f"no backward pass for {message}"):
            ag.attention(q, k, v, **options)
    with pytest.raises(ag.UnsupportedError, match="reference has no backward pass"):
        ag.reference(q, k, v)
    with pytest.raises(ag.UnsupportedError, match="k is none"):
        ag.attention(q, np.zeros(k.shape, np.float32), v)


def test_deterministic_algorithms_refuse_a_shared_bias(device):
    q, k, v = learners(device, kv_heads=1, dtype=torch.bfloat16)
    bias = torch.randn(LENGTH, LENGTH, device=device, requires_grad=True)
    loss = sdpa(q, k, v, bias, enable_gqa=True).sum()
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(ag.UnsupportedError, match="cannot be deterministic"):
            loss.backward()
    finally:
        torch.use_deterministic_algorithms(False)


@on_cpu_only
def test_the_oracle_agrees_with_float64_autograd(device):
    def score_mod(score, b, h, q_idx, kv_idx, *, gains, shift):
        soft = np.log(1 + np.exp(score)) + np.maximum(score, shift) ** 2 / 9
        return soft * gains[h, (q_idx - kv_idx) % 5] + ag.variants.erf(score * gains[0, -1])

    def adjust(scores):
        score = 3 * torch.tanh(scores / 3) + bias
        soft = torch.log(1 + score.exp()) + torch.maximum(score, shift) ** 2 / 9
        return soft * gains[:, (places[:, None] - places) % 5] + torch.erf(score * gains[0, -1])

    def rotated(x):
        angles = places[:, None] * torch.tensor(rope.inv_freq(16))
        turned = torch.complex(x[..., :8], x[..., 8:]) * torch.polar(
            torch.ones_like(angles), angles
        )
        return torch.cat([turned.real, turned.imag], -1)

    rope, places = ag.Rope(style="half"), torch.arange(LENGTH)
    others = [torch.randn(shape).double() for shape in ((4, 1, LENGTH), (4,), (4, 5), ())]
    leaves = [*qkv(device, LENGTH, heads=4, kv_heads=2, dtype=torch.float64), *others]
    q, k, v, bias, sinks, gains, shift = (x.requires_grad_() for x in leaves)
    results = eager(rotated(q), rotated(k), v, adjust, sinks=sinks)
    grad_out, grad_lse = upstream = [torch.randn_like(x) for x in results]
    wanted = torch.autograd.grad(results, leaves, upstream)
    with torch.no_grad():
        found = ag.reference_backward(
            *(q, k, v, grad_out),
            **dict(grad_lse=grad_lse, wrt=("bias", "sinks", "gains", "shift")),
            **dict(causal=True, softcap=3, rope=rope, score_mod=score_mod, bias=bias, sinks=sinks),
            inputs=dict(gains=gains, shift=shift),
        )
    ours = (found.q, found.k, found.v, found.bias, found.sinks, *found.inputs.values())
    torch.testing.assert_close(tuple(map(torch.tensor, ours)), wanted, atol=1e-11, rtol=1e-11)
