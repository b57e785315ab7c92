"""Causal attention over a context that no one device holds.

Each rank keeps one shard of the keys and values, and attends to it with all the queries. The ranks
then exchange their partial results, whose size does not depend on the context's length, and join
them with `merge_states`. Gradients flow back the same way.

    torchrun --nproc-per-node 2 examples/sharded_keys.py --keys 65536 --check

It uses NCCL if there is a GPU for each rank, and else gloo, with WGSL.
"""

import os

import click
import numpy as np
import torch
import torch.distributed as dist

import attngen as ag

HEADS, KV_HEADS, DIM = 8, 2, 64


def sharded_attention(q, k, v, *, first_query, first_key):
    """`k` and `v` are this rank's shard. The other two are positions in the whole context."""
    target = "cuda" if q.is_cuda else "wgsl"
    # A query that comes before the whole shard sees no key here, and gets no weight in the merge.
    part = ag.attention_state(q, k, v, causal=True, q_offset=first_query - first_key, target=target)
    parts = zip(gathered(part.out), gathered(part.lse), strict=True)
    return ag.merge_states(parts, layout="bhsd", target=target).out


def gathered(x):
    """Every rank goes on to compute the same loss, so its own part's gradient is the whole one."""
    from_each_rank = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(from_each_rank, x.detach())
    from_each_rank[dist.get_rank()] = x
    return from_each_rank


def random(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def shard_of(rank, keys):
    """The position of a rank's first key, and its keys and values. Random ones stand in here."""
    first, end = (keys * n // dist.get_world_size() for n in (rank, rank + 1))
    return first, random(1 + rank, 2, 1, KV_HEADS, end - first, DIM)


@click.command()
@click.option("--keys", type=click.IntRange(1), default=8192, help="Length of the whole context.")
@click.option("--queries", type=click.IntRange(1), default=32, help="They are its last tokens.")
@click.option("--check", is_flag=True, help="Compare with the oracle, which needs every shard.")
def main(keys, queries, check):
    if "LOCAL_WORLD_SIZE" not in os.environ:
        raise click.UsageError("Start this with torchrun, as in `torchrun --nproc-per-node 2 ...`.")
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else None
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device)
    rank, ranks = dist.get_rank(), dist.get_world_size()

    q = random(0, 1, HEADS, queries, DIM).to(device).requires_grad_()
    first_key, shard = shard_of(rank, keys)
    shard = shard.to(device).requires_grad_()
    out = sharded_attention(q, *shard, first_query=keys - queries, first_key=first_key)
    (out.square().sum() / 2).backward()
    # Each rank has its own shard's gradient, and that shard's share of the queries'.
    dist.all_reduce(q.grad)

    if rank == 0:
        print(f"{ranks} ranks attended to {keys} keys: the output is {tuple(out.shape)}.")
    if rank == 0 and check:
        k, v = torch.cat([shard_of(n, keys)[1] for n in range(ranks)], dim=3)
        q, out, grad_q, grad_shard = (
            x.detach().cpu().numpy() for x in (q, out, q.grad, shard.grad)
        )
        error = np.abs(out - ag.reference(q, k, v, causal=True)).max()
        print(f"Largest difference from the oracle: {error:.1e}")
        wanted = ag.reference_backward(q, k, v, out, causal=True)
        own = np.stack([wanted.k, wanted.v])[..., : shard.shape[3], :]
        error = max(np.abs(grad_q - wanted.q).max(), np.abs(grad_shard - own).max())
        print(f"And in the gradients: {error:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
