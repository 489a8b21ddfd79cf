"""Run another NVIDIA card's kernels on the GPU at hand. That shows their results, and says little about their speed."""

import os

import torch

from moe_compiler.lowering.schedule.target import TARGETS
from moe_compiler.runtime import loader

OLDER_THAN_HOPPER = ("sm_80", "sm_86", "sm_89")


def run_as(card):
    """Give this process a card's schedules. For an older card, Triton also picks that card's instructions."""
    if card in OLDER_THAN_HOPPER:  # ptxas still assembles them for the real GPU
        os.environ["TRITON_OVERRIDE_ARCH"] = card.replace("_", "")
    elif card != "sm_120":
        raise ValueError(f"expected one of {', '.join(OLDER_THAN_HOPPER)} and sm_120, got {card!r}")
    loader.target_for = lambda *_: TARGETS[card]


def this_card():
    return loader.target_of(torch.device("cuda", torch.cuda.current_device()))
