"""attention_backward's arguments, results and large calls. Conformance has its arithmetic."""

import ml_dtypes
import numpy as np
import pytest

import attngen as ag
from attngen.api.backward import by_array, describe_backward
from attngen.conformance.specs import HALF, table_alibi
from attngen.oracle import attention as forward
from attngen.oracle.backward_tolerance import expect_gradients
from tests.support.backends import normal, qkv
from tests.support.small_devices import small_device, use

Q, K, V = qkv(2, 2, 40, 8)
STATE = (Q, Q[..., 0])
ALIBI = dict(score_mod=table_alibi, inputs={"slopes": np.float32([0.1, 0.2])})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(wrt="bias"), "wrt must be a tuple of names"),
        (dict(wrt=["bias"]), "wrt names 'bias', which is not .* It has: none"),
        (dict(wrt=["slope"], **ALIBI), "It has: slopes"),
        (dict(wrt=["rope_tables"]), "no gradient of rope_tables"),
        (dict(page_table=[[0], [1]]), "page_table's cache has no gradients"),
        (dict(out=Q), "leave `out` out"),
        (dict(lse=Q), "Unknown keyword 'lse'"),
        (dict(state=Q), "state must be what attention_state returns"),
        (dict(state=(Q, Q)), r"state.lse must have the shape \[batch, heads, q_len\]"),
        (dict(grad_out=Q[:, :1]), "grad_out must have the shape of q"),
        (dict(grad_out=Q.astype(np.float16)), "grad_out must have the dtype of q"),
        (dict(grad_lse=Q), "grad_lse must have the shape"),
        (dict(deterministic=1), "deterministic must be True or False"),
        (dict(deterministic=True, wrt=["slopes"], **ALIBI), "'slopes' is summed in no fixed order"),
        (dict(deterministic=True, wrt=["bias"], bias=Q[0, 0, :, 0]), "a bias that broadcasts"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ag.Error, match=message):
        ag.attention_backward(Q, K, V, **dict(state=STATE, grad_out=Q, target="wgsl") | changes)


def checked(q, k, v, place=lambda x: x, **options):
    """From the oracle's state, which spares compiling a forward kernel."""
    call = describe_backward(q, k, v, q, **options)
    out, lse = (x.astype(np.float32) for x in forward.solve(call.spec, call.call))
    options = {name: place(x) if name == "bias" else x for name, x in options.items()}
    q, k, v, out, lse = map(place, (q, k, v, out, lse))
    found = ag.attention_backward(q, k, v, (out, lse), q, **options)
    on_host = {name: np.asarray(x) for name, x in by_array(found).items()}
    assert max(expect_gradients(call).shares_used(on_host).values()) <= 1
    return found


def test_gradients_are_like_their_arguments(target):
    def resident(x):
        return ag.to_device(x, target=target)

    options = dict(causal=True, wrt=["bias"], target=target)
    for bias in (
        normal(40, dtype="bfloat16"),
        normal(2, 1, 1, 40).astype(np.float64),
        np.broadcast_to(normal(40), (2, 2, 40, 40)),
    ):
        found = checked(Q, K, V, bias=bias, **options)
        assert (type(found.bias), found.bias.shape, found.bias.dtype) == (
            np.ndarray,
            bias.shape,
            bias.dtype,
        )
    assert (found.sinks, found.inputs) == (None, {})
    # A repeated call must follow the sizes of its table.
    for length, shape in ((40, (40, 40)), (40, (40, 40)), (33, (33, 33)), (33, (1, 33))):
        found = checked(*qkv(2, 2, length, 8), resident, bias=normal(*shape), **options)
        assert (type(found.bias), found.bias.shape) == (ag.DeviceArray, shape)
    narrow = normal(40, dtype="bfloat16")
    assert checked(Q, K, V, resident, bias=narrow, **options).bias.dtype == ml_dtypes.bfloat16
    for length in (40, 40, 70, 9):
        checked(*qkv(2, 2, length, 8), resident, bias=normal(1, length), causal=True, target=target)


@pytest.mark.wide
def test_a_long_call_runs_in_slices(monkeypatch):
    device, submissions = use(monkeypatch, small_device(work=2**25)), []
    dispatch = device.dispatch
    monkeypatch.setattr(device, "dispatch", lambda *x: submissions.append(dispatch(*x)))
    options = dict(rope=HALF, sinks=normal(4), wrt=["sinks", "bias"], bias=normal(100))
    checked(*qkv(11, 4, 100, 8, keys=(11, 2)), **options, target="wgsl")
    assert len(submissions) > 5


@pytest.mark.parametrize(
    ("limits", "message"),
    [(dict(work=2**20), "could outlast the device's watchdog"), (dict(binding=4096), "binding of")],
)
def test_a_call_beyond_slices_is_refused(monkeypatch, limits, message):
    use(monkeypatch, small_device(**limits))
    with pytest.raises(ag.UnsupportedError, match=message):
        ag.attention_backward(Q, K, V, STATE, Q, target="wgsl")
