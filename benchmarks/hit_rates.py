"""Replay Granite's real routing through the cache's eviction rule: `python -m benchmarks.hit_rates [MODEL]`.

It gives the share of hits for each size of cache and each decay of the experts' scores. It needs no GPU.
"""

from __future__ import annotations

import argparse
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

from benchmarks.table import markdown

TOPICS = ("execmodel", "debugger", "formatstrings", "exceptions")  # the cache stays warm from one to the next
LENGTH = 512
SHARES = (1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4)
DECAYS = {"Least recently used (decay 0.5)": 0.5, "Decay 0.9": 0.9, "Decay 0.97": 0.97, "Least frequently used": 1.0}


@torch.no_grad()
def recorded_routing(name: str) -> tuple[np.ndarray, int]:
    """Return the experts that a model chooses on ordinary text, as `[tokens, layers, top_k]`, and their number."""
    model, tokenizer = (kind.from_pretrained(name) for kind in (transformers.AutoModel, transformers.AutoTokenizer))
    chosen: list[torch.Tensor] = []
    for path, module in model.float().named_modules():
        if path.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, arguments: chosen.append(arguments[1]))
    windows = []
    for topic in TOPICS:
        model(tokenizer(" ".join(topics[topic].split()), return_tensors="pt").input_ids[:, :LENGTH])
        windows.append(torch.stack(chosen, 1))
        chosen.clear()
    return torch.cat(windows).numpy(), model.config.num_local_experts


def hit_rate(routing: np.ndarray, experts: int, slots: int, decay: float) -> float:
    """Return the share of hits if the tokens are decoded one by one, and each miss evicts the lowest score."""
    layers = routing.shape[1]
    scores, slot_of, owner = np.zeros(layers * experts), np.full(layers * experts, -1), np.full(slots, -1)
    hits = 0
    for token in routing:
        for layer, chosen in enumerate(token):
            wanted = layer * experts + chosen
            scores[layer * experts : (layer + 1) * experts] *= decay
            scores[wanted] += 1
            missed = np.sort(wanted[slot_of[wanted] < 0])
            hits += len(wanted) - len(missed)
            worth = np.where(owner < 0, -1, scores[owner])
            worth[slot_of[np.setdiff1d(wanted, missed)]] = np.inf
            victims = worth.argsort(kind="stable")[: len(missed)]
            slot_of[owner[victims][owner[victims] >= 0]] = -1
            owner[victims], slot_of[missed] = missed, victims
    return hits / routing.size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    routing, experts = recorded_routing(parser.parse_args().model)
    table = [["Share of the experts cached", *(f"{share:.1%}" for share in SHARES)]]
    for name, decay in DECAYS.items():
        rates = (hit_rate(routing, experts, int(share * experts * routing.shape[1]), decay) for share in SHARES)
        table.append([name, *(f"{rate:.1%}" for rate in rates)])
    print(markdown(table))


if __name__ == "__main__":
    main()
