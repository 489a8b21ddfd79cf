"""Runs one of two ranks that train LoRA on offloaded experts under DDP and `fully_shard`."""

import peft
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import moe_compiler
from tests.support.gloo import RANK, WORLD, mesh, plain, run_checks
from tests.support.offloading import Stacked, call, resident


def with_lora(seed, format, is_offloaded):
    torch.manual_seed(seed)
    model = resident(Stacked, torch.float32, format)
    if is_offloaded:
        moe_compiler.offload(model, "cpu", example_inputs=call(model, 5, torch.float32))
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=4, init_lora_weights=False, target_modules=[], target_parameters=["gate_up", "down"])
    return peft.get_peft_model(model, config).train()


def check_lora():
    for format in (None, "int4"):
        alone = with_lora(0, format, is_offloaded=False)
        calls = [call(alone, 6, torch.float32) for _ in range(WORLD)]
        sum(alone(*each).square().sum() / WORLD for each in calls).backward()
        under_ddp = DistributedDataParallel(with_lora(RANK, format, is_offloaded=True))  # the ranks' weights differ
        sharded = fully_shard(with_lora(0, format, is_offloaded=True), mesh=mesh(data=WORLD))
        for model in (under_ddp, sharded):
            model(*calls[RANK]).square().sum().backward()
            got, want = ([plain(each.grad) for each in it.parameters() if each.requires_grad] for it in (model, alone))
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


if __name__ == "__main__":
    run_checks(globals())
