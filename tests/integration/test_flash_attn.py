"""attngen.flash_attn against flash-attn's documented meaning, worked out densely in float64."""

import contextlib
import inspect
import math

import pytest
import torch

import attngen as ag
from attngen import flash_attn as fa
from tests.api.test_examples import blocks

HEADS, KV_HEADS, DIM = 4, 2, 32


@pytest.fixture
def normal(torch_device):
    dtype = torch.float16 if torch_device == "cuda" else torch.float32
    return lambda *shape: torch.randn(*shape, DIM, dtype=dtype, device=torch_device)


def ints(values, like):
    return torch.tensor(values, dtype=torch.int32, device=like.device)


def dense(q, k, v, b, first=0, **options):
    """One sequence, whose keys before `first` are padding."""
    q, k, v = (x.double().repeat_interleave(HEADS // x.shape[1], 1) for x in (q, k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * options.get("softmax_scale", DIM**-0.5)
    h, i, j = (torch.arange(n, device=q.device) for n in scores.shape)
    h, i = h[:, None, None], i[:, None] + len(k) - len(q)
    if cap := options.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    if (slopes := options.get("alibi_slopes")) is not None:
        scores = scores - (slopes if slopes.ndim == 1 else slopes[b])[h] * (i - j).abs()
    scores = options.get("score_mod", lambda s, *_: s)(scores, b, h, i, j)
    left, right = map(int, options.get("window_size", (-1, -1)))
    right = 0 if options.get("causal") else right
    shown = (j >= first) & ((j >= i - left) | (left < 0)) & ((j <= i + right) | (right < 0))
    shown = shown & options.get("mask_mod", lambda *_: True)(b, h, i, j)
    scores = scores.masked_fill(~shown, -math.inf)
    out = torch.einsum("hij,jhd->ihd", scores.softmax(-1).nan_to_num(), v.nan_to_num())
    return out, scores.logsumexp(-1).nan_to_num(neginf=math.inf)


def assert_near(found, wanted, like):
    tolerance = 2e-5 if like.dtype == torch.float32 else 8e-3
    torch.testing.assert_close(found.double(), wanted.double(), atol=tolerance, rtol=tolerance)


@contextlib.contextmanager
def never_waiting(like):
    if like.is_cuda:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if like.is_cuda:
            torch.cuda.set_sync_debug_mode("default")


def options_named(name, like):
    slopes, gains = torch.rand(2, 3, HEADS, device=like.device)
    mods = dict(
        score_mod=lambda s, b, h, i, j: s * gains[b, h] + torch.cos(i - j),
        mask_mod=lambda b, h, i, j: (i + j) % 3 != 0,
    )
    return {
        "plain": {},
        "causal": dict(causal=True, window_size=(-1, 5), softmax_scale=0.3),
        "local": dict(window_size=torch.tensor([7, 2]), softcap=3.0, alibi_slopes=slopes[0]),
        "functions": dict(causal=True, window_size=[20, 9], alibi_slopes=slopes, **mods),
    }[name]


@pytest.mark.parametrize("name", ["plain", "causal", "local", "functions"])
def test_padded_batches(normal, name):
    for rows, keys in ((40, 70), (70, 40)):
        q, kv = normal(3, rows, HEADS), normal(3, keys, 2, KV_HEADS)
        options = options_named(name, q)
        out, lse, weights = fa.flash_attn_kvpacked_func(q, kv, **options, return_attn_probs=True)
        assert (out.dtype, lse.dtype, weights.numel()) == (q.dtype, torch.float32, 0)
        for b in range(3):
            wanted = dense(q[b], *kv[b].unbind(1), b, **options)
            assert_near(out[b], wanted[0], q)
            assert_near(lse[b], wanted[1], q)


@pytest.mark.parametrize(("name", "paged"), [("local", 0), ("functions", 0), ("causal", 1)])
def test_packed_sequences(normal, name, paged):
    rows, keys = [0, 30, 30, 75], [0, 48, 60, 80]
    q, kv = normal(75, HEADS), normal(80, 2, KV_HEADS)
    lengths = (ints(rows, q), ints(keys, q), 45, 48)
    options = options_named(name, q) | dict(return_attn_probs=True)
    table, pools = torch.randperm(9).view(3, 3).to(lengths[0]), normal(2, 9, 16, KV_HEADS)
    for b in range(3):
        own = kv[keys[b] : keys[b + 1]].transpose(0, 1)
        j = torch.arange(own.shape[1], device=q.device)
        pools[:, table[b, j // 16], j % 16] = own
    with never_waiting(q):
        if paged:
            found = fa.flash_attn_varlen_func(q, *pools, *lengths, **options, block_table=table)
        else:
            found = fa.flash_attn_varlen_kvpacked_func(q, kv, *lengths, **options)
    for b in (0, 2):
        own = slice(*rows[b : b + 2])
        out, lse = dense(q[own], *kv[keys[b] : keys[b + 1]].unbind(1), b, **options)
        assert_near(found[0][own], out, q)
        assert_near(found[1][:, own], lse, q)


def test_stacked_forms_with_arguments_by_position(normal):
    qkv = normal(2, 30, 3, HEADS)
    slopes = torch.rand(2, HEADS, device=qkv.device)
    options = dict(softmax_scale=0.2, causal=True, window_size=(9, 0), softcap=2.0)
    given = (0.0, *options.values(), slopes, True)
    padded = fa.flash_attn_qkvpacked_func(qkv, *given)
    ends = ints([0, 30, 60], qkv)
    packed = fa.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), ends, 30, *given)
    for b in range(2):
        wanted, _ = dense(*qkv[b].unbind(1), b, **options, alibi_slopes=slopes)
        assert_near(padded[b], wanted, qkv)
        assert_near(packed[30 * b : 30 * b + 30], wanted, qkv)


def each_function(qkv, **options):
    """[batch, length, heads, dim] from each of the six, on the same sequences."""
    flat, ends = qkv.flatten(0, 1), ints([0, 30, 60], qkv)
    lengths = (ends, ends, 30, 30)
    outs = [
        fa.flash_attn_func(*qkv.unbind(2), **options),
        fa.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], **options),
        fa.flash_attn_qkvpacked_func(qkv, **options),
        fa.flash_attn_varlen_func(*flat.unbind(1), *lengths, **options),
        fa.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], *lengths, **options),
        fa.flash_attn_varlen_qkvpacked_func(flat, ends, 30, **options),
    ]
    return [out.view(2, 30, HEADS, DIM) for out in outs]


