"""Time whole models in bf16 with random weights, as transformers runs them and after `rewrite`.

`python -m benchmarks.models [--only eager]`. The method is in docs/performance.md.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
import transformers

import moe_compiler
from benchmarks.table import markdown
from benchmarks.timing import environment, wall_us

BATCH, LENGTH, PROMPT, NEW_TOKENS = 4, 2048, 32, 24
ROUNDS = 7  # the host's speed drifts, so the two sides take turns
_COMMON = {"num_attention_heads": 16, "num_experts_per_tok": 8, "max_position_embeddings": 4096}
MODELS = {
    "Granite 1B-A400M": transformers.GraniteMoeConfig(
        vocab_size=49155,
        hidden_size=1024,
        intermediate_size=512,
        num_hidden_layers=24,
        num_key_value_heads=8,
        num_local_experts=32,
        tie_word_embeddings=True,
        **_COMMON,
    ),
    "OLMoE 1B-7B": transformers.OlmoeConfig(
        vocab_size=50304, hidden_size=2048, intermediate_size=1024, num_hidden_layers=16, num_experts=64, **_COMMON
    ),
}


Turn = tuple[float, float]  # milliseconds for the prefill, and for each generated token
Turns = dict[tuple[str, bool], list[Turn]]  # by the model's name, and whether it is rewritten


def generate(model: Any, prompt: torch.Tensor, count: int, is_static: bool = False, **options: Any) -> None:
    """Generate exactly `count` tokens, greedily. With a static cache, transformers compiles the decoding."""
    options |= {"cache_implementation": "static"} if is_static else {}
    model.generate(prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False, pad_token_id=0, **options)


class Side:
    """One model, ready to be timed."""

    def __init__(self, name: str, is_ours: bool, is_compiled: bool) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.model = transformers.AutoModelForCausalLM.from_config(MODELS[name], dtype=torch.bfloat16).eval()
            self.long, self.short = torch.randint(2, 40000, (BATCH, LENGTH)), torch.randint(2, 40000, (1, PROMPT))
        if is_ours:
            moe_compiler.rewrite(self.model, strict=True)
        self.forward = torch.compile(self.model, dynamic=False) if is_compiled else self.model
        self.generate = partial(generate, self.model, self.short, is_static=is_compiled)
        self.prefill(), self.generate(4 + NEW_TOKENS), self.generate(4)
        torch.cuda.synchronize()

    @torch.no_grad()
    def prefill(self) -> None:
        self.forward(self.long, use_cache=False)

    def turn(self) -> Turn:
        many, few = (wall_us(self.generate, [(count,)], 0.2) for count in (4 + NEW_TOKENS, 4))
        return wall_us(self.prefill, [()], 0.4) / 1e3, (many - few) / NEW_TOKENS / 1e3


def eager() -> Turns:
    """Eager decoding is bound by the host, and one process can be slower than another, so both sides share one."""
    turns: Turns = {}
    for name in MODELS:
        sides = {is_ours: Side(name, is_ours, is_compiled=False) for is_ours in (False, True)}
        for _ in range(ROUNDS):
            for is_ours, side in sides.items():
                turns.setdefault((name, is_ours), []).append(side.turn())
    return turns


def compiled() -> Turns:
    """Each model compiles in a process of its own, beside the others, and is timed alone."""
    cases = [(name, is_ours) for name in MODELS for is_ours in (False, True)]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        ready, lock = manager.Barrier(len(cases)), manager.Lock()
        results = {case: pool.submit(_compiled_turns, *case, ready, lock) for case in cases}
    return {case: result.result() for case, result in results.items()}


def _compiled_turns(name: str, is_ours: bool, ready: Any, lock: Any) -> list[Turn]:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "4"
    try:
        side, turns = Side(name, is_ours, is_compiled=True), []
        for _ in range(ROUNDS):
            ready.wait()
            with lock:
                turns.append(side.turn())
    except Exception:
        traceback.print_exc()
        ready.abort()  # or the others would wait for ever
        raise
    return turns


def _cell(theirs: tuple[float, ...], ours: tuple[float, ...]) -> str:
    before, after = statistics.median(theirs), statistics.median(ours)
    ratios = [first / second for first, second in zip(theirs, ours, strict=True)]
    return f"{before / after:.2f}x ({before:.1f} to {after:.1f} ms; turns {min(ratios):.2f}x to {max(ratios):.2f}x)"


def main() -> None:
    modes = {"compiled": compiled, "eager": eager}  # in this order, since `eager` keeps its memory
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=modes)
    only = parser.parse_args().only
    table = [["Model", "Both sides", f"Prefill of {BATCH}x{LENGTH}", "Decode, for each token"]]
    for mode in [only] if only else modes:
        turns = modes[mode]()
        for name in MODELS:
            columns = (zip(*turns[name, is_ours], strict=True) for is_ours in (False, True))
            table.append([name, mode, *map(_cell, *columns)])
    print(f"{environment()}, transformers {transformers.__version__}\n\n{markdown(table)}")


if __name__ == "__main__":
    main()
