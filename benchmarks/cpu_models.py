"""Tokens a second of a whole model on the CPU, stock and rewritten: `python -m benchmarks.cpu_models [MODEL]`.

The model is in bf16, and only its experts are quantised. Generation is greedy, from a prompt of 16 tokens.
"""

from __future__ import annotations

import argparse
import statistics
import time
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import moe_compiler
from benchmarks.table import markdown

PROMPT, SHORT_PROMPT, NEW_TOKENS, ROUNDS = 512, 16, 32, 3


def loaded(name: str, form: str) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    if form != "stock":
        report = moe_compiler.rewrite(model) if form == "bf16" else moe_compiler.quantize(model, form)
        assert report.fused and not report.declined
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # out of the mapped file, and into memory
    return model


def seconds(model: Any, ids: torch.Tensor, new_tokens: int) -> float:
    start = time.perf_counter()
    model.generate(ids, min_new_tokens=new_tokens, max_new_tokens=new_tokens, do_sample=False)
    return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--formats", nargs="+", default=["bf16", "int4"])
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer(" ".join(topics["execmodel"].split()), return_tensors="pt").input_ids[:, :PROMPT]
    models = {form: loaded(options.model, form) for form in ["stock", *options.formats]}
    rates: dict[str, list[tuple[float, float]]] = {form: [] for form in models}
    for model in models.values():
        seconds(model, ids[:, :SHORT_PROMPT], 2)
    for _ in range(ROUNDS):  # the models take turns, since a CPU's speed drifts
        for form, model in models.items():
            first, whole = (seconds(model, ids[:, :SHORT_PROMPT], count) for count in (1, 1 + NEW_TOKENS))
            rates[form].append((NEW_TOKENS / (whole - first), ids.shape[1] / seconds(model, ids, 1)))
    medians = {form: [statistics.median(each) for each in zip(*own, strict=True)] for form, own in rates.items()}
    table = [["Experts", "Generating, tokens/s", f"A prompt of {ids.shape[1]}, tokens/s"]]
    for form, own in medians.items():
        table.append(
            [form, *(f"{it:.1f} ({it / stock:.2f}x)" for it, stock in zip(own, medians["stock"], strict=True))]
        )
    print(f"torch {torch.__version__}, transformers {transformers.__version__}, {torch.get_num_threads()} threads")
    print(markdown(table))


if __name__ == "__main__":
    main()
