"""Works out from the first probes which expert each id names, and builds one spec from those experts."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

import torch

from moe_compiler.lowering.decline import Decline, NotTwoLayers, Refuted
from moe_compiler.lowering.detect.region import Region
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.chain import Chain
from moe_compiler.lowering.ir.groups import MAX_GROUPS, AnySpec, Groups
from moe_compiler.lowering.ir.selection import Ranges
from moe_compiler.lowering.lift import Lifted, pairs
from moe_compiler.lowering.lift.chains import ChainExpert, assemble_chain
from moe_compiler.lowering.lift.experts import AnyExpert, Expert, Identity, assemble
from moe_compiler.lowering.lift.terms import Stored, distinct_rows
from moe_compiler.lowering.paths import Path


def identify(runs: Sequence[tuple[Region, Lifted]], count: int) -> list[AnyExpert | None]:
    """Return the expert that each of `count` ids names, or None for an id that adds nothing.

    Expert `e` is the computation that most of the tokens that chose `e` have in their sums, under that slot's routing
    weight. The individual (token, expert) pairs are checked later.
    """
    votes: list[Counter[AnyExpert]] = [Counter() for _ in range(count)]
    for region, lifted in runs:
        ids, columns = lifted.ids, pairs.columns_for_slots(region, lifted.ids)
        for mixture, chosen, own in distinct_rows([lifted.mixture_of.numpy()[:, None], ids.numpy(), columns.numpy()])[
            0
        ]:
            if 0 <= chosen < count:
                votes[chosen].update(
                    {e: 1 for e, column in lifted.mixtures[mixture] if column == (None if own < 0 else own)}
                )
    return [max(each, key=lambda e: (not isinstance(e, Identity), each[e]), default=None) for each in votes]


def ranges_of(flags: Sequence[bool]) -> Ranges:
    """Return the `(start, stop)` ranges of consecutive true flags."""
    runs = [list(run) for flag, run in itertools.groupby(range(len(flags)), flags.__getitem__) if flag]
    return tuple((run[0], run[-1] + 1) for run in runs)


def spec_of(
    experts: Sequence[AnyExpert | None],
    region: Region,
    lifted: Lifted,
    tensor_at: Callable[[Path], torch.Tensor],
    must_be_plain: bool,
) -> tuple[AnySpec, tuple[Path, ...]]:
    """Return the block's spec (its sizes, weight layout and activation), and the paths of its weights in the module.

    Identity experts and ids that add nothing are skipped. If the experts are not two-layer MLPs, a generic graph of
    their steps takes the spec's place, and if they are not alike, groups of those that are. With `must_be_plain`, both
    raise `NotTwoLayers`.
    """
    computing = {index: each for index, each in enumerate(experts) if isinstance(each, (Expert, ChainExpert))}
    if len(computing) < min(2, len(experts)):
        odd = next(index for index in range(len(experts)) if index not in computing)
        raise Decline(f"the tokens that choose expert {odd} do not all get its result, times their own weight")
    assembler = _Assembler(computing, region, lifted, tensor_at)
    try:
        spec, paths = assembler.alike(list(computing))
    except Decline as decline:
        if must_be_plain:
            raise NotTwoLayers(decline.reason) from None
        return assembler.in_groups(len(experts))
    if must_be_plain and isinstance(spec, Chain):
        raise NotTwoLayers(f"an expert is not two matmuls with an activation between them, but {spec.activation}")
    return spec, paths


class _Assembler:
    """Builds specs from a block's experts, which it holds by their ids."""

    def __init__(
        self,
        experts: dict[int, Expert | ChainExpert],
        region: Region,
        lifted: Lifted,
        tensor_at: Callable[[Path], torch.Tensor],
    ) -> None:
        self.experts, self.region, self.lifted, self.tensor_at = experts, region, lifted, tensor_at

    def alike(self, ids: list[int]) -> tuple[BlockSpec | Chain, tuple[Path, ...]]:
        """Return one spec for the experts with these ids, and their weights' paths. Decline unless they are alike."""
        plain = {index: each for index in ids if isinstance(each := self.experts[index], Expert)}
        chains = {index: each for index in ids if isinstance(each := self.experts[index], ChainExpert)}
        slots, result = self.lifted.ids.shape[1], self.region.result_rows
        if plain and chains:
            raise Decline(f"expert {min(chains)} takes other steps than expert {min(plain)}")
        if plain:
            return assemble(list(plain.values()), slots, result.dtype, self.tensor_at)
        dtypes = chains[ids[0]].dtypes
        widest = max([*self.lifted.casts, *dtypes], key=lambda dtype: (dtype.itemsize, dtype in dtypes))
        sizes = {"top_k": slots, "hidden": self.region.hidden, "out_features": result.shape[-1]}
        steps = list(chains.values())
        return assemble_chain(steps, self.tensor_at, out_dtype=result.dtype, pointwise_dtype=widest, **sizes)

    def in_groups(self, count: int) -> tuple[Groups, tuple[Path, ...]]:
        """Return groups of alike experts, and the paths of all their weights. The block has `count` ids."""
        groups = sorted(self._split(list(self.experts), [self._form, self._paths, lambda index: index]))
        if len(groups) > MAX_GROUPS:
            raise Refuted(f"its experts are of {len(groups)} kinds; at most {MAX_GROUPS} are supported")
        specs, paths = zip(*map(self.alike, groups), strict=True)
        if len({(each.hidden, each.out_features, each.dtype) for each in specs}) > 1:
            raise Decline("its experts differ in their dtypes, or in the features that they take or give")
        members = (replace(each, sparsity=count // each.experts) if type(each) is BlockSpec else each for each in specs)
        ids = tuple(ranges_of([index in group for index in range(count)]) for group in groups)
        return Groups(tuple(members), ids), tuple(itertools.chain(*paths))

    def _split(self, ids: list[int], keys: list[Callable[[int], Hashable]]) -> Iterator[list[int]]:
        """Divide experts by the first of `keys`, and by the next ones any part whose experts are still not alike."""
        parts: dict[Hashable, list[int]] = defaultdict(list)
        for index in ids:
            parts[keys[0](index)].append(index)
        for part in parts.values():
            try:
                self.alike(part)
            except Decline:
                if len(part) == 1:
                    raise
                yield from self._split(part, keys[1:])
            else:
                yield part

    def _stored(self, index: int) -> list[Stored | None]:
        expert = self.experts[index]
        return list(itertools.chain(*expert.layers) if isinstance(expert, Expert) else expert.stored)

    def _form(self, index: int) -> Hashable:
        """Return all that describes an expert, except where its weights lie."""
        expert = self.experts[index]
        arithmetic = replace(expert, layers=()) if isinstance(expert, Expert) else replace(expert, stored=())
        return arithmetic, *(part and replace(part, path=(), start=0) for part in self._stored(index))

    def _paths(self, index: int) -> Hashable:
        return tuple(part.path for part in self._stored(index) if part)
