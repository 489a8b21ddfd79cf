"""Shard a model's experts over several processes, train it, and compare it with the whole model.

    torchrun --nproc-per-node 2 examples/expert_parallel.py

It uses GPUs if there is one for each process, and otherwise the CPU.
"""

import copy
import os

import torch
import torch.distributed as dist
from blocks import MoE
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import moe_compiler


def size_in_kib(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters()) // 1024


def train_step(model: nn.Module, batches: list[torch.Tensor]) -> None:
    """Take one clipped step on the mean loss of the batches. Nothing here knows that the experts are sharded."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    torch.stack([model(x).square().mean() for x in batches]).mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    optimizer.zero_grad()


def main() -> None:
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh, rank = init_device_mesh(device, (dist.get_world_size(),)), dist.get_rank()
    torch.manual_seed(0)  # every rank makes the same model
    whole = nn.Sequential(nn.LayerNorm(128), MoE(hidden=128, inner=256, experts=16, top_k=2)).to(device)
    model = copy.deepcopy(whole)

    moe_compiler.parallelize(model, mesh, record_load=True)

    batches = [torch.randn(1, 20 + 7 * each, 128, device=device) for each in range(mesh.size())]
    train_step(nn.parallel.DistributedDataParallel(model), [batches[rank]])  # each rank has tokens of its own
    train_step(whole, batches)

    x = batches[rank].requires_grad_()
    got, want = ((out := each(x), *torch.autograd.grad(out.square().sum(), x)) for each in (model, whole))
    error = max((ours - theirs).norm() / theirs.norm() for ours, theirs in zip(got, want, strict=True))
    lines = [None] * mesh.size()
    dist.all_gather_object(lines, f"rank {rank}: {size_in_kib(model)} of {size_in_kib(whole)} KiB, error {error:.1e}")
    (load,) = moe_compiler.expert_load(model).values()
    if rank == 0:
        print(*lines, f"tokens for each expert: {load.tolist()}", sep="\n")
        print(f"a placement that evens them out: {moe_compiler.balance(load, mesh.size())}")
    dist.barrier()  # gloo aborts if Python exits while its threads still hold a collective's tensors
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
