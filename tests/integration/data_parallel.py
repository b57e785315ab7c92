"""What each rank runs to train a layer under DDP and FSDP. torchrun starts it."""

import copy

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from attngen.torch import scaled_dot_product_attention


class Layer(torch.nn.Linear):
    def forward(self, x, attention=scaled_dot_product_attention):
        q, k, v = super().forward(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return attention(q, k, v, is_causal=True).square().mean()


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    layer, batch = Layer(32, 96), torch.randn(dist.get_world_size(), 40, 32)
    replicated = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(layer))
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    sharded = fully_shard(copy.deepcopy(layer), mesh=mesh)
    layer(batch, torch.nn.functional.scaled_dot_product_attention).backward()
    for model in (replicated, sharded):
        model(batch[dist.get_rank(), None]).backward()
    for found in (replicated.module.weight.grad, sharded.weight.grad.full_tensor()):
        torch.testing.assert_close(found, layer.weight.grad, atol=1e-7, rtol=1e-4)
    print("The gradients agree.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
