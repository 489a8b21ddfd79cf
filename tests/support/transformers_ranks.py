"""One of two gloo ranks: transformers' FSDP and expert parallelism, and `fully_shard`, against the stock losses."""

import os
import sys
import warnings

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from transformers.distributed import DistributedConfig

import moe_compiler
import moe_compiler.huggingface
from tests.support.checkpoints import TOKENS


def losses(model, tokens):
    result = []
    for _ in range(3):
        loss = model.train()(tokens, labels=tokens).loss
        loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.5 * parameter.grad
                parameter.grad = None
        result.append(loss.detach())
    return torch.stack(result)


def compare(name, stock, ours, tokens):
    want, got = losses(stock, tokens), losses(ours, tokens)
    torch.testing.assert_close(got, want, rtol=1e-5, atol=0)
    assert [(block.fused, block.unfused) for block in moe_compiler.status(ours).values()] == [(3, 0)] and got[2] < got[
        0
    ]
    print(name, "passed", got.tolist(), want.tolist())


def main(rank, world, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), MOE_COMPILER_STRICT="1")
    warnings.filterwarnings("error", "moe-compiler")
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=world)

    def load(implementation, **parallel):
        options = {"distributed_config": DistributedConfig(**parallel)} if parallel else {}
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder, experts_implementation=implementation, **options
        )

    def sharded():
        model = load("eager")
        for module in [*model.model.layers, model]:
            fully_shard(module)
        return model

    own_tokens, by_experts = TOKENS + rank, {"tp_size": world, "enable_expert_parallel": True}
    compare("fsdp", load("eager", fsdp_size=world), load("moe_compiler", fsdp_size=world), own_tokens)
    compare("experts", load("grouped_mm", **by_experts), load("moe_compiler", **by_experts), TOKENS)
    moe_compiler.rewrite(model := sharded(), strict=True)
    compare("fully_shard", sharded(), model, own_tokens)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
