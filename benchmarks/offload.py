"""Time experts in host memory against the link that they cross: `python -m benchmarks.offload [--only block]`.

`block` times one block for one token, at forced hit rates. `accelerate` compares a cold bf16 block with accelerate's
offloading. `model` generates, reads a prompt and trains with GPT-OSS-120B, and `qlora` trains Qwen3-30B in 12 GB.
`loading` gives the peak memory of `from_pretrained`. The weights are random. The method is in docs/performance.md.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import accelerate
import peft
import torch
from torch import Tensor, nn

import moe_compiler
from benchmarks.models import generate
from benchmarks.quantized_models import (
    Setting,
    assert_all_ran_fused,
    peak_gigabytes,
    random_model,
    show,
    wall_ms,
    with_lora,
)
from benchmarks.table import markdown
from benchmarks.timing import capture, environment, replay_us

BIG, QWEN = Setting("gpt-oss-120b", is_smoke=False), Setting("qwen3-30b", is_smoke=False)
HIT_RATES = (0.25, 0.5, 0.75, 0.85, 1.0)
STEPS = 200


def hold_to(gigabytes: float) -> None:
    torch.cuda.set_per_process_memory_fraction(min(gigabytes * 1e9 / torch.cuda.mem_get_info()[1], 1))


def link_rate() -> float:
    """Return the bytes that a copy from pinned memory moves in a millisecond."""
    source = torch.ones(2**29, dtype=torch.uint8).pin_memory()
    copy_once = partial(torch.empty_like(source, device="cuda").copy_, source, non_blocking=True)
    rate = source.nbytes / statistics.median(wall_ms(copy_once) for _ in range(9))
    show("the link", rate / 1e6, "GB/s")
    return rate


def counts(model: nn.Module) -> Tensor:
    """Return the hits and the misses of all blocks."""
    return torch.tensor([[each.cache_hits, each.cache_misses] for each in moe_compiler.status(model).values()]).sum(0)


def forced_calls(config: Any, hit_rate: float, steps: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Return one token's arguments for each step. This share of its experts stays, and the others take turns."""
    top_k, calls = config.num_experts_per_tok, []
    cold = itertools.cycle(range(top_k, 128))
    x, weights = (torch.randn(1, size, device="cuda").bfloat16() for size in (config.hidden_size, top_k))
    for step in range(steps):
        kept = round((step + 1) * top_k * hit_rate) - round(step * top_k * hit_rate)
        ids = [*range(kept), *itertools.islice(cold, top_k - kept)]
        calls.append((x, torch.tensor([ids], device="cuda"), weights))
    return calls


def one_block(setting: Setting, side: str) -> tuple[nn.Module, Any, int]:
    """Return one block's experts, the model's config, and the bytes of one expert."""
    model = random_model(setting, side, num_hidden_layers=1, vocab_size=64)
    experts = model.model.layers[0].mlp.experts
    return experts, model.config, sum(each.nbytes for each in experts.state_dict().values()) // 128


def offloaded(experts: nn.Module, cache_bytes: int, example: tuple[Tensor, ...]) -> nn.Module:
    moe_compiler.offload(other := copy.deepcopy(experts), cache_bytes=cache_bytes, example_inputs=example)
    return other


@torch.no_grad()
def block(setting: Setting) -> None:
    """Show the time of one block in a CUDA graph, over the resident time plus that of the missed bytes."""
    hold_to(24)
    resident, config, size = one_block(setting, "quantized")
    other = offloaded(resident, 32 * size, example := forced_calls(config, 0, 1)[0])
    resident(*example), other(*example)
    rate = link_rate()
    for hit_rate in HIT_RATES:
        calls, results = forced_calls(config, hit_rate, STEPS), [[], []]
        graphs = [
            capture(lambda *call, side=side, kept=kept: kept.append(side(*call)), calls)[0]
            for side, kept in zip((resident, other), results, strict=True)
        ]
        base, taken = (replay_us(graph, 0.2) / STEPS for graph in graphs)
        before = counts(other)
        graphs[1].replay()
        hits, misses = (counts(other) - before).tolist()
        assert all(map(torch.equal, *results)), "the results differ"
        floor, name = (
            base + 1e3 * misses * size / rate / STEPS,
            f"{setting.model}, {hits / (hits + misses):.0%} hits",
        )
        if misses:
            show(f"{name}: {taken:.1f} us, over the floor of {floor:.1f}", taken / floor, "x", "at most 1.05")
        else:
            show(f"{name}: over the resident {base:.1f} us", taken - base, "us", "at most 8")


@torch.no_grad()
def against_accelerate() -> None:
    """Show the wall time of eager calls of one bf16 block, in which no expert is ever a hit."""
    hold_to(24)
    stock, config, size = one_block(QWEN, "stock")
    calls = forced_calls(config, 0, 10)
    ours = offloaded(stock, config.num_experts_per_tok * size, calls[0])
    accelerate.cpu_offload(stock.cpu(), torch.device("cuda"))
    mine, theirs = (statistics.median(wall_ms(partial(side, *call)) for call in calls) for side in (ours, stock))
    assert not counts(ours)[0]
    show(f"cold bf16 block: accelerate's {theirs:.0f} ms, over our {mine:.2f}", theirs / mine, "x", "at least 80")


class OneMissInFour:
    """Forces all routers, through a bias that they share, to choose three experts that stay and one that takes turns.

    It is a logits processor, so `generate` calls it after each token, and the model itself is unchanged.
    """

    def __init__(self, routers: list[nn.Module]) -> None:
        biases = torch.eye(128, device="cuda", dtype=torch.bfloat16)[3:]
        biases[:, :3] = 1
        self._turns, self.bias = itertools.cycle(100 * biases), nn.Parameter(100 * biases[-1])
        for router in routers:
            router.bias = self.bias

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self.bias.copy_(next(self._turns))
        return scores


