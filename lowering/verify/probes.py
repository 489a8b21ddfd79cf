"""Makes probes, which are routings that the compiler chooses, and traces a block with them forced in."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from moe_compiler.lowering.capture import capture
from moe_compiler.lowering.capture.idle import IdleCalls
from moe_compiler.lowering.capture.recorder import Override
from moe_compiler.lowering.capture.trace import Place
from moe_compiler.lowering.decline import CannotRoute, CannotRun, Decline
from moe_compiler.lowering.detect.region import Boundary, Layout, Region, like_tokens, locate
from moe_compiler.lowering.example import Example
from moe_compiler.lowering.ir.grouping import Grouping
from moe_compiler.lowering.ir.selection import Form
from moe_compiler.lowering.ir.sizes import ceil_div
from moe_compiler.lowering.size_expressions import Counts

MAX_SEQUENCES = 64
MAX_SPLITS = 256
MAX_SET = 32  # sums of more experts are slow to replay


@dataclass(frozen=True)
class Probe:
    """A routing to force into a block while it is traced: expert ids, and perhaps routing weights and a mask."""

    description: str  # completes "with ..." in the reason for a decline
    batch: int
    ids: torch.Tensor  # [tokens, top_k]
    weights: Override | None = None
    flags: Override | None = None  # for a mask
    counts: Counts | None = None  # the sizes of the token axes, if `batch` and the ids do not say enough
    is_usual: bool = True  # no id is out of range, and no flag is other than 0 or 1
    excuses_undefined: bool = False  # tokens whose results PyTorch leaves undefined are not compared

    def fitted(self, tokens: int) -> list[Probe]:
        """Split this test routing into routings of exactly `tokens` tokens each, repeating ids to fill the last.

        Another tracer's graph needs this, since it takes only one number of tokens.
        """
        rows = torch.arange(-(-len(self.ids) // tokens) * tokens) % len(self.ids)
        return [replace(self, ids=ids) for ids in self.ids[rows].split(tokens)]

    def repeated_to(self, tokens: int) -> Probe:
        """Return this test routing with its ids repeated until it has at least `tokens` rows of them."""
        times = ceil_div(tokens, len(self.ids))
        return replace(self, ids=self.ids.repeat(times, 1)) if times > 1 and not self.counts else self

    def one_by_one(self) -> list[Probe]:
        """Split this test routing into one for each distinct row of ids, for a block whose tokens all choose alike."""
        rows = dict.fromkeys(map(tuple, self.ids.tolist()))
        if len(rows) > MAX_SPLITS:
            raise Decline(f"it makes one choice for the batch, and would need more than {MAX_SPLITS} probes")
        return [replace(self, ids=torch.tensor(row).expand(self.ids.shape)) for row in rows]


class Routings:
    """Makes the probe routings for one block, from a fixed random seed."""

    def __init__(self, experts: int, top_k: int, form: Form) -> None:
        self.experts, self.top_k, self._form = experts, top_k, form
        # The token axes along which a count may grow. An expert that takes whole sequences counts those too.
        self.counted_axes = (-1, 0) if form is Form.SEQUENCES else (-1,)
        self.has_combinations = (form is Form.SLOTS or form.is_shared) and 1 < top_k <= experts  # within one choice
        # `groups` are sets of `top_k` experts that cover all experts. Lists and capacity buffers have no ids to set.
        starts = [0] if form in (Form.LISTS, Form.CAPACITY_BUFFERS) else range(0, experts, top_k)
        self.groups = [tuple((start + slot) % experts for slot in range(top_k)) for start in starts]
        self._random = torch.Generator().manual_seed(0)

    def _among(self, pool: int, tokens: int) -> torch.Tensor:
        """Draw `top_k` distinct experts for each token, out of a random pool of `pool` experts."""
        pool = min(max(pool, self.top_k), self.experts)
        members = torch.randperm(self.experts, generator=self._random)[:pool]
        return members[torch.rand(tokens, pool, generator=self._random).topk(self.top_k).indices]

    def every_expert(self, rounds: int = 1) -> Probe:
        """Return a test routing that uses every expert, and repeats its tokens `rounds` times with their slots rotated.

        Each expert appears in each slot. Among many experts with a single slot, each one has two tokens.
        """
        shifts = torch.arange(2 * self.experts if self.top_k == 1 and self.experts > 32 else self.experts)
        order = torch.randperm(self.experts, generator=self._random)
        ids = order[(shifts[:, None] + torch.arange(self.top_k)) % self.experts]
        ids = torch.cat([ids, self._among(self.top_k + 2, 5 * (len(ids) // 5 + 3) - len(ids))])
        ids = torch.cat([ids.roll(turn, 1) for turn in range(rounds)])
        return Probe("every expert in use", 5, ids[torch.randperm(len(ids), generator=self._random)])

    def every_combination(self, most_tokens: int) -> Probe:
        """Return a test routing in which every two experts share a token, in the first two slots and in both orders.

        The further slots are random. With more combinations than `most_tokens`, a random part of them is used.
        """
        count = self.experts * (self.experts - 1)
        numbers = torch.randperm(count, generator=self._random)[:most_tokens]
        numbers = numbers[torch.arange(5 * ceil_div(len(numbers), 5)) % len(numbers)]
        first = numbers % self.experts
        second = (first + 1 + numbers // self.experts) % self.experts
        scores = torch.rand(len(numbers), self.experts, generator=self._random)
        scores.scatter_(1, first[:, None], 3).scatter_(1, second[:, None], 2)
        return Probe("every two experts chosen together", 5, scores.topk(self.top_k).indices)

    def every_expert_at(self, counts: Counts) -> list[Probe]:
        """Return as many test routings as it takes to use every expert, each for token axes of the sizes `counts`."""
        rows, probe = self._rows(counts), self.every_expert()
        description = f"every expert in use, and tokens of the shape {list(counts)}"
        return [replace(each, description=description, counts=counts) for each in probe.fitted(rows)]

    def every_expert_repeated(self, description: str, times: int) -> Probe:
        """Return a test routing whose ids use every expert, and are repeated `times` times along the tokens."""
        probe = self.every_expert()
        return replace(probe, description=description, ids=probe.ids.repeat(times, 1))

    def doubled(self, ids: torch.Tensor, counts: Counts, sees_sequences: bool) -> Probe:
        """Return a test routing about twice as long on each token axis, by repeating `ids`, to show which counts grow.

        The batch axes grow only if the block can see them.
        Capacity buffers keep their ids, and routing by sequence always gets a larger batch.
        """
        has_batch = sees_sequences or self._form is Form.SEQUENCES
        larger = (*(2 * count if has_batch else count for count in counts[:-1]), 2 * counts[-1] + 1)
        if self._form is Form.SEQUENCES:
            ids = ids[torch.arange(larger[0]) % len(ids)]
        elif self._form is Form.BATCH:
            ids = ids[:1]
        elif self._form is not Form.CAPACITY_BUFFERS:
            places = torch.meshgrid(*(torch.arange(n) % m for n, m in zip(larger, counts, strict=True)), indexing="ij")
            ids = ids.view(*counts, -1)[places].flatten(0, -2)
        return Probe(f"tokens of the shape {list(larger)}", larger[0], ids, counts=larger)

    def small(self, with_sequences: bool) -> list[Probe]:
        """Return five test routings of one to seven tokens, which leave the first, middle or last experts idle.

        The last two differ only in their size.
        """
        last = torch.arange(self.experts - self.top_k, self.experts)[None]
        first_and_last = torch.cat([torch.arange(self.top_k - 1), last[0, -1:]])[None]
        probes = [Probe("idle experts", 3, torch.arange(self.top_k).repeat(6, 1))]
        probes.append(Probe("idle experts in between", 1, first_and_last.repeat(5, 1)))
        probes.append(Probe("one sequence" if with_sequences else "few tokens", 1, self._among(self.top_k + 2, 7)))
        return [*probes, Probe("one token", 1, last), Probe("sequences of one token", 2, last.repeat(2, 1))]

    def alike_at(self, counts: Counts, group: Sequence[int]) -> Probe:
        """Return a test routing for token axes of the sizes `counts`, whose tokens all choose `group` as experts."""
        description = f"tokens of the shape {list(counts)} that all choose the experts {list(group)}"
        return Probe(description, counts[0], torch.tensor(group).repeat(self._rows(counts), 1), counts=counts)

    def _rows(self, counts: Counts) -> int:
        """Return the number of rows in the `[rows, top_k]` expert ids, for token axes of the sizes `counts`.

        There is one row for each token, or one for each sequence if the block routes whole sequences.
        """
        return counts[0] if self._form is Form.SEQUENCES else math.prod(counts)

    def alike(self, tokens: int) -> Probe:
        """Return a test routing whose tokens all choose the same `top_k` random experts."""
        ids = self._among(self.top_k, 1).repeat(tokens, 1)
        return Probe(f"{tokens:,} tokens that all choose the same experts", 2, ids)

    def balanced(self) -> Probe:
        """Return a test routing that gives every expert exactly the same number of tokens."""
        pairs = torch.arange(2 * math.lcm(self.experts, self.top_k))
        return Probe("equally many tokens for every expert", 2, (pairs % self.experts).view(-1, self.top_k))

    def using(self, number: int) -> Probe:
        """Return a test routing with just `number` experts in use. With fewer than `top_k`, tokens repeat them."""
        members = torch.randperm(self.experts, generator=torch.Generator().manual_seed(number))[:number]
        pairs = torch.arange(2 * self.top_k * ceil_div(number, 2 * self.top_k))
        return Probe(f"{number} of its {self.experts} experts in use", 2, members[pairs % number].view(-1, self.top_k))

    def one_expert(self, tokens: int) -> Probe:
        """Return a test routing that has the same expert id in every top-k slot of every token."""
        return Probe("one expert in every slot", 2, self._among(self.top_k, 1)[:, :1].repeat(tokens, self.top_k))

    def crowded(self, pool: Sequence[int], batch: int, length: int) -> Probe:
        """Return a test routing that shares `batch * length` tokens about evenly among the experts in `pool`.

        They come in a random order, and in all slots. A pool of fewer than `top_k` experts is filled up with others.
        """
        members = torch.tensor(
            [*pool, *(e for e in range(self.experts) if e not in pool)][: max(len(pool), self.top_k)]
        )
        shifts = torch.cat([torch.randperm(length, generator=self._random) for _ in range(batch)])
        ids = members[(shifts[:, None] + torch.arange(self.top_k)) % len(members)]
        return Probe(f"{batch * length:,} tokens that crowd {len(members)} experts", batch, ids)

    def varied(self, description: str, tokens: int) -> Probe:
        """Return a test routing whose tokens each choose at random among the same `top_k + 2` experts."""
        return Probe(description, 2, self._among(self.top_k + 2, tokens))

    def any_number(self) -> Probe:
        """Return a test routing for a `[tokens, experts]` table, whose tokens choose from no expert up to all."""
        shares = torch.tensor([0, 1, 0.5, 0.2, 0.8, 0.3])[:, None]
        is_chosen = torch.rand(len(shares), self.experts, generator=self._random) < shares
        description = "several experts or none for a token, which its table of flags or gates is not known to rule out"
        return Probe(description, 2, torch.where(is_chosen, torch.arange(self.experts), self.experts))

    def assorted_sets(self) -> Probe:
        """Return a test routing for a `[tokens, experts]` table, which shows rules for some sets of experts.

        Of every two experts, each is chosen without the other. A token has each number of experts up to `MAX_SET`. If
        there are no more experts than that, random halves of them follow.
        """
        experts = torch.arange(self.experts)
        by_bits = (experts >> torch.arange(max(self.experts - 1, 1).bit_length())[:, None]) % 2 == 1
        sizes = [*range(min(self.experts, MAX_SET) + 1), *[self.experts // 2] * (self.experts <= MAX_SET) * MAX_SET]
        ranks = torch.rand(len(sizes), self.experts, generator=self._random).argsort()
        is_chosen = torch.cat([by_bits, ~by_bits, ranks < torch.tensor(sizes)[:, None]])
        return Probe("assorted sets of experts", 1, torch.where(is_chosen, experts, self.experts))

    def repeated(self) -> Probe:
        """Return a test routing of six tokens, in which every other token chooses one expert twice."""
        ids = self._among(self.top_k + 2, 6)
        ids[::2, -1] = ids[::2, 0]
        return Probe("an expert that a token chooses twice", 2, ids)

    def stray(self, value: int) -> Probe:
        """Return a test routing with the out-of-range id `value` in one slot of a token, and all slots of another."""
        ids = self._among(self.top_k + 2, 6)
        ids[1, 0], ids[4] = value, value
        return Probe(f"the id {value}", 2, ids, is_usual=False)

    def unusual_at(self, counts: Counts, value: int | None) -> Probe:
        """Return a test routing for token axes of the sizes `counts`, with an unusual id in every other token.

        That is the out-of-range id `value`, or a repeat of the token's first id if `value` is None.
        """
        ids = self._among(self.top_k + 2, self._rows(counts))
        what = put_unusual_id(ids[::2], value)
        description = f"{what}, and tokens of the shape {list(counts)}"
        return Probe(description, counts[0], ids, counts=counts, is_usual=value is None)

    def miscounted(self) -> list[Probe]:
        """Return test routings for grouped rows whose counts or offsets do not give each row to exactly one expert."""
        probe = replace(self.every_expert(), description="counts that do not add up to its rows", is_usual=False)
        changes = itertools.product((0, 1, -1), (1, -1, -len(probe.ids)))
        fills: list[Override] = [
            torch.Tensor.zero_,
            *(functools.partial(_shift, place, step) for place, step in changes),
        ]
        return [replace(probe, flags=fill) for fill in fills]

    def shared(self, description: str) -> Probe:
        """Return a test routing of two tokens that choose the same experts in another order, or differ if `top_k` is 1.

        This routing makes sure that the code's test of the routing weights runs.
        """
        ids = self._among(self.top_k, 1)
        others = ids.roll(1, 1) if self.top_k > 1 else (ids + 1) % self.experts
        return Probe(description, 1, torch.cat([ids, others]))

    def drawing(self, values: Sequence[float], by_row: bool = False) -> Override:
        """Return a function that fills a tensor in place, drawing each element or each row from `values` at random."""

        def force(tensor: torch.Tensor) -> None:
            shape = (*tensor.shape[:-1], 1) if by_row and tensor.dim() > 1 else tensor.shape
            drawn = torch.randint(len(values), shape, generator=self._random)
            tensor.copy_(torch.tensor(values, dtype=torch.float64)[drawn])

        return force


def put_unusual_id(ids: torch.Tensor, value: int | None) -> str:
    """Write `value` into each token's last slot, or its first id if `value` is None. Return words that describe it."""
    ids[:, -1] = ids[:, 0] if value is None else value
    return "an expert that a token chooses twice" if value is None else f"the id {value}"


