"""Decides whether a fused block must recompute its pre-activations in the backward, to save as little as the loop."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from moe_compiler.lowering.capture.forwards import is_expert_parallel
from moe_compiler.lowering.detect.provenance import Provenance
from moe_compiler.lowering.replace.fusion import Drops, Fusion
from moe_compiler.lowering.verify.drops import ProbeRun

_LEAST_FILLED = 0.8  # with fewer slots filled, a row for every slot may take more than 1.25 times the loop's memory


def must_recompute(module: nn.Module, runs: Sequence[ProbeRun], fusion: Fusion, sources: Iterable[Provenance]) -> bool:
    """Tell whether the original expert loop may save less than a row of pre-activations for each slot.

    The fused block must then recompute them. The loop saves less if it checkpoints its experts, or if slots may be
    empty: the fused block cannot size its buffers to the (token, expert) pairs without waiting for the device.
    `sources` is what is known of the code that made the ids.
    """
    regions = [run.region for run in runs]
    return (
        any(call in region.inlined for region in regions for call in region.trace.seen.checkpoints)
        or regions[0].layout.form.has_slot_for_each_expert
        or fusion.drops != Drops()
        or is_expert_parallel(module)  # most slots are for other ranks' experts
        or runs[0].trusts_zeros
        or fusion.groups[0].ids != ((0, fusion.choices),)
        or any(source.is_masked or (source.choices or 0) > fusion.choices for source in sources)
    )


def are_sparse(ids: Tensor, experts: int) -> bool:
    """Tell whether so many of the ids name no expert that the fused block must recompute. This waits for the device."""
    return int(((ids >= 0) & (ids.long() < experts)).sum()) < _LEAST_FILLED * ids.numel()


def may_have_sparse_ids(fusion: Fusion, sources: Iterable[Provenance]) -> bool:
    """Tell whether only a call's ids can show how many of their slots name an expert, as when they are an argument."""
    return not fusion.ids_in_range and all(source.choices is None for source in sources)
