"""Works out from the first probes which expert each id names, and builds one spec from those experts."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Sequence

import torch

from moe_compiler.lowering.decline import Decline
from moe_compiler.lowering.detect.region import Region, tensor
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.chain import Chain
from moe_compiler.lowering.ir.selection import Ranges
from moe_compiler.lowering.lift import Lifted, pairs
from moe_compiler.lowering.lift.chains import ChainExpert, assemble_chain
from moe_compiler.lowering.lift.experts import AnyExpert, Expert, Identity, assemble
from moe_compiler.lowering.lift.terms import distinct_rows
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
            if chosen < count:
                votes[chosen].update(
                    {e: 1 for e, column in lifted.mixtures[mixture] if column == (None if own < 0 else own)}
                )
    return [max(each, key=lambda e: (not isinstance(e, Identity), each[e]), default=None) for each in votes]


def ranges_of(flags: Sequence[bool]) -> Ranges:
    """Return the `(start, stop)` ranges of consecutive true flags."""
    runs = [list(run) for flag, run in itertools.groupby(range(len(flags)), flags.__getitem__) if flag]
    return tuple((run[0], run[-1] + 1) for run in runs)


def spec_of(
    experts: Sequence[AnyExpert | None], region: Region, lifted: Lifted, tensor_at: Callable[[Path], torch.Tensor]
) -> tuple[BlockSpec | Chain, tuple[Path, ...]]:
    """Return the block's spec (its sizes, weight layout and activation), and the paths of its weights in the module.

    Identity experts and ids that add nothing are skipped. If the experts are not two-layer MLPs, a generic graph of
    their steps takes the spec's place. Raises `Decline` if the experts are not alike.
    """
    plain, chains = [e for e in experts if isinstance(e, Expert)], [e for e in experts if isinstance(e, ChainExpert)]
    slots, result = lifted.ids.shape[1], tensor(region.result)
    if plain and chains:
        raise Decline(f"expert {experts.index(chains[0])} takes other steps than expert {experts.index(plain[0])}")
    if len(plain) + len(chains) < min(2, len(experts)):
        odd = next(n for n, e in enumerate(experts) if not isinstance(e, Expert if plain else ChainExpert))
        raise Decline(f"the tokens that choose expert {odd} do not all get its result, times their own weight")
    if plain:
        return assemble(plain, slots, result.dtype, tensor_at)
    widest = max([*lifted.casts, *chains[0].dtypes], key=lambda dtype: (dtype.itemsize, dtype in chains[0].dtypes))
    sizes = {"top_k": slots, "hidden": tensor(region.x).shape[-1], "out_features": result.shape[-1]}
    return assemble_chain(chains, tensor_at, out_dtype=result.dtype, pointwise_dtype=widest, **sizes)
