"""Checks fused training under DDP, FSDP2 and ZeRO-3, on each of two ranks, against one process's results."""

import copy
import datetime
import functools
import gc
import os
import sys
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import moe_compiler
from tests.support.analyses import sharing_analyses
from tests.support.helpers import no_fallback

RANK, WORLD, FOLDER = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
HIDDEN, EXPERTS, STEPS, RATE = 32, 3, 3, 0.1
FORMATS = ["nf4", "int4", "mxfp4", "fp8_block"]


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(HIDDEN, EXPERTS, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(HIDDEN, 48), nn.SiLU(), nn.Linear(48, HIDDEN)) for _ in range(EXPERTS)
        )

    def forward(self, x):
        weights, ids = self.router(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows, slots = torch.where(ids == index)
            if len(rows):
                out.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
        return out


class Stacks(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, 48, HIDDEN) / 5)
        self.down = nn.Parameter(torch.randn(EXPERTS, HIDDEN, 48) / 5)

    def forward(self, x, ids, weights):
        out = torch.zeros_like(x)
        for index in range(EXPERTS):
            rows, slots = torch.where(ids == index)
            y = F.linear(F.silu(F.linear(x[rows], self.up[index])), self.down[index])
            out.index_add_(0, rows, y * weights[rows, slots, None])
        return out


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(HIDDEN, EXPERTS, bias=False), Stacks()

    def forward(self, x):
        tokens = x.flatten(0, -2)
        weights, ids = self.router(tokens).softmax(-1).topk(2)
        return self.experts(tokens, ids, weights).view_as(x)


def new_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(Stacked(), Listed())


def with_lora(model):
    torch.manual_seed(2)
    targets = {"target_modules": r"1\.experts\.\d\.[02]", "target_parameters": ["experts.up", "experts.down"]}
    return peft.inject_adapter_in_model(peft.LoraConfig(r=4, init_lora_weights=False, **targets), model)


@functools.cache
def rewritten():
    """Its copies share their plans, which saves most of the analyses."""
    moe_compiler.rewrite(model := new_model(), strict=True)
    return model


def prepared(form, seed=0):
    """Return a rewritten model, or a quantised one with LoRA."""
    model = copy.deepcopy(rewritten())
    model.load_state_dict(new_model(seed).state_dict())
    if form:
        assert len(moe_compiler.quantize(model, form).fused) == 2
    return with_lora(model) if form else model


def loss_of(model, step, rank, dtype=torch.float32):
    """Rank 0 has one token, and so an idle expert."""
    x = torch.randn(1 + 8 * rank, HIDDEN, generator=torch.Generator().manual_seed(10 * step + rank))
    return model(x.to(dtype)).float().square().sum()