def _shift(place: int, step: int, vector: torch.Tensor) -> None:
    vector[place] += step


def in_turn(values: Sequence[float]) -> Override:
    """Return a function that fills a tensor in place with `values`, each in an equal consecutive run of elements."""

    def force(tensor: torch.Tensor) -> None:
        share = torch.arange(tensor.numel()).view(tensor.shape) * len(values) // tensor.numel()
        tensor.copy_(torch.tensor(values, dtype=torch.float64)[share])

    return force


def joined(probes: list[Probe]) -> Probe:
    """Concatenate test routings that have repeated or out-of-range expert ids into one, along the tokens."""
    return Probe("unusual ids", 2, torch.cat([probe.ids for probe in probes]), is_usual=False)


def run(
    module: nn.Module, example: Example, boundary: Boundary, probe: Probe, idle: IdleCalls
) -> tuple[Region, Counts]:
    """Trace a block with its router's output overwritten by the ids, and any weights and mask, of `probe`.

    Returns the traced expert loop (region), and the sizes of the token axes.
    """
    layout, batch, length = boundary.layout, probe.batch, len(probe.ids) // probe.batch
    if layout.form is Form.SEQUENCES and not probe.counts:
        # Each row of ids is for a whole sequence. Many equal rows stand for fewer, longer sequences.
        is_alike = bool((probe.ids == probe.ids[0]).all())
        batch = min(len(probe.ids), MAX_SEQUENCES) if is_alike else len(probe.ids)
        probe, length = replace(probe, ids=probe.ids[:batch]), len(probe.ids) // batch if is_alike else 3
        length = length if len(example.counts) > 1 else 1  # the sequences have a fixed length
    elif layout.form is Form.BATCH:
        probe = replace(probe, ids=probe.ids[:1])
    edges, overrides = boundary.edges, dict[Place, Override]()
    if layout.form is Form.CAPACITY_BUFFERS:  # there is nothing to choose, so only the number of rows counts
        length = ceil_div(length, layout.axes[1])
    else:
        for place, ids in zip(edges.ids, probe.ids.chunk(len(edges.ids), 1), strict=True):
            overrides[place] = functools.partial(_force_choice, layout, bool(edges.mask), replace(probe, ids=ids))
    if probe.weights and layout.form is not Form.GATES:
        overrides |= dict.fromkeys(edges.weights, functools.partial(_force_weights, probe.weights))
    if probe.flags and edges.mask:
        overrides[edges.mask] = probe.flags
    if not example.is_graph:
        example = example.with_counts(probe.counts or example.shape_of(batch, length))
    try:
        region = locate(capture(module, example, overrides, idle=idle), boundary)
    except CannotRun as failure:
        if type(failure) is CannotRun and failure.places.isdisjoint(edges.ids):
            raise CannotRoute(failure.reason, failure.source) from None
        raise
    return region, (region.tokens,) if example.is_graph else example.counts