@pytest.mark.parametrize("deterministic", [False, True])
@torch.enable_grad()
def test_gradients_of_each_function(normal, deterministic):
    qkv, upstream = normal(2, 30, 3, HEADS).requires_grad_(), normal(2, 30, HEADS)
    options = options_named("local", qkv)
    exact = torch.stack([dense(*qkv[b].unbind(1), b, **options)[0] for b in range(2)])
    (wanted,) = torch.autograd.grad(exact, qkv, upstream.double())
    for out in each_function(qkv, **options, deterministic=deterministic):
        assert_near(torch.autograd.grad(out, qkv, upstream)[0], wanted, qkv)


@torch.enable_grad()
def test_dropout_and_its_gradients(normal):
    """With one-hot values the output shows the weights, and so which were dropped."""
    q, k, upstream = normal(3, 1, DIM, HEADS)
    v = torch.eye(DIM).to(q)[None, :, None].repeat(1, 1, HEADS, 1)
    learners = [x.requires_grad_() for x in (q, k, v)]
    weights, _ = dense(q[0], k[0], v[0].detach(), 0)

    def attend(function):
        torch.manual_seed(1)
        return function(q, k, v, 0.25, deterministic=True)[0]

    out = attend(fa.flash_attn_func)
    assert 0.2 < (out == 0).float().mean() < 0.3
    exact = torch.einsum("ihj,jhd->ihd", weights * (out != 0) / 0.75, v[0].double())
    assert_near(out, exact, q)
    found = torch.autograd.grad(out, learners, upstream[0])
    for pair in zip(found, torch.autograd.grad(exact, learners, upstream[0].double()), strict=True):
        assert_near(*pair, q)
    again = attend(torch.compile(fa.flash_attn_func, fullgraph=True, backend="aot_eager"))
    torch.testing.assert_close(
        torch.autograd.grad(again, learners, upstream[0]), found, atol=0, rtol=0
    )
    assert not torch.equal(fa.flash_attn_func(q, k, v, 0.25)[0], out)


@torch.enable_grad()
def test_deterministic_reaches_the_backward_pass(normal):
    q = normal(1, 9, HEADS)
    gains = torch.ones(HEADS, device=q.device, requires_grad=True)
    options = dict(deterministic=True, score_mod=lambda s, b, h, i, j: s * gains[h])
    out = fa.flash_attn_func(q, q, q, **options)
    with pytest.raises(ag.UnsupportedError, match="cannot be deterministic"):
        out.sum().backward()


@torch.enable_grad()
@pytest.mark.parametrize("with_lse", [False, True])
def test_blocks_run_forward_and_refuse_only_their_gradients(normal, with_lse):
    q, (k, v) = normal(5, HEADS).requires_grad_(), normal(2, 1, 16, KV_HEADS)
    given = dict(block_table=ints([[0]], q), return_attn_probs=with_lse)
    out = fa.flash_attn_varlen_func(q, k, v, ints([0, 5], q), ints([0, 9], q), 5, 9, **given)
    out = out[0] if with_lse else out
    assert_near(out, dense(q, k[0, :9], v[0, :9], 0)[0], q)
    with pytest.raises(ag.UnsupportedError, match="no backward pass for a call with a block_table"):
        out.sum().backward()