def show_over_the_link(name: str, work: Callable[[], object], busy_ms: float) -> None:
    peak = peak_gigabytes(work)
    taken = statistics.median(wall_ms(work) for _ in range(3))
    show(f"{name} ({peak:.1f} GB): {taken:.0f} ms, over the link's {busy_ms:.0f}", taken / busy_ms, "x", "at most 1.15")


def big_model() -> None:
    """Show GPT-OSS-120B's speed in 24 GB, with a cache of the default size."""
    hold_to(24)
    model = random_model(BIG, "offloaded")
    show_generation(model)
    show_whole_layers(model, link_rate())


def show_generation(model: nn.Module) -> None:
    """Show the speed of `generate` with a static cache. It is the difference of two lengths, without the prompt."""
    ids, layers = torch.randint(40000, (1, 32), device="cuda"), model.model.layers
    forcing = OneMissInFour([layer.mlp.router for layer in layers])
    many, few = (partial(generate, model, ids, count, True, logits_processor=[forcing]) for count in (68, 4))
    show("first call of `generate`", wall_ms(many) / 1e3, "s")
    many(), few()
    tallies, times = [counts(model)], []
    for work in (many, few) * 3:
        times.append(wall_ms(work))
        tallies.append(counts(model))
    hits, misses = ((tallies[-2] - tallies[-3]) - (tallies[-1] - tallies[-2])).tolist()
    speed = 64e3 / (statistics.median(times[::2]) - statistics.median(times[1::2]))
    show(f"static cache, {hits / (hits + misses):.0%} hits", speed, "tokens/s", "at least 55")
    forcing.bias.data.zero_()


def show_whole_layers(model: nn.Module, rate: float) -> None:
    """Show the times of a prompt and of a training step, over those for which the link must be busy."""
    ids, layers = torch.randint(40000, (1, 4096), device="cuda"), model.model.layers
    cache = layers[0].mlp.experts.fused_weights.cache
    pool = cache.pool_of(cache.layers[0])
    share = pool.slots / (len(layers) * pool.layout.experts)
    show(f"the cache, {share:.0%} of the experts", pool.memory.nbytes / 1e9, "GB")
    layer_ms = (1 - share) * pool.layout.size / rate
    with torch.no_grad():
        show_over_the_link("prompt of 4,096", partial(model, ids, logits_to_keep=1), len(layers) * layer_ms)
    model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]))
    # At each turn between forward and backward, the two buffers already hold the layers that come first.
    show_over_the_link("LoRA step of 2,048", training_step(model.train(), ids), 2 * (len(layers) - 2) * layer_ms)
    assert_all_ran_fused(model)


def training_step(model: nn.Module, ids: Tensor) -> Callable[[], None]:
    """Return a function that takes a step of AdamW on 2,048 tokens. It has run once."""
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-5, fused=True)

    def step() -> None:
        (loss := model(ids[:, :2048], labels=ids[:, :2048], use_cache=False).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert loss.isfinite()

    step()
    return step


def qlora() -> None:
    """Show the peak memory of a QLoRA step on Qwen3-30B's experts, in a process that is held to 12 GB."""
    hold_to(12)
    model = random_model(QWEN, "offloaded", cache_bytes=2**26)
    model.gradient_checkpointing_enable()
    step = training_step(model := with_lora(model, rank=4), torch.randint(40000, (1, 2048), device="cuda"))
    show("Qwen3-30B, QLoRA of rank 4 on 2,048 tokens, peak", peak_gigabytes(step), "GB", "within 12")
    show("its step", min(wall_ms(step) for _ in range(2)), "ms")
    assert_all_ran_fused(model)


def write_checkpoint(folder: Path) -> None:
    """Save four layers of Qwen3-30B in bf16."""
    random_model(QWEN, "stock", num_hidden_layers=4, vocab_size=64).save_pretrained(folder)


def loading(folder: Path, format: str | None) -> None:
    """Show the peak memory of `from_pretrained`. A tiny model goes first, so that imports and set-up do not count."""
    random_model(QWEN._replace(is_smoke=True), "stock", num_experts=8).save_pretrained(folder / "tiny")
    load = partial(moe_compiler.from_pretrained, quantize=format, offload=True, cache_bytes="100MB")
    load(folder / "tiny")
    Path("/proc/self/clear_refs").write_text("5")  # this resets the peak
    before, models = peak_host_bytes(), []
    on_gpu = peak_gigabytes(lambda: models.append(load(folder)))
    sizes = [each.mlp.experts.fused_weights.layout.size for each in models[0].model.layers]
    name, limit = f"loading {sum(sizes) / 1e9:.2f} GB of {format or 'bf16'} experts", 1.1 * sum(sizes) + max(sizes)
    show(f"{name}, host's peak", (peak_host_bytes() - before) / 1e9, "GB", f"at most {limit / 1e9:.2f}")
    show("the GPU's peak, with the cache and the buffers", on_gpu, "GB")


def peak_host_bytes() -> int:
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return 1024 * int(line.split()[1])


def in_a_process(job: Callable[[], None]) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # its end frees all memory
        pool.submit(job).result()


def all_loading() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder))
        for format in (None, "int4"):
            in_a_process(partial(loading, Path(folder), format))


PARTS = {
    "block": [partial(block, BIG), partial(block, QWEN)],
    "accelerate": [against_accelerate],
    "model": [big_model],
    "qlora": [qlora],
    "loading": [all_loading],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    print(f"{environment()}\n\n{markdown([['Work', 'Measured', 'Target']])}", flush=True)
    for job in (job for part in args.only for job in PARTS[part]):
        in_a_process(job)


if __name__ == "__main__":
    main()
