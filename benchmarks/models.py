"""Time whole models in bf16 with random weights, as transformers runs them and after `rewrite`.

`python -m benchmarks.models`. The method is in docs/performance.md.
"""

from __future__ import annotations

import multiprocessing
import os
from typing import Any

import torch
import transformers

import moe_compiler
from benchmarks.table import markdown
from benchmarks.timing import environment, wall_us

BATCH, LENGTH, PROMPT, NEW_TOKENS = 4, 2048, 32, 32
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
def measure(name: str, is_ours: bool, is_compiled: bool, turn: Any) -> tuple[float, float]:
    """Milliseconds for the prefill, and for each generated token. Compiles beside the others, and times in its turn."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "4"
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(MODELS[name], dtype=torch.bfloat16).eval()
        long, short = torch.randint(2, 40000, (BATCH, LENGTH)), torch.randint(2, 40000, (1, PROMPT))
    if is_ours:
        moe_compiler.rewrite(model, strict=True)
    forward = torch.compile(model, dynamic=False) if is_compiled else model
    options = {"cache_implementation": "static", "max_cache_len": 2 * (PROMPT + NEW_TOKENS)} if is_compiled else {}

    def prefill() -> None:
        forward(long, use_cache=False)

    def generate(count: int) -> None:
        model.generate(short, min_new_tokens=count, max_new_tokens=count, do_sample=False, pad_token_id=0, **options)

    def times() -> tuple[float, float]:
        few, many = (wall_us(generate, [(count,)], 0.3) for count in (4, 4 + NEW_TOKENS))
        return wall_us(prefill, [()], 0.5) / 1e3, (many - few) / NEW_TOKENS / 1e3

    try:
        prefill(), generate(4 + NEW_TOKENS), generate(4)
        torch.cuda.synchronize()
    finally:
        turn[0].wait()
    with turn[1]:
        return times()


def main() -> None:
    cases = [
        (name, is_ours, is_compiled) for name in MODELS for is_compiled in (False, True) for is_ours in (False, True)
    ]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(len(cases) // 2) as pool:
        results = {}
        for start in (0, len(cases) // 2):
            part, turn = cases[start : start + len(cases) // 2], (manager.Barrier(len(cases) // 2), manager.Lock())
            results |= dict(
                zip(part, pool.starmap(measure, [(*case, turn) for case in part], chunksize=1), strict=True)
            )
    table = [["Model", "Mode", f"Prefill of {BATCH}x{LENGTH}", "Decode, for each token"]]
    for name, _, is_compiled in cases[::2]:
        pairs = zip(results[name, False, is_compiled], results[name, True, is_compiled], strict=True)
        cells = [f"{theirs / ours:.2f}x ({theirs:.1f} to {ours:.1f} ms)" for theirs, ours in pairs]
        table.append([name, "compiled" if is_compiled else "eager", *cells])
    print(f"{environment()}, transformers {transformers.__version__}\n\n{markdown(table)}")


if __name__ == "__main__":
    main()
