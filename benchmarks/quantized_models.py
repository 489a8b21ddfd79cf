"""Run real-sized models with random quantised experts: `python -m benchmarks.quantized_models [--model qwen3-30b]`.

`qlora` gives the peak memory of generation and of a QLoRA step, and the time of that step. `block` times one block's
LoRA step. `eager` and `static` time `generate` beside stock transformers in bf16; a static cache makes it compile.
"""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import peft
import torch
import transformers
from torch import nn
from torch.profiler import ProfilerActivity, profile

import moe_compiler
from benchmarks.models import generate
from benchmarks.table import markdown, markdown_row
from benchmarks.timing import environment

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_QWEN3 = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_hidden_layers": 48}
_QWEN3 |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
MODELS = {  # the configuration, and the format of the experts
    "gpt-oss-20b": (partial(transformers.GptOssConfig, num_local_experts=32, num_hidden_layers=24), "mxfp4"),
    "gpt-oss-120b": (transformers.GptOssConfig, "mxfp4"),
    "qwen3-30b": (partial(transformers.Qwen3MoeConfig, **_QWEN3), "int4"),
}
SMOKE = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64, "num_hidden_layers": 2}
SMOKE |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 64}
SIDES = ("stock", "rewritten", "quantized")  # the first two are in bf16
TARGETS = {"gpt-oss-20b": {"generation": "under 16", "step": "under 24", "block": "at most 1.3"}}


class Setting(NamedTuple):
    model: str
    is_smoke: bool

    def target(self, name: str) -> str:
        return TARGETS.get(self.model, {}).get(name, "")


def random_model(setting: Setting, side: str, cache_bytes: int | None = None, **sizes: int) -> nn.Module:
    """Build a model with random weights. A quantised one never has 16-bit experts, and may be "offloaded"."""
    make_config, format = MODELS[setting.model]
    config = make_config(**(SMOKE if setting.is_smoke else {}) | sizes)
    torch.manual_seed(0)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if side != "stock":
        report = moe_compiler.quantize(model, format) if side != "rewritten" else moe_compiler.rewrite(model)
        assert len(report.fused) == config.num_hidden_layers, report
    model.to_empty(device="cpu" if side == "offloaded" else DEVICE)
    if side == "offloaded":
        moe_compiler.offload(model, DEVICE, cache_bytes)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(DEVICE)
    for name, tensor in model.state_dict().items():  # these have the dtypes of codes and scales, and are no copies
        values = tensor if tensor.device.type == DEVICE else torch.empty_like(tensor, device=DEVICE)
        if name.endswith(".format"):
            continue
        if tensor.dtype == torch.uint8:  # MXFP4's scales
            values.random_(119, 121)
        elif tensor.dtype == torch.int16:  # 4-bit codes
            values.random_(-(2**15), 2**15)
        elif "norm" in name:
            values.fill_(1)
        else:
            values.normal_(std=0.004 if "scale" in name else 0.02)
        tensor.copy_(values)
    return model.eval()


def with_lora(model: nn.Module, rank: int = 16) -> nn.Module:
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=[], target_parameters=experts)).train()


def assert_all_ran_fused(model: nn.Module) -> None:
    blocks = moe_compiler.status(model).values()
    assert any(block.fused for block in blocks) and not any(block.unfused for block in blocks), blocks


def peak_gigabytes(work: Callable[[], object]) -> float:
    """Run `work`, and return the GPU's peak memory. Without a GPU, return NaN."""
    gc.collect()
    if DEVICE == "cpu":
        work()
        return float("nan")
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() / 1e9


def wall_ms(work: Callable[[], object]) -> float:
    """Return the wall time of one run of `work`, from an idle device to an idle device."""
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return 1e3 * (time.perf_counter() - start)


def device_ms(work: Callable[[], object]) -> float:
    """Return the summed time of the kernels that `work` launches. Without a GPU, return NaN."""
    if DEVICE == "cpu":
        return float("nan")
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        wall_ms(work)
    return sum(event.self_device_time_total for event in trace.key_averages()) / 1e3


def show(name: str, value: float, unit: str, target: str = "") -> None:
    print(markdown_row([name, f"{value:.2f} {unit}", target]), flush=True)