def trained(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def gradients_of_one_process(model, step=0, dtype=torch.float32):
    model.zero_grad()
    sum(loss_of(model, step, rank, dtype) / WORLD for rank in range(WORLD)).backward()
    return {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in trained(model).items()}


def assert_close(got, want, tolerance):
    assert got.keys() == want.keys()
    got, want = (torch.cat([each[name].flatten().double() for name in want]) for each in (got, want))
    assert (error := (got - want).norm() / want.norm()) < tolerance, error


def assert_all_fused(model):
    calls = [(each.fused > 0, each.unfused) for each in moe_compiler.status(model).values()]
    assert calls == [(True, 0)] * 2, moe_compiler.status(model)


def assert_same_state(got, want):
    assert got.keys() == want.keys()
    assert all(
        got[key].dtype == each.dtype and torch.equal(got[key].float(), each.float()) for key, each in want.items()
    )


def check_ddp():
    """Each rank starts from other weights, so the codes and scales must come through DDP's broadcast."""
    for form in [None, *FORMATS]:
        model = prepared(form)
        want, state = gradients_of_one_process(copy.deepcopy(model)), copy.deepcopy(model.state_dict())
        for parameter in model.parameters() if RANK else ():
            parameter.data.zero_()
        wrapped = nn.parallel.DistributedDataParallel(model)
        loss_of(wrapped, 0, RANK).backward()
        assert_close({name: each.grad for name, each in trained(model).items()}, want, 1e-5)
        assert_same_state(get_model_state_dict(wrapped), state)
        set_model_state_dict(wrapped, state)
        assert_all_fused(model)


def sharded(model, **options):
    for module in (*model, model):
        fully_shard(module, **options)
    return model


def check_fsdp_with_mixed_precision():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for form in [None, *FORMATS]:
        model = prepared(form)
        twin = copy.deepcopy(model).bfloat16()
        loss_of(sharded(model, mp_policy=policy), 0, RANK).backward()  # first, since the two share their plans
        want = gradients_of_one_process(twin, dtype=torch.bfloat16)
        assert_close({name: each.grad.full_tensor() for name, each in trained(model).items()}, want, 1e-2)
        assert_all_fused(model)
    model = sharded(new_model())
    assert len(moe_compiler.rewrite(model).fused) == 2
    loss_of(model, 0, RANK).backward()
    want = gradients_of_one_process(new_model())
    assert_close({name: each.grad.full_tensor() for name, each in trained(model).items()}, want, 1e-5)
    assert_all_fused(model)


def check_state_dicts_under_fsdp():
    full = StateDictOptions(full_state_dict=True)
    for form in ["int4", "fp8_block"]:
        plain, source = prepared(form), sharded(prepared(form))
        want, target = copy.deepcopy(plain.state_dict()), prepared(form, seed=1)
        whole, other = get_model_state_dict(source, options=full), copy.deepcopy(target.state_dict())

        def assert_has(state, model=target, plain=plain):
            plain.load_state_dict(get_model_state_dict(model, options=full))
            assert_same_state(plain.state_dict(), state)
            with torch.no_grad():
                torch.testing.assert_close(loss_of(model, 0, 1), loss_of(plain, 0, 1))

        set_model_state_dict(sharded(target), dict(whole), options=full)
        assert_has(want)
        dcp.save(other, checkpoint_id=f"{FOLDER}/plain_{form}")  # in the documented dtypes, as every release writes
        dcp.load(state := get_model_state_dict(target), checkpoint_id=f"{FOLDER}/plain_{form}")
        set_model_state_dict(target, state)
        assert_has(other)
        from_first = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(target, {} if RANK else prepared(form).state_dict(keep_vars=True), options=from_first)
        assert_has(want)
        dcp.save(get_model_state_dict(target), checkpoint_id=f"{FOLDER}/sharded_{form}")
        dcp.load(other, checkpoint_id=f"{FOLDER}/sharded_{form}")
        assert_same_state(other, want)
        adapters = get_model_state_dict(target, options=StateDictOptions(ignore_frozen_params=True))
        assert {key for key in adapters if "format" not in key} == trained(target).keys()


def check_zero3():
    os.environ.update(DS_ACCELERATOR="cpu", RANK=str(RANK), LOCAL_RANK=str(RANK), WORLD_SIZE=str(WORLD))
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # which would need a compiler
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    stage = {"stage": 3, "reduce_bucket_size": 100_000, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True, "zero_optimization": stage}
    config["gradient_clipping"] = 0.0

    def wrapped(model, **more):
        optimizer = torch.optim.SGD(trained(model).values(), RATE / 10)
        return deepspeed.initialize(model=model, config=config | more, optimizer=optimizer)[0]

    def values(model):
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return {name: each.detach().float().clone() for name, each in trained(model).items()}

    def assert_trains_like(engine, twin, tolerance=1e-4, dtype=torch.float32):
        before = values(twin)
        for step in range(STEPS):
            engine.backward(loss_of(engine, step, RANK, dtype))
            engine.step()
            for name, gradient in gradients_of_one_process(twin, step, dtype).items():
                trained(twin)[name].data -= RATE / 10 * gradient
        changes = (
            {name: each - before[name] for name, each in values(model).items()} for model in (engine.module, twin)
        )
        assert_close(*changes, tolerance)
        assert_all_fused(engine.module)
        assert not any(each.numel() for each in engine.module.parameters())  # all are partitioned again

    assert_trains_like(wrapped(prepared(None)), new_model())
    assert_trains_like(wrapped(prepared("nf4")), prepared("nf4"))

    engine = wrapped(new_model())  # it has learnt the order of the modules before `rewrite`
    for _ in range(3):
        engine.backward(0 * loss_of(engine, 0, 1))
        engine.step()
    with pytest.warns(UserWarning, match="DeepSpeed's engine holds its weights"):
        assert not moe_compiler.quantize(engine.module, "int8").fused
    assert len(moe_compiler.rewrite(engine.module).fused) == 2
    assert_trains_like(engine, new_model())

    model = prepared(None)
    deepspeed.utils.set_z3_leaf_modules(model, [Listed])
    assert_trains_like(wrapped(model), new_model())

    deepspeed.zero.Init(module=(model := new_model()), config_dict_or_path=config)
    assert len(moe_compiler.rewrite(model).fused) == 2
    with pytest.raises(UserWarning, match="ZeRO-3 has partitioned"):
        model[0].experts(torch.ones(1, HIDDEN), torch.tensor([[0, 1]]), torch.ones(1, 2))
    moe_compiler.restore(model)
    assert len(moe_compiler.quantize(model, "int4").fused) == 2
    assert_trains_like(engine := wrapped(with_lora(model)), prepared("int4"))
    engine.save_checkpoint(FOLDER)
    assert engine.load_checkpoint(FOLDER)[0]

    model = prepared("fp8_block")
    twin = copy.deepcopy(model).bfloat16()
    engine = wrapped(model, bf16={"enabled": True})
    with torch.no_grad():
        torch.testing.assert_close(loss_of(engine, 0, 1, torch.bfloat16), loss_of(twin, 0, 1, torch.bfloat16))
    assert_all_fused(model)


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", f"file://{FOLDER}/rendezvous", datetime.timedelta(seconds=120), WORLD, RANK)
    for check in sys.argv[4:]:
        gc.freeze()  # as in conftest.py, so that the collections of analyses are quick
        with no_fallback(), sharing_analyses():
            globals()[f"check_{check}"]()
        print("passed", check, flush=True)
    dist.barrier()
    dist.destroy_process_group()
    gc.unfreeze()  # or Triton reports its frozen objects as leaks
