"""What `key_blocks` means, and which lists are refused."""

import numpy as np
import pytest

import attngen as ag
from tests.support.backends import assert_close, qkv

Q, K, V = qkv(2, 4, 5, 8, keys=(2, 2, 10))
LISTS = np.tile([3, -1, 0], (2, 2, 3, 1))
PACKED = dict(layout="bshd", cu_seqlens_q=[0, 2, 5], cu_seqlens_kv=[0, 4, 10])


def test_the_oracle_agrees_with_a_mask_written_out():
    lists = np.random.default_rng(0).permuted(np.tile(np.arange(-1, 4), (2, 2, 3, 1)), axis=3)
    mask = np.zeros((2, 4, 5, 10), bool)
    for b, h, row, key in np.ndindex(mask.shape):
        mask[b, h, row, key] = key // 3 in lists[b, h // 2, row // 2, :2]
    found = ag.reference(Q, K, V, causal=True, key_blocks=lists[..., :2], block_size=(2, 3))
    np.testing.assert_array_equal(found, ag.reference(Q, K, V, causal=True, mask=mask))


def test_packed_queries_have_a_list_each_and_count_keys_within_their_sequence():
    q, k, v = (x[0, :2].swapaxes(0, 1) for x in (Q, K, V))
    lists = np.reshape([3, 0, 5, 0, 1], (1, 1, 5, 1))
    found = ag.reference(q, k, v, **PACKED, key_blocks=lists, block_size=(1, 1))
    np.testing.assert_array_equal(found, v[[3, 0, 9, 4, 5]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(block_size=None), "needs block_size"),
        (dict(key_blocks=None), "block_size is for key_blocks"),
        (dict(block_size=3), r"a pair \(rows, keys\)"),
        (dict(block_size=(2, 0)), "block_size's keys"),
        (dict(key_blocks=LISTS / 1), "must hold integers"),
        (dict(key_blocks=LISTS[0]), r"\(1 or 2, 1 or 2 or 4, 3, n\); found \(2, 3, 3\)"),
        (dict(key_blocks=LISTS[:, :, :1]), "must have the shape"),
        (dict(key_blocks=LISTS + 1), r"\[0, 0, 0, 0\] must be one of the 4 blocks"),
        (dict(key_blocks=LISTS - 1), r"\[0, 0, 0, 1\] must be one of .* found -2"),
        (dict(key_blocks=LISTS.clip(0)), "lists block 0 more than once"),
        (dict(key_blocks=np.broadcast_to(1, LISTS.shape)), "its entries repeat"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ag.InputError, match=message):
        ag.attention(Q, K, V, **dict(key_blocks=LISTS, block_size=(2, 3)) | options)


def test_packed_queries_cannot_share_a_list():
    with pytest.raises(ag.InputError, match=r"must be \(1, 64\)"):
        ag.Spec(layout="bshd", block_size=(2, 64), takes=("cu_seqlens_q", "cu_seqlens_kv"))


def test_a_block_size_brings_key_blocks_and_survives_json():
    spec = ag.Spec(block_size=[1, 64])
    assert (spec.block_size, spec.takes) == ((1, 64), ("key_blocks",))
    assert ag.Spec.from_json(spec.to_json()) == spec


def test_a_repeated_call_is_checked_for_its_own_lengths():
    def attend(q, k, v, lists):
        q, k, v, lists = (ag.to_device(x, target="wgsl") for x in (q, k, v, lists.astype("int32")))
        return ag.attention(q, k, v, key_blocks=lists, block_size=(2, 3))

    for lists in (LISTS, LISTS[..., :1], LISTS[:, :1]):
        assert_close(attend(Q, K, V, lists), Q, K, V, key_blocks=lists, block_size=(2, 3))
    with pytest.raises(ag.InputError, match="must have the shape"):
        attend(np.tile(Q, (2, 1)), K, V, LISTS)
    with pytest.raises(ag.InputError, match="more than once"):
        attend(Q, K, V, LISTS.clip(0))