def qlora(setting: Setting) -> None:
    """Show the peak memory of generation and of a QLoRA step, and the time of the step's forward and backward."""
    model, tokens = random_model(setting, "quantized"), 16 if setting.is_smoke else 2048
    ids = torch.randint(model.config.vocab_size, (1, tokens), device=DEVICE)
    peak = peak_gigabytes(partial(generate, model, ids[:, :128], 8))
    show("generation, peak", peak, "GB", setting.target("generation"))
    model.gradient_checkpointing_enable()
    model = with_lora(model)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)

    def backward() -> torch.Tensor:
        (loss := model(ids, labels=ids, use_cache=False).loss).backward()
        return loss

    def steps() -> None:
        for _ in range(2):  # the second has the optimiser's state
            assert backward().isfinite()
            optimizer.step()
            optimizer.zero_grad()

    show(f"QLoRA step of {tokens:,} tokens, rank 16, AdamW, peak", peak_gigabytes(steps), "GB", setting.target("step"))
    show("its forward and backward, wall time", min(wall_ms(backward) for _ in range(3)), "ms")
    show("the same, device time", device_ms(backward), "ms")
    assert_all_ran_fused(model)


def block_steps(setting: Setting, side: str, tokens: int, repeats: int) -> Callable[[], None]:
    """Return a function that takes `repeats` LoRA steps of one block. It has run once."""
    model = with_lora(random_model(setting, side, num_hidden_layers=1, vocab_size=64))
    mlp = model.get_base_model().model.layers[0].mlp
    x = torch.randn(1, tokens, model.config.hidden_size, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    leaves, d_out = [x, *(each for each in mlp.parameters() if each.requires_grad)], torch.randn_like(x)

    def steps() -> None:
        for _ in range(repeats):
            out = mlp(x)
            gradients = torch.autograd.grad(out[0] if isinstance(out, tuple) else out, leaves, d_out)
        assert gradients[0].isfinite().all()

    steps()
    assert_all_ran_fused(model)
    return steps


def block(setting: Setting) -> None:
    """Show the wall time of one block's LoRA step, in bf16 and quantised. The two take five turns each."""
    tokens, repeats = (16, 1) if setting.is_smoke else (8192, 20)
    sides = [block_steps(setting, side, tokens, repeats) for side in ("rewritten", "quantized")]
    turns = [[wall_ms(steps) / repeats for steps in sides] for _ in range(5)]
    plain, packed = map(statistics.median, zip(*turns, strict=True))
    show(f"one block's LoRA step of {tokens:,} tokens, bf16", plain, "ms")
    show("the same, quantised", packed, "ms")
    show("quantised over bf16", packed / plain, "x", setting.target("block"))


def decode(setting: Setting, side: str, is_static: bool) -> None:
    """Show the time for each generated token. It is the difference of two lengths, so the prompt does not count."""
    model, name = random_model(setting, side), f"{side}, {'static cache' if is_static else 'eager'}"
    prompt = torch.randint(min(model.config.vocab_size, 40000), (1, 32), device=DEVICE)
    extra = 2 if setting.is_smoke else 32
    many, some, few = (partial(generate, model, prompt, count, is_static) for count in (4 + extra, 12, 4))
    show(f"{name}: first call of `generate`", wall_ms(many) / 1e3, "s")
    many(), few()
    longer, shorter = map(min, zip(*((wall_ms(many), wall_ms(few)) for _ in range(3)), strict=True))
    show(f"{name}: a token, wall time", (longer - shorter) / extra, "ms")
    show(f"{name}: a token, device time", (device_ms(some) - device_ms(few)) / 8, "ms")
    if side != "stock":
        assert_all_ran_fused(model)


def main() -> None:
    parts = ("qlora", "block", "eager", "static")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="gpt-oss-20b")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES, help="for `eager` and `static`")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, on any device")
    args = parser.parse_args()
    if DEVICE == "cpu" and not args.smoke:
        parser.error("there is no GPU; --smoke runs without one")
    jobs = {"qlora": [qlora], "block": [block]}
    jobs |= {
        part: [partial(decode, side=side, is_static=part == "static") for side in args.sides] for part in parts[2:]
    }
    print(f"{environment() if DEVICE == 'cuda' else 'CPU'}, transformers {transformers.__version__}\n")
    print(markdown([[f"{args.model} in {MODELS[args.model][1]}", "Measured", "Target"]]), flush=True)
    for job in (job for part in args.only for job in jobs[part]):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # its end frees the GPU's memory
            pool.submit(job, Setting(args.model, args.smoke)).result()


if __name__ == "__main__":
    main()