def _force_choice(layout: Layout, has_mask: bool, probe: Probe, choice: torch.Tensor) -> None:
    """Overwrite a router's output in place with the ids of `probe`, as ids, a table of flags or gates, or lists.

    Raises `Decline` if the tensor's values are unknown, or if it holds another number of ids.
    """
    if choice.is_meta or (layout.form.has_ids and choice.numel() != probe.ids.numel()):
        raise Decline(
            "it routes by the values of its activations"
            if choice.is_meta
            else "its number of experts for each token varies"
        )
    if layout.form.has_ids:
        choice = choice if layout.form.is_shared else like_tokens(layout.routing, choice).of(choice)
        choice.copy_(probe.ids.reshape(choice.shape))
    elif layout.form is Form.GROUPED:
        grouping, experts = Grouping(layout.axes[0]), layout.axes[1]
        choice.copy_(grouping.of_counts(probe.ids.flatten().bincount(minlength=experts)[:experts]))
        if probe.flags:
            probe.flags(choice)
    elif layout.form is Form.LISTS:
        _force_lists(choice.movedim(layout.axes, (-2, -1)), probe)
    else:
        is_chosen = (probe.ids[:, :, None] == torch.arange(choice.shape[-1])).any(1).view(choice.shape)
        choice.fill_(1)
        if fill := probe.weights if layout.form is Form.GATES else None if has_mask else probe.flags:
            fill(choice)
        choice.masked_fill_(~is_chosen, 0)


def _force_lists(lists: torch.Tensor, probe: Probe) -> None:
    """Overwrite each expert's list of tokens with random tokens.

    If all tokens of the test routing choose the same experts, every expert gets the same list.
    """
    groups, (count, experts) = lists.shape[:-2], lists.shape[-2:]
    is_alike = bool((probe.ids == probe.ids[0]).all())
    shape = (*groups, len(probe.ids) // groups.numel(), 1 if is_alike else experts)
    lists.copy_(torch.rand(shape, generator=torch.Generator().manual_seed(len(probe.ids))).topk(count, -2).indices)


def _force_weights(fill: Override, weights: torch.Tensor) -> None:
    """Overwrite the routing weights by calling `fill`, but keep the zeros, which mark experts that are not chosen."""
    if weights.is_meta:
        raise Decline("it routes by the values of its activations")
    is_zero = weights == 0
    fill(weights)
    weights.masked_fill_(is_zero, 0)