def rotated(x, positions, cos, sin, interleaved):
    pairs = torch.arange(cos.shape[1], device=x.device)
    a, b = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turns = torch.complex(cos.double(), sin.double())[positions, None]
    turned = torch.complex(x[..., a].double(), x[..., b].double()) * turns
    result = x.double().clone()
    result[..., a], result[..., b] = turned.real, turned.imag
    return result


@pytest.mark.parametrize(
    ("name", "rows", "new", "place", "style", "padded"),
    [
        ("plain", 1, 1, "first slots", "interleaved", False),
        ("plain", 3, 3, "slots", "half", True),
        ("causal", 20, 20, "blocks", "half", False),
        ("local", 4, 2, "slots", "interleaved", True),
        ("functions", 5, 0, "blocks", None, True),
        ("causal", 2, 2, "unsplit", None, False),
    ],
)
def test_a_cache(normal, name, rows, new, place, style, padded):
    q, fresh = normal(3, rows, HEADS), normal(2, 3, new, KV_HEADS)
    held, first = [0, 17, 40], [0, 9, 33] if padded else [0] * 3
    options = options_named(name, q)
    given = dict(cache_seqlens=ints(held, q), return_softmax_lse=True)
    size = 16 if place == "blocks" else 64
    caches, table = normal(2, 12, size, KV_HEADS), ints([[0], [1], [2]], q)
    if place == "blocks":
        table = given["block_table"] = torch.randperm(12).view(3, 4).to(table)
    elif place == "slots":
        table = ints([[7], [0], [3]], q)
        given["cache_batch_idx"] = table[:, 0]
    given |= dict(num_splits=1 if place == "unsplit" else 4 * padded)
    given |= dict(cache_leftpad=ints(first, q)) if padded else {}
    given |= dict(k=fresh[0], v=fresh[1]) if new else {}
    angles = 6 * torch.rand(64, 8, device=q.device)
    rotary = (angles.cos().to(q.dtype), angles.sin().to(q.dtype), style == "interleaved")
    if style:
        given |= dict(zip(("rotary_cos", "rotary_sin", "rotary_interleaved"), rotary, strict=True))
    wanted = caches.clone()
    with never_waiting(q):
        out, lse = fa.flash_attn_with_kvcache(q, *caches, **given, **options)
    for b in range(3):
        j = torch.arange(held[b] + new, device=q.device)
        slots, query, keys = (table[b, j // size], j % size), q[b], fresh[0, b]
        if style:
            steps = torch.arange(rows, device=q.device) * (name != "plain")
            query, keys = rotated(query, held[b] + steps, *rotary), rotated(keys, j[-new:], *rotary)
        appended = torch.stack([keys.to(q.dtype), fresh[1, b]])
        wanted[:, slots[0][held[b] :], slots[1][held[b] :]] = appended
        expected = dense(query, *wanted[:, *slots], b, first[b], **options)
        assert_near(out[b], expected[0], q)
        assert_near(lse[b], expected[1], q)
    assert_near(caches, wanted, q)


def test_a_cache_of_one_length_or_of_none(normal):
    q, caches = normal(2, 1, HEADS), normal(2, 2, 30, KV_HEADS)
    for length in (None, 11):
        out = fa.flash_attn_with_kvcache(q, *caches, cache_seqlens=length)
        assert_near(out[1], dense(q[1], *caches[:, 1, :length], 1)[0], q)


def test_under_torch_compile(normal):
    q, (k, v), caches = normal(2, 3, HEADS), normal(2, 2, 3, KV_HEADS), normal(2, 4, 20, KV_HEADS)
    slopes, (cos, sin) = torch.rand(HEADS, device=q.device), torch.rand(2, 20, 8).to(q)
    lens, slots, ends = ints([5, 9], q), ints([3, 1], q), ints([0, 2, 6], q)

    def step(k_cache, v_cache):
        packed = [x.flatten(0, 1) for x in (q, k, v)]
        return (
            *fa.flash_attn_func(q, k, v, 0.0, 0.5, True, (1, 0), return_attn_probs=True),
            fa.flash_attn_varlen_func(*packed, ends, ends, 4, 4, alibi_slopes=slopes),
            fa.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cos, sin, lens, slots, lens // 2),
            k_cache,
        )

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    found, wanted = (f(*[x.clone() for x in caches]) for f in (compiled, step))
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)


X, ROW = torch.zeros(2, 4, 2, 8), torch.zeros(2, dtype=torch.int32)
LEARNER = X.clone().requires_grad_()


@pytest.mark.parametrize(
    ("function", "given", "message"),
    [
        (fa.flash_attn_func, dict(dropout_p=1.0), "dropout must be"),
        (fa.flash_attn_with_kvcache, dict(q=LEARNER, cache_batch_idx=ROW), "no backward pass"),
        (fa.flash_attn_func, dict(dropout_p=0.1, return_attn_probs=True), "never stored"),
        (fa.flash_attn_func, dict(q=X[0]), r"q must have the shape \[batch, length"),
        (fa.flash_attn_func, dict(window_size=3), "window_size must be a pair"),
        (fa.flash_attn_func, dict(alibi_slopes=torch.ones(3)), r"alibi_slopes.*\(2,\) or \(2, 2\)"),
        (fa.flash_attn_qkvpacked_func, dict(qkv=X[None]), r"\[batch, length, 3, heads, dim\]"),
        (fa.flash_attn_with_kvcache, dict(k=X, v=X), "cache_seqlens"),
        (fa.flash_attn_with_kvcache, dict(k=X, v=X, cache_seqlens=1), "capacity"),
        (fa.flash_attn_with_kvcache, dict(cache_leftpad=ROW[:1]), "cache_leftpad must"),
        (fa.flash_attn_with_kvcache, dict(rotary_cos=X[0, 0]), "both or neither"),
        (fa.flash_attn_with_kvcache, dict(rotary_cos=X[0, 0], rotary_sin=X[0, 0]), "an append"),
        (fa.flash_attn_with_kvcache, dict(block_table=ROW, cache_batch_idx=ROW), "Pass one"),
    ],
)
def test_what_cannot_be_honoured_is_refused(function, given, message):
    parameters = inspect.signature(function).parameters.values()
    required = {p.name: X.clone() for p in parameters if p.default is p.empty}
    with pytest.raises(ag.Error, match=message):
        function(**required | given)


def cache_step(normal):
    q, (k, v), (k_cache, v_cache) = normal(2, 3, HEADS), normal(2, 2, 1, 2), normal(2, 2, 8, 2)
    return dict(q=q, k_cache=k_cache, v_cache=v_cache, k=k, v=v, cache_seqlens=ints([2, 5], q))


def reading_heads(table):
    return dict(score_mod=lambda score, b, h, q_idx, kv_idx: score + table[h])


MISTAKES = {
    "dtype": lambda q: dict(q=q.double()),
    "head_dim": lambda q: dict(q=q[..., :16]),
    "multiple of": lambda q: dict(q=q[:, :, :3]),
    "scale": lambda q: dict(softmax_scale=math.nan),
    "too short": lambda q: reading_heads(q[0, 0, :2, 0]),
    "no backward pass": lambda q: dict(q=q.requires_grad_(), cache_batch_idx=ints([1, 0], q)),
}


def assert_refused_untouched(function, given, message):
    before = [given[name].clone() for name in ("k_cache", "v_cache")]
    with pytest.raises(ag.Error, match=message), torch.enable_grad():
        function(**given)
    assert all(map(torch.equal, before, (given["k_cache"], given["v_cache"])))


@pytest.mark.parametrize("message", MISTAKES)
def test_a_refused_call_leaves_the_cache_alone(normal, message):
    fa.flash_attn_with_kvcache(**cache_step(normal))
    given = cache_step(normal)
    assert_refused_untouched(
        fa.flash_attn_with_kvcache, given | MISTAKES[message](given["q"]), message
    )


def test_a_refused_call_leaves_the_cache_alone_when_compiled(normal):
    given = cache_step(normal)
    compiled = torch.compile(fa.flash_attn_with_kvcache, fullgraph=True, backend="eager")
    assert_refused_untouched(compiled, given | dict(q=given["q"][:, :, :3]), "multiple of")


@torch.enable_grad()
def test_q_learns_from_a_cache_that_was_just_appended_to(normal):
    given = cache_step(normal)
    q = given["q"].requires_grad_()
    out = fa.flash_attn_with_kvcache(**given)[1]
    wanted, _ = dense(q[1], given["k_cache"][1, :6], given["v_cache"][1, :6], 1)
    assert_near(*(torch.autograd.grad(x.sum(), q)[0] for x in (out, wanted)), q)


def test_rotary_tables_that_only_the_queries_outrun_leave_the_cache_alone():
    given, table = cache_step(lambda *shape: torch.randn(*shape, DIM)), torch.ones(6, 4)
    given |= dict(rotary_cos=table, rotary_sin=table, causal=True)
    assert_refused_untouched(fa.flash_attn_with_kvcache, given, "rope_tables cover")


def test_the_manual():
    names = {}
    exec("\n".join(blocks("flash-attn", "python")), names)
    assert names["k_cache"][0, 5].any()
