"""A block whose routing the tokens dictate, and a comparison of gradients that tells None from zeros."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.helpers import assert_close_gradients


class Steered(nn.Module):
    """Skips idle experts. A token chooses the two experts whose numbers its largest features have."""

    count, hidden = 4, 48

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(self.hidden, self.count, bias=False)
        self.experts = nn.ModuleList(self.make_expert() for _ in range(self.count))
        nn.init.eye_(self.router.weight)

    def make_expert(self):
        return nn.Sequential(nn.Linear(self.hidden, 24), nn.GELU(), nn.Linear(24, self.hidden))

    def route(self, x):
        return self.router(x).softmax(-1).topk(2)

    def add_expert(self, out, expert, x, token, weight):
        return out.index_add(0, token, (expert(x[token]) * weight).to(out.dtype)) if len(token) else out

    def mix(self, x, weights, ids):
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(ids == index)
            out = self.add_expert(out, expert, x, token, weights[token, slot, None])
        return out

    def forward(self, x):
        return self.mix(x, *self.route(x))


class ByTask(Steered):
    """The caller names the experts that the whole batch runs through."""

    def forward(self, x, ids):
        weights, total = self.router(x)[:, ids].sigmoid(), torch.zeros_like(x)
        for slot, index in enumerate(ids.tolist()):
            total = total + self.experts[index](x) * weights[:, slot, None]
        return total


class CheckpointsItsExperts(ByTask):
    def forward(self, x, ids):
        weights, total = self.router(x)[:, ids].softmax(-1), torch.zeros_like(x)
        for slot, index in enumerate(ids.tolist()):
            total = total + checkpoint(self.experts[index], x, use_reentrant=False) * weights[:, slot, None]
        return total


class Stacked(Steered):
    """Has stacked weights, and drops the pairs of padding, or those of a low weight, in the way that `drops` names."""

    def __init__(self, drops, tests_first=False):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.stack([each[n].weight for each in self.experts])) for n in (0, 2))
        self.drops, self.tests_first = drops, tests_first
        del self.experts

    def forward(self, x, is_real):
        (weights, ids), out = self.route(x), torch.zeros_like(x)
        if self.drops == "padding id":
            ids = ids.masked_fill(~is_real[:, None], -1)
        for index in range(self.count):
            is_kept = is_chosen = ids == index
            if self.drops != "padding id":
                is_kept = is_chosen & (is_real[:, None] if self.drops == "mask" else weights > 0.4)
            token, slot = torch.where(is_kept)
            if is_chosen.any() if self.tests_first else len(token):
                y = F.linear(F.linear(x[token], self.up[index]).relu(), self.down[index])
                out = out.index_add(0, token, y * weights[token, slot, None])
        return x + out


def tokens_for(first, second, device="cpu"):
    """Return five tokens that all choose these two experts."""
    x = torch.rand(5, Steered.hidden, generator=torch.Generator().manual_seed(first + 10 * second))
    x[:, first], x[:, second] = 3, 2
    return x.to(device)


def kept_and_dropped():
    """Return the arguments of a call in which `Stacked` keeps some pairs, and of one in which it keeps none."""
    x = tokens_for(0, 1)
    return (x, torch.arange(5) < 3), (x / 100, torch.zeros(5, dtype=torch.bool))


def assert_same_gradients(module, original, tolerance=1e-4):
    """Compare the parameters' gradients, and return how many are None."""
    got, want = ({n: p.grad for n, p in each.named_parameters() if p.grad is not None} for each in (module, original))
    assert got.keys() == want.keys()
    if want:
        assert_close_gradients(got, want, tolerance)
    return len(list(original.parameters())) - len(want)


def parameters_in_graph(out):
    seen, pending = set(), [out.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
    return sum(isinstance(getattr(node, "variable", None), nn.Parameter) for node in seen)
