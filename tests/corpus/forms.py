"""Blocks whose rows are images or whole sequences, whose experts differ, or whose loop is given sorted or further rows.

Each class takes no arguments, and its forward takes just the tokens. Those with a method `arranged` put the tokens into
another layout, and hand them to `run`, which tests also use as the forward.
"""

import torch
import torch.nn.functional as F
from torch import nn

from tests.corpus.kinds import BALANCE_TERMS, EXPERTS, HIDDEN, INNER, TOP_K, _Block


def _mlp(inner, activation=nn.GELU):
    return nn.Sequential(nn.Linear(HIDDEN, inner), activation(), nn.Linear(inner, HIDDEN))


# Other layouts


class ChannelsFirst(_Block):
    """Each image goes to experts made of convolutions of one element."""

    def make_expert(self, index):
        return nn.Sequential(nn.Conv2d(HIDDEN, INNER, 1), nn.SiLU(), nn.Conv2d(INNER, HIDDEN, 1))

    def arranged(self, x):
        return x.flatten(1, -2).mT[..., None].contiguous()

    def forward(self, x):
        return self.run(self.arranged(x))

    def run(self, x):
        return self.mix(x, *self.route(x.mean((2, 3))))

    def mix(self, x, weights, ids):
        total = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            sequence, slot = torch.where(ids == index)
            if len(sequence):
                total.index_add_(0, sequence, expert(x[sequence]) * weights[sequence, slot, None, None, None])
        return total


class GroupNormOverEachImage(ChannelsFirst):
    def make_expert(self, index):
        norm = nn.GroupNorm(2, INNER)
        nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
        return nn.Sequential(nn.Conv2d(HIDDEN, INNER, 1), norm, nn.SiLU(), nn.Conv2d(INNER, HIDDEN, 1))


class ChoiceForEachPixel(ChannelsFirst):
    def run(self, x):
        weights, ids = self.router(x.movedim(1, -1)).movedim(-1, 1).softmax(1).topk(TOP_K, dim=1)
        total = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            total = total + expert(x) * (weights * (ids == index)).sum(1, keepdim=True)
        return total


class LengthFirst(_Block):
    def arranged(self, x):
        return x.flatten(1, -2).transpose(0, 1).contiguous()

    def forward(self, x):
        return self.run(self.arranged(x))

    def run(self, x):
        return self.mix(x, *self.route(x.mean(0)))

    def mix(self, x, weights, ids):
        total = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            sequence, slot = torch.where(ids == index)
            total.index_add_(1, sequence, expert(x[:, sequence]) * weights[sequence, slot, None])
        return total


class SequencesAsFlatRows(_Block):
    def forward(self, x):
        return self.mix(x.flatten(1), *self.route(x.flatten(1, -2).mean(1))).view(x.shape)

    def mix(self, x, weights, ids):
        total = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            sequence, slot = torch.where(ids == index)
            total[sequence] += expert(x[sequence].unflatten(1, (-1, HIDDEN))).flatten(1) * weights[sequence, slot, None]
        return total


