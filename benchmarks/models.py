"""Time whole models in bf16 with random weights, as transformers runs them and after `rewrite`.

`python -m benchmarks.models`. The method is in docs/performance.md.
"""

from __future__ import annotations

import itertools
import multiprocessing
import os
import statistics
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers

import moe_compiler
from benchmarks.table import markdown
from benchmarks.timing import environment, wall_us

BATCH, LENGTH, PROMPT, NEW_TOKENS = 4, 2048, 32, 24
ROUNDS = 5  # the host's speed drifts by more than eager decoding gains, so the models take turns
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


@torch.no_grad()
def measure(name: str, is_ours: bool, ready: Any, turn: Any) -> dict[str, list[float]]:
    """Milliseconds for the prefill, and for each generated token. Compiles beside the others, and times alone."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "4"
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(MODELS[name], dtype=torch.bfloat16).eval()
        long, short = torch.randint(2, 40000, (BATCH, LENGTH)), torch.randint(2, 40000, (1, PROMPT))
    forwards = {"eager": model, "compiled": torch.compile(model, dynamic=False)}

    def prefill(mode: str) -> None:
        forwards[mode](long, use_cache=False)

    def generate(mode: str, count: int) -> None:
        """With a static cache, transformers compiles the decoding step."""
        cache = {"cache_implementation": "static"} if mode == "compiled" else {}
        model.generate(short, min_new_tokens=count, max_new_tokens=count, do_sample=False, pad_token_id=0, **cache)

    def times(mode: str) -> tuple[float, float]:
        many, few = (wall_us(generate, [(mode, count)], 0.2) for count in (4 + NEW_TOKENS, 4))
        return wall_us(prefill, [(mode,)], 0.4) / 1e3, (many - few) / NEW_TOKENS / 1e3

    try:
        if is_ours:
            moe_compiler.rewrite(model, strict=True)
        for mode in forwards:
            prefill(mode), generate(mode, 4 + NEW_TOKENS), generate(mode, 4)
        torch.cuda.synchronize()
        rounds = []
        for _ in range(ROUNDS):
            ready.wait()
            with turn:
                rounds.append({mode: times(mode) for mode in forwards})
    except Exception:
        traceback.print_exc()
        ready.abort()  # or the others would wait for ever
        raise
    print(name, "ours" if is_ours else "default", rounds, file=sys.stderr, flush=True)
    return {
        mode: [statistics.median(column) for column in zip(*(each[mode] for each in rounds), strict=True)]
        for mode in forwards
    }


def main() -> None:
    cases = [(name, is_ours) for name in MODELS for is_ours in (False, True)]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        ready, turn = manager.Barrier(len(cases)), manager.Lock()
        results = {case: pool.submit(measure, *case, ready, turn) for case in cases}
    table = [["Model", "Mode", f"Prefill of {BATCH}x{LENGTH}", "Decode, for each token"]]
    for name, mode in itertools.product(MODELS, ("eager", "compiled")):
        pairs = zip(*(results[name, is_ours].result()[mode] for is_ours in (False, True)), strict=True)
        table.append([name, mode, *(f"{theirs / ours:.2f}x ({theirs:.1f} to {ours:.1f} ms)" for theirs, ours in pairs)])
    print(f"{environment()}, transformers {transformers.__version__}\n\n{markdown(table)}")


if __name__ == "__main__":
    main()
