"""This module lists the calls that a mutant is tested with, and makes their arguments."""

import math
import random
from dataclasses import dataclass, replace

import torch

from tests.fuzz.bases import HIDDEN


@dataclass(frozen=True)
class Call:
    """A call gives the tokens' shape and routing, and the modes."""

    shape: tuple
    crowded: tuple = ()  # the experts that the tokens prefer, in order; none for an even routing
    spread: float = 0.02  # of crowded tokens; at this value all choose alike, so an expert's count is their number
    training: bool = True
    grad: bool = True
    flag: bool = False  # for the attribute of that name
    transposed: bool = False
    dtype: torch.dtype = torch.float32
    seed: int = 0

    def __str__(self):
        words = [f"tokens {self.shape}", f"crowding {self.crowded}" if self.crowded else "even"]
        words += ["train" if self.training else "eval", "grad" if self.grad else "no grad"]
        options = {"flag": self.flag, "transposed": self.transposed, "float64": self.dtype == torch.float64}
        return ", ".join(words + [word for word, is_set in options.items() if is_set])


def _along(axis, size, axes, others=1):
    return tuple(size if each == axis else others for each in range(axes))


def _shapes(mutant, rng):
    """Yield shapes, each with whether all its tokens must choose alike."""
    axes = mutant.axes
    for axis in range(axes):
        yield _along(axis, 0, axes, rng.choice([1, 2])), False
        yield _along(axis, 2, axes), False
        yield _along(axis, rng.randint(3, 5), axes), True
    yield (1,) * axes, False
    for size in mutant.sizes:
        if size > mutant.max_tokens:
            continue
        for axis in range(axes):
            # For a large size, the smaller calls stand for the side below it.
            for near in (size - 1, size, size + 1) if size < 1000 else (size, size + 1):
                yield _along(axis, near, axes), True
        if size < 1000:
            yield _along(rng.randrange(axes), size + 1, axes, 2), False
            yield _along(rng.randrange(axes), size, axes, 3), True
            yield _along(rng.randrange(axes), 2 * size, axes), True
        # A limit behind another, which is a share of the tokens, needs more of them.
        yield _along(rng.randrange(axes), min(4 * size + 3, mutant.max_tokens), axes), True


def calls_for(mutant, ids):
    """List calls at 0 and 1 tokens, and on both sides of each of the mutant's sizes. The router has `ids` ids."""
    rng, added = random.Random(mutant.seed), mutant.added
    may_transpose = "is_contiguous" in added or rng.random() < 0.1
    named = [expert for expert in mutant.named_experts if expert < ids]

    def crowd():
        order = rng.sample(range(ids), min(ids, 4))
        first = [rng.choice(named)] if named and rng.random() < 0.75 else []
        return tuple(dict.fromkeys(first + order))[:3]

    ordinary = (2, 3, 7) if mutant.axes == 3 else (3, 13)
    calls = [
        Call(ordinary, crowded=crowd() if is_skewed else (), spread=0.5, training=training, grad=grad)
        for is_skewed in (False, True)
        for training in (True, False)
        for grad in (True, False)
    ]
    for shape, is_crowded in dict.fromkeys(_shapes(mutant, rng)):
        grad = rng.random() < (0.5 if math.prod(shape) < 1000 else 0.2)
        calls.append(Call(shape, crowd() if is_crowded else (), training=rng.random() < 0.5, grad=grad))
    for number, call in enumerate(calls):
        flag, transposed = ".flag" in added and rng.random() < 0.5, may_transpose and rng.random() < 0.5
        calls[number] = replace(call, seed=number, flag=flag, transposed=transposed)
    if "float64" in added or rng.random() < 0.03:
        calls += [replace(call, dtype=torch.float64) for call in calls[::2]]
    return calls


def _centre(block, crowded):
    """Find a token for which the router prefers these experts."""
    if not hasattr(block, "router"):
        return torch.randn(HIDDEN)
    weight, bias = block.router.weight.detach().cpu().float(), block.router.bias
    logits = torch.zeros(len(weight))
    logits[list(crowded)] = torch.tensor([2.2, 1.6, 0.9])[: len(crowded)]
    if bias is not None:
        logits -= bias.detach().cpu().float()
    return torch.linalg.pinv(weight, rtol=0.05) @ logits


def arguments(block, call, nudge=0):
    """Make a call's arguments, on the CPU. Each `nudge` moves the tokens a little, in another direction."""
    torch.manual_seed(call.seed)
    if hasattr(block, "example") and len(call.shape) == 2:
        x, *others = block.example(*call.shape)
    else:
        x, others = torch.randn(*call.shape, HIDDEN), []
    if call.crowded:
        x.mul_(call.spread).add_(_centre(block, call.crowded))
    if nudge:
        x.mul_(1 + 1e-3 * torch.randn(x.shape, generator=torch.Generator().manual_seed(nudge)))
    if call.transposed:
        x = x.transpose(0, 1).contiguous().transpose(0, 1)
    return [
        each.to(call.dtype) if torch.is_tensor(each) and each.is_floating_point() else each for each in (x, *others)
    ]