class FeaturesOnTwoAxes(_Block):
    def arranged(self, x):
        return x.reshape(-1, HIDDEN // 2, 2)

    def forward(self, x):
        return self.run(self.arranged(x))

    def run(self, x):
        return self.mix(x, *self.route(x.flatten(1)))

    def mix(self, x, weights, ids):
        total = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(ids == index)
            result = expert(x[token].flatten(1)).unflatten(1, (-1, 2))
            total.index_add_(0, token, result * weights[token, slot, None, None])
        return total


class OneChoiceForTheBatch(_Block):
    def forward(self, x):
        logits = self.router(rows := x.reshape(-1, HIDDEN))
        ids = logits.sum(0).topk(TOP_K).indices
        return self.mix(rows, logits[:, ids].softmax(-1), ids).view(x.shape)

    def mix(self, rows, weights, ids):
        total = torch.zeros_like(rows)
        for place, index in enumerate(ids.tolist()):
            total = total + self.experts[index](rows) * weights[:, place, None]
        return total


# Experts that differ


class UnequalInnerSizes(_Block):
    """The loop skips idle experts, so their gradients are None."""

    def make_expert(self, index):
        return _mlp(INNER + 2 * min(index, 2))

    def mix(self, rows, weights, ids):
        total = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(ids == index)
            if len(token):
                total.index_add_(0, token, expert(rows[token]) * weights[token, slot, None])
        return total


class TwoStacks(_Block):
    def __init__(self):
        super().__init__()
        del self.experts
        self.up = nn.ParameterList(torch.randn(EXPERTS // 2, HIDDEN, INNER) / 6 for _ in range(2))
        self.down = nn.ParameterList(torch.randn(EXPERTS // 2, INNER, HIDDEN) / 7 for _ in range(2))

    def run_expert(self, index, rows):
        stack, place = divmod(index, EXPERTS // 2)
        return F.gelu(rows @ self.up[stack][place]) @ self.down[stack][place]


class _Blend(nn.Module):
    def __init__(self):
        super().__init__()
        self.vector, self.shares = nn.Parameter(torch.randn(HIDDEN)), nn.Linear(HIDDEN, 2, bias=False)

    def forward(self, rows):
        shares = self.shares(rows).softmax(-1)
        return shares[:, :1] * rows + torch.einsum("t,h->th", shares[:, 1], self.vector)


class OneExpertBlendsAVector(_Block):
    def make_expert(self, index):
        return _Blend() if index == EXPERTS - 1 else _mlp(INNER)


# Sorted rows


class SplitByCounts(_Block):
    """A sort that the analysis does not follow brings each expert's rows together, so the loop alone is fused."""

    def arranged(self, x):
        ids = self.router(rows := x.reshape(-1, HIDDEN)).argmax(-1)
        return rows[(ids * 10.0 + rows[:, 0].tanh()).argsort()], self.divided(ids.bincount(minlength=EXPERTS))

    def divided(self, counts):
        return counts

    def forward(self, x):
        return self.run(*self.arranged(x))

    def run(self, rows, counts):
        results = []
        for index, part in enumerate(rows.split(counts.tolist())):
            results.append(self.experts[index](part))
        return torch.cat(results)


class SlicedByOffsets(SplitByCounts):
    def divided(self, counts):
        return F.pad(counts.cumsum(0), (1, 0))

    def run(self, rows, offsets):
        total = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            start, stop = offsets[index], offsets[index + 1]
            total[start:stop] = expert(rows[start:stop])
        return total


class SlicedByAList(SplitByCounts):
    """If its counts leave rows out, so does its result."""

    def divided(self, counts):
        return counts.tolist()

    def run(self, rows, counts):
        results, start = [], 0
        for index, count in enumerate(counts):
            results.append(self.experts[index](rows[start : start + count]))
            start += count
        return torch.cat(results)


# Further inputs, and further loops


class TakesTwoMoreTensors(_Block):
    def forward(self, x):
        rows = x.reshape(-1, HIDDEN)
        shifts, scales = rows.roll(1, 0), rows.flip(0).sigmoid()[:, :1].repeat(1, INNER)
        return self.mix(rows, *self.route(rows), shifts, scales).view(x.shape)

    def mix(self, rows, weights, ids, shifts, scales):
        total = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(ids == index)
            result = expert.down(F.gelu(expert.up(rows[token] + shifts[token])) * scales[token])
            total.index_add_(0, token, result * weights[token, slot, None])
        return total


class MovesAFloatingMask(_Block):
    def forward(self, x):
        rows = x.reshape(-1, HIDDEN)
        return self.mix(rows, *self.route(rows), rows[:, 0].detach().round()).view(x.shape)

    def mix(self, rows, weights, ids, mask):
        total = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(ids == index)
            is_kept = mask[token] > 0
            token, slot = token[is_kept], slot[is_kept]
            total.index_add_(0, token, expert(rows[token]) * weights[token, slot, None])
        return total


class OneLoopForEachLayer(_Block):
    """One choice of an expert serves both layers of an MLP, each in a loop of its own."""

    def __init__(self):
        super().__init__()
        sizes = [(HIDDEN, INNER), (INNER, HIDDEN)]
        self.dense = nn.ModuleList(nn.Linear(*size) for size in sizes)
        self.experts = nn.ModuleList(nn.ModuleList(nn.Linear(*size) for _ in range(EXPERTS)) for size in sizes)

    def adapted(self, layer, rows, weights, ids):
        total = self.dense[layer](rows)
        for index, expert in enumerate(self.experts[layer]):
            token, slot = torch.where(ids == index)
            total.index_add_(0, token, expert(rows[token]) * weights[token, slot, None])
        return total

    def forward(self, x):
        weights, ids = self.route(rows := x.reshape(-1, HIDDEN))
        return self.adapted(1, F.gelu(self.adapted(0, rows, weights, ids)), weights, ids).view(x.shape)


class RunsAnExpertIfAllAreIdle(_Block):
    def route(self, rows):
        weights, ids = super().route(rows)
        return weights, ids.masked_fill(rows[:, :1] > 1, EXPERTS)

    def mix(self, rows, weights, ids):
        total, is_idle = torch.zeros_like(rows), True
        for index, expert in enumerate(self.experts):
            token, slot = torch.where(ids == index)
            if len(token):
                total, is_idle = total.index_add(0, token, expert(rows[token]) * weights[token, slot, None]), False
        if is_idle:
            total = total + 0 * self.experts[1](rows[:1])
        return total


class SoftmaxOfMaskedLogits(_Block):
    """Every expert runs on every token, and ties at the least logit that is kept give a token more experts."""

    def forward(self, x):
        logits = self.router(rows := x.reshape(-1, HIDDEN))
        least = logits.topk(TOP_K).values[:, -1:]
        gates = logits.masked_fill(logits < least, -torch.inf).softmax(-1)
        total = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            total = total + expert(rows) * gates[:, index, None]
        return total.view(x.shape)


class PaddedToTheFullestExpert(TwoStacks):
    def mix(self, rows, weights, ids):
        owners, order = ids.flatten().sort(stable=True)
        counts = owners.bincount(minlength=EXPERTS)
        places = torch.arange(len(owners), device=rows.device) - (counts.cumsum(0) - counts)[owners]
        padded = rows.new_zeros(EXPERTS, int(counts.max()), HIDDEN)
        padded[owners, places] = rows[order // TOP_K]
        results = torch.stack([self.run_expert(index, part) for index, part in enumerate(padded)])[owners, places]
        return torch.zeros_like(rows).index_add(0, order // TOP_K, results * weights.flatten()[order, None])


class OneHotRouterReportsLoss(_Block):
    def __init__(self):
        super().__init__()
        del self.experts
        self.up = nn.Parameter(torch.randn(EXPERTS, HIDDEN, INNER) / 6)
        self.down = nn.Parameter(torch.randn(EXPERTS, INNER, HIDDEN) / 7)
        self.notes = {}

    def route(self, rows):
        scores = self.router(rows).softmax(-1)
        chosen = F.one_hot(scores.argmax(-1), EXPERTS)
        BALANCE_TERMS.append((scores.mean(0) * chosen.float().mean(0)).sum())
        self.notes["load"] = chosen.sum(0)
        place = F.one_hot(((chosen.cumsum(0) - 1) * chosen).sum(-1), rows.shape[0])
        mask = chosen.to(rows.dtype)[:, :, None] * place.to(rows.dtype)[:, None, :]
        return mask, mask * scores[:, :, None]

    def mix(self, rows, mask, gates):
        results = F.gelu(torch.einsum("tep,th->eph", mask, rows).bmm(self.up)).bmm(self.down)
        return torch.einsum("tep,eph->th", gates, results)


ARRANGED = [
    ChannelsFirst,
    GroupNormOverEachImage,
    ChoiceForEachPixel,
    LengthFirst,
    FeaturesOnTwoAxes,
    SplitByCounts,
    SlicedByOffsets,
    SlicedByAList,
]
OTHERS = [
    SequencesAsFlatRows,
    OneChoiceForTheBatch,
    UnequalInnerSizes,
    TwoStacks,
    OneExpertBlendsAVector,
    TakesTwoMoreTensors,
    MovesAFloatingMask,
    OneLoopForEachLayer,
    RunsAnExpertIfAllAreIdle,
    SoftmaxOfMaskedLogits,
    PaddedToTheFullestExpert,
    OneHotRouterReportsLoss,
]
