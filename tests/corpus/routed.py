"""Top-k blocks whose ids take a detour on the way to the loop, or whose routers do more than route.

Each class takes no arguments, and its forward takes just the tokens.
"""

import torch
from torch import nn

from tests.corpus.kinds import EXPERTS, HIDDEN, TOP_K, _Block


class _FillsAnEmptyTensor(_Block):
    """Its loop is right only if each id names an expert. `blend` picks between two routers' choices."""

    def __init__(self):
        super().__init__()
        self.other = nn.Linear(HIDDEN, EXPERTS, bias=False)

    def route(self, rows):
        pairs = zip(self.other(rows).softmax(-1).topk(TOP_K), super().route(rows), strict=True)
        return [self.blend(rows[:, 0] > 0, first, second) for first, second in pairs]

    def mix(self, rows, weights, ids):
        copies = rows.repeat_interleave(TOP_K, 0)
        results = torch.empty_like(copies)
        for index, expert in enumerate(self.experts):
            results[ids.view(-1) == index] = expert(copies[ids.view(-1) == index])
        return (results.view(-1, TOP_K, HIDDEN) * weights[..., None]).sum(1)


class BlendsByWhere(_FillsAnEmptyTensor):
    def blend(self, is_first, first, second):
        return torch.where(is_first[:, None], first, second)


class BlendsInPlace(_FillsAnEmptyTensor):
    def blend(self, is_first, first, second):
        blended = second.clone()
        blended[is_first] = first[is_first]
        return blended


class MasksIdsAndAssigns(_Block):
    """Its `+=` has no defined result if a token chooses an expert twice."""

    def route(self, rows):
        weights, ids = super().route(rows)
        return weights, ids.masked_fill(rows[:, :1] > 1, -1)

    def mix(self, rows, weights, ids):
        total = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(ids == index)
            total[token] += expert(rows[token]) * weights[token, slot, None]
        return total


class MasksIdsInPlaceAndAssigns(MasksIdsAndAssigns):
    def route(self, rows):
        weights, ids = _Block.route(self, rows)
        ids = ids.clone()
        ids[rows[:, 0] > 1] = EXPERTS
        return weights, ids


class SkipsZeroWeightsAndUnsorts(_Block):
    """Scatters its results and its weights back into zeros, which are all that is left if no pair has a weight."""

    def route(self, rows):
        weights, ids = super().route(rows)
        return weights * (rows[:, :1] < 1), ids

    def mix(self, rows, weights, ids):
        flat = weights.reshape(-1)
        pairs = torch.where(flat != 0)[0]
        owners = ids.reshape(-1)[pairs]
        sizes = owners.new_zeros(EXPERTS).scatter_add_(0, owners, torch.ones_like(owners))
        pairs = pairs[owners.argsort(stable=True)]
        groups = rows[pairs // TOP_K].split(sizes.tolist())
        parts = [expert(group) for expert, group in zip(self.experts, groups, strict=True) if group.numel()]
        results, shares = rows.new_zeros(ids.numel(), HIDDEN), rows.new_zeros(ids.numel())
        results[pairs] = torch.cat(parts) if parts else rows.new_zeros(0, HIDDEN)
        shares[pairs] = flat[pairs]
        return (results.reshape(len(rows), TOP_K, HIDDEN) * shares.reshape(len(rows), TOP_K, 1)).sum(1)


class _TableRouter(nn.Linear):
    def forward(self, x):
        logits = super().forward(x.reshape(-1, HIDDEN))
        scores = (logits - logits.max(-1, keepdim=True).values).softmax(-1)
        if not torch.allclose(scores.sum(-1), scores.new_ones(()), atol=0.05):
            raise ValueError("the scores do not sum to one")
        flags = torch.zeros_like(scores).scatter_(1, scores.topk(TOP_K).indices, 1)
        return flags.view(*x.shape[:-1], EXPERTS), (scores * flags).view(*x.shape[:-1], EXPERTS)


class TakesFloatingFlags(_Block):
    """Its router checks its scores, and returns a table of zeros and ones beside the gates."""

    def __init__(self):
        super().__init__()
        self.router = _TableRouter(HIDDEN, EXPERTS)

    def forward(self, x):
        flags, gates = self.router(x)
        total = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            taken = flags[..., index] != 0
            total[taken] += gates[..., index][taken][:, None] * expert(x[taken])
        return total


class ChecksForNan(_Block):
    """`Normal` checks its scale and its argument, both of which the analysis makes up."""

    def route(self, rows):
        weights, ids = super().route(rows)
        spread = rows.abs().mean(-1, keepdim=True) + 0.1
        return weights * torch.distributions.Normal(0.0, spread).cdf(rows[:, :1]), ids


class ChecksItsTokens(_Block):
    def route(self, rows):
        assert torch.isfinite(rows).all()
        if rows.abs().min().item() < 0 or not torch.equal(rows.abs() >= 0, rows.square() >= 0):
            raise ValueError(f"bad tokens: {rows.shape}")
        return super().route(rows)


class HidesAHelperFromDynamo(_Block):
    def run_expert(self, index, rows):
        @torch.compiler.disable(recursive=False)
        def run(rows):
            return self.experts[index](rows)

        return torch._dynamo.disable(run)(rows)


class SlotByArgmax(_Block):
    def mix(self, rows, weights, ids):
        total = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            hits = ids == index
            if (taken := hits.any(-1)).any():
                slot = hits[taken].float().argmax(-1, keepdim=True)
                total[taken] += expert(rows[taken]) * weights[taken].gather(-1, slot)
        return total


class SlotByMax(_Block):
    def mix(self, rows, weights, ids):
        total, flags = torch.zeros_like(rows), nn.functional.one_hot(ids, EXPERTS).float()
        for index, expert in enumerate(self.experts):
            is_hit, slot = flags[..., index].max(1)
            token = is_hit.nonzero()[:, 0]
            total.index_add_(0, token, expert(rows[token]) * weights[token, slot[token], None])
        return total


class ScalesAZeroExpertInPlace(_Block):
    zero = EXPERTS - 1

    def make_expert(self, index):
        return nn.Identity() if index == self.zero else super().make_expert(index)

    def mix(self, rows, weights, ids):
        total = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(ids == index)
            result = torch.zeros_like(rows[token]) if index == self.zero else expert(rows[token])
            result *= weights[token, slot, None]
            total.index_add_(0, token, result)
        return total


class ScalesAFirstZeroExpertInPlace(ScalesAZeroExpertInPlace):
    zero = 0


BLOCKS = [
    BlendsByWhere,
    BlendsInPlace,
    MasksIdsAndAssigns,
    MasksIdsInPlaceAndAssigns,
    SkipsZeroWeightsAndUnsorts,
    TakesFloatingFlags,
    ChecksForNan,
    ChecksItsTokens,
    HidesAHelperFromDynamo,
    SlotByArgmax,
    SlotByMax,
    ScalesAZeroExpertInPlace,
    ScalesAFirstZeroExpertInPlace,
]
