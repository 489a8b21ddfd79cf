"""The module that holds one rank's shard of a block's experts, and the hooks that save and load the shard."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..analysis.replicas import real
from ..lowering.ir.block import BlockSpec
from ..lowering.ir.formats import Format
from ..lowering.ir.operands import Operand
from ..ops.experts import run_experts
from ..ops.named_weights import as_cached_text
from ..quantization.store import would_round
from ..runtime import scale_range
from ..stores import STORE, Store, store_of
from . import data_parallel, modes, privates, shards
from .checkpoints import Pieces
from .collectives import shared, summed
from .optimizers import watch_optimizers
from .placement import Placement
from .shards import EMPTY
from .team import Team


class ShardedWeights(Store):
    """A weight container that runs a block's experts with the other ranks, on this rank's shard of them.

    It wraps a plain or a quantised container that holds the shard. That child is named after the rank, so that no two
    ranks' optimiser states share a key. Weights that train, and were a parameter for each expert, remain so, since an
    idle expert must then get no gradient. All others are stacked.
    """

    description = "sharded"

    def __init__(
        self,
        source: Store,
        wholes: dict[str, Tensor],
        team: Team,
        placement: Placement,
        share: shards.Share,
        records: bool,
        trained: Container[str],
    ) -> None:
        """Create this rank's expert parameters, by copying its experts and its part of their width from a block's.

        `wholes` are the unsharded tensors, by their keys in the block's state dict, and `trained` has the keys of the
        ones that train. If `records` is set, each expert's tokens are counted in `load`.
        """
        super().__init__(source.spec, source.names, source.dtype)
        self.team, self.placement, self.records = team, placement, records
        self.share = (share.experts, share.inner.start, share.inner.stop, share.has_last_bias)
        self._is_plain = source.form is None
        self.wholes = {key: torch.empty_like(tensor.detach(), device="meta") for key, tensor in wholes.items()}
        self._tables: dict[torch.device, Tensor] = {}
        self.load: Tensor | None = None  # each expert's count of tokens; the last entry counts slots with no expert
        self.averaging: data_parallel.Averaging | None = None
        self._has_trained = False
        self._gradient_hooks: list[RemovableHandle] = []

        form, like = source.form, next(iter(wholes.values()))
        spec = BlockSpec.parse(self.spec)
        # All ranks must agree on what trains, so that goes by the whole block and not by this rank's share.
        everything = shards.Share(tuple(range(spec.experts)), range(spec.inner), True)
        keys: dict[str, list[str]] = {}
        for piece in shards.cut(spec, self.wholes, self.names, form, everything)[1]:
            keys.setdefault(piece.local, []).append(piece.key)
        trains = {name: [key in trained for key in group] for name, group in keys.items()}
        self._frozen_among_trained = [
            key for name, group in keys.items() for key in group if any(trains[name]) and key not in trained
        ][:1]
        sources = {} if form else shards.sources_by_expert(spec)
        # For each weight that is not stacked: its first original's index in `names`, and its local parameters' names.
        self.listed = {
            name: (start, [shards.listed_name(name, slot) for slot in range(len(share.experts))])
            for name, start in sources.items()
            if any(trains[name])
        }
        layouts, self.pieces = shards.cut(spec, self.wholes, self.names, form, share, self.listed)
        if self.listed:
            layouts[EMPTY] = (0,), self.dtype
        frozen = {name for name, flags in trains.items() if not any(flags)}
        parameters = {
            name: nn.Parameter(like.new_empty(shape, dtype=dtype), name not in frozen)
            for name, (shape, dtype) in layouts.items()
        }
        self.add_module(team.name, source.with_tensors(parameters))
        self.fill(wholes)
        privates.hide_from_fsdp(self)
        watch_optimizers()

    @property
    def local(self) -> Store:
        """The container that holds this rank's shard."""
        return self._modules[self.team.name]  # type: ignore[return-value]

    @property
    def form(self) -> Format | None:
        return self.local.form

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.local.tensors

    def header(self) -> Tensor | None:
        return self.local.header()

    def upgraded(self, header: Tensor | None, given: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.local.upgraded(header, given)

    def run(self, x: Tensor, ids: Tensor, weights: Tensor, spec: str) -> Tensor:
        """Return each token's weighted sum of its experts' outputs, on whichever ranks those experts lie.

        This is a collective. `spec` describes the block's original, unsharded weights.
        """
        team, local, table = self.team, functools.partial(self._run_local, spec), self._table(x.device)
        experts, has_replicas = table.shape[1] - 1, table.shape[2] > 1
        if torch.is_grad_enabled():
            self._check_training(x, has_replicas)
        ids = ids.long()
        chosen = torch.where((ids >= 0) & (ids < experts), ids, experts)
        if self.records and self.load is not None:
            self.load.scatter_add_(0, chosen.flatten(), torch.ones_like(chosen).flatten())
        if team.experts is None:
            return local(x, chosen, weights)
        turn: Any = 0
        if has_replicas:  # tokens take turns among an expert's replicas
            first = 0 if team.mode == "replicated" else team.experts.rank()
            turn = torch.arange(first, first + x.shape[0], device=x.device)[:, None] % table[2, chosen, 0]
        routes = modes.Routes(table[0, chosen, turn], table[1, chosen, turn], weights)
        if team.mode == "decode":
            return modes.decode(x, routes, local, team.experts, team.max_tokens)
        return (modes.replicated if team.mode == "replicated" else modes.all_to_all)(x, routes, local, team.experts)

    def skippable(self, ids: Tensor, starts: tuple[int, ...], is_under_fsdp: bool) -> tuple[Tensor, list[list[Tensor]]]:
        """Return which of this rank's experts are busy, and the lists of parameters that the idle ones leave out.

        The first result has each local expert's id if a token of any rank chose it, and -1 if not. `ids` are this
        rank's choices, and `starts` is as in `Skipping`. This is a collective, over the mesh and the shard's copies.
        """
        lists = [names for start, names in self.listed.values() if start in starts]
        if not lists or not self.tensors[EMPTY].requires_grad:
            return ids.new_empty(0), []
        if is_under_fsdp and self.averaging is None:
            data_parallel.join_fsdp(self)
        table, tensors = self._table(ids.device), self.tensors
        experts, own = table.shape[1] - 1, len(self.share[0])
        places = ids.flatten().long().clamp(-1, experts)  # both -1 and `experts` index the spare last flag
        is_busy = table.new_zeros(experts + 1).index_fill(0, places, 1)
        for group in (self.team.with_own_tokens, self.averaging.copies if self.averaging else None):
            is_busy = is_busy if group is None else summed(is_busy, group)
        is_own = table[0, :, 0] == (0 if self.team.experts is None else self.team.experts.rank())
        slots = torch.where(is_own & (is_busy > 0), table[1, :, 0], -1)
        local = torch.arange(own, device=ids.device)
        busy = torch.where((slots == local[:, None]).any(1), local, -1)
        return busy, [[tensors[name] for name in names] for names in lists if names and names[0] in tensors]

    def _check_training(self, x: Tensor, has_replicas: bool) -> None:
        """Raise if sharded experts would train wrongly, as when replicas train or a parameter is partly frozen.

        The first training call also checks the order of DDP wrapping, and that ranks agree on tokens where they must.
        """
        trains = any(tensor.requires_grad for tensor in self.tensors.values())
        if trains and has_replicas:
            raise RuntimeError("replicas of an expert would drift apart in training: freeze them, or use no_grad()")
        if trains and self._frozen_among_trained:
            raise RuntimeError(
                f"`{self._frozen_among_trained[0]}` is frozen, but shares a sharded parameter with weights that train: "
                "freeze all of them or none before `parallelize`, or use no_grad()"
            )
        if (trains or x.requires_grad) and not torch.compiler.is_compiling() and not self._has_trained:
            data_parallel.check_first_step(self, x)
            self._has_trained = True

    def originals(self) -> dict[str, Tensor]:
        """Return the replaced weights on the meta device, in the dtype that any `fully_shard` would cast them to."""
        fsdp = privates.fsdp_around(real(self))
        dtype = (fsdp and fsdp.param_dtype) or self.dtype
        return {
            name: torch.empty_strided(like.shape, like.stride(), dtype=dtype, device="meta")
            for name, like in super().originals().items()
        }

    def _run_local(self, spec: str, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Run this rank's experts, given local expert ids, and sum over the ranks that split the inner width."""
        group, tensors = self.team.inner, self.tensors
        if any(tensor.device != x.device for tensor in tensors.values()):
            raise RuntimeError(f"the tokens are on {x.device}, and this rank's experts on {self.device}")
        if group:
            x, weights = shared(x, group), shared(weights, group)
        if not self.share[0] or self.share[1] == self.share[2]:
            # An empty shard gives zeros that depend on all inputs, so that its rank joins the backward's collectives.
            block, inputs = BlockSpec.parse(spec), [t for t in (x, weights, *tensors.values()) if t.requires_grad]
            out = x.new_zeros((x.shape[0], block.out_features), dtype=block.out_dtype)
            out = sum((tensor[:0].sum().to(out.dtype) for tensor in inputs), out)
        elif self.listed:
            out = self._run_listed(spec, x, ids, weights)
        else:
            out = self.local.run(x, ids, weights, self._spec_for(tensors, spec))
        return summed(out, group) if group else out

    def _run_listed(self, spec: str, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Run this rank's experts where some of their weights are a parameter for each expert."""
        tensors, later = self.tensors, {name for _, names in self.listed.values() for name in names[1:]}
        if (empty := tensors.pop(EMPTY)).requires_grad and torch.is_grad_enabled():
            weights = weights + empty.sum().to(weights.dtype)
        stack_names = {names[0]: name for name, (_, names) in self.listed.items()}
        firsts = {stack_names.get(name, name): tensor for name, tensor in tensors.items() if name not in later}
        return run_experts(x, ids, weights, list(tensors.values()), self._spec_for(firsts, spec))

    def _spec_for(self, operands: dict[str, Tensor], spec: str) -> str:
        """Return the JSON spec of a call on this rank's shard, given the first tensor of each of its operands."""
        options = self._is_plain, self.share, self.team.mode, tuple(self.listed), torch.is_grad_enabled()
        return _local_spec(operands, spec, *options)

    def _table(self, device: torch.device) -> Tensor:
        """Return the int32 table `[3, experts + 1, copies]` that says where the copies of each expert lie.

        Its three planes hold each copy's rank, the copy's id on that rank, and the expert's number of copies. The extra
        last expert stands for "no expert", and has rank and id -1. The table is made once for each device, together
        with the counters in `load` if they are wanted.
        """
        if device not in self._tables:
            copies: list[list[tuple[int, int]]] = [[] for _ in range(BlockSpec.parse(self.spec).experts)]
            for rank, experts in enumerate(self.placement):
                for slot, expert in enumerate(experts):
                    copies[expert].append((rank, slot))
            most = max(map(len, copies))
            rows = [[(*each[n % len(each)], len(each)) for n in range(most)] for each in [*copies, [(-1, -1)]]]
            with torch.inference_mode(False):
                self._tables[device] = torch.tensor(rows, dtype=torch.int32, device=device).permute(2, 0, 1)
                if self.records and device.type != "meta":
                    self.load = torch.zeros(len(rows), dtype=torch.long, device=device)
        return self._tables[device]

    def boxes(self) -> dict[str, dict[torch.Size, Tensor]]:
        """Return views of this rank's slices, by the unsharded tensor's key and then by their offsets within it."""
        tensors = self.local.stored()
        boxes: dict[str, dict[torch.Size, Tensor]] = {key: {} for key in self.wholes}
        for piece in self.pieces:
            boxes[piece.key][piece.corner] = piece.box(tensors[piece.local].detach())
        return boxes

    @torch.no_grad()
    def fill(self, given: dict[str, Tensor]) -> None:
        """Copy this rank's slices into its expert parameters, from whole tensors or saved slices, by state-dict key.

        Raises `ValueError` if a tensor has another shape or other slices, or holds scales that would be rounded.
        """
        scale_range.forget()
        for key, source in given.items():
            parts = source.boxes.values() if isinstance(source, Pieces) else [source]
            if self.form and any(would_round(key, part, self.wholes[key]) for part in parts):
                raise ValueError(
                    f"{key} is {source.dtype}, and would be rounded to {self.wholes[key].dtype}: "
                    "load these weights before `parallelize`"
                )
        for key, boxes in self.boxes().items():
            for corner, box in boxes.items() if key in given else ():
                source, place = given[key], tuple(slice(n, n + size) for n, size in zip(corner, box.shape, strict=True))
                part = source.boxes.get(corner) if isinstance(source, Pieces) else source[place]
                if part is None or part.shape != box.shape or source.shape != self.wholes[key].shape:
                    raise ValueError(f"{key} has another shape, or holds the pieces of another rank or placement")
                box.copy_(part)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> ShardedWeights:
        super()._apply(fn)
        self._table(self.device)  # built now: the first call may be captured or compiled
        self._watch_gradients()  # the parameters may be new ones
        return self

    def _watch_gradients(self) -> None:
        """Replace the hooks that average this rank's expert gradients and let clipping count all ranks' shards."""
        for handle in self._gradient_hooks:
            handle.remove()
        self._gradient_hooks = data_parallel.watch_gradients(self)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_gradient_hooks": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._watch_gradients()  # a copy of a parameter has no hooks


def save_original_keys(block: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    """Rewrite a sharded block's state dict in place, so that it has the keys and shapes from before sharding.

    Each entry is a tensor subclass, `Pieces`, that holds values only for this rank's slices. This is the block's
    state-dict post-hook.
    """
    store: Any = store_of(block)
    for name in store.tensors:
        del state_dict[f"{prefix}{STORE}.{store.team.name}.{name}"]
    for key, boxes in store.boxes().items():
        if boxes:
            state_dict[prefix + key] = Pieces(store.wholes[key].shape, next(iter(boxes.values())), boxes)
    if (header := store.header()) is not None:
        state_dict[f"{prefix}{STORE}.format"] = header


def load_original_keys(block: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
    """Copy this rank's slices of the experts into a sharded block, from a state dict with the unsharded keys.

    This is the block's pre-hook for `load_state_dict`. An entry may be a whole tensor, or the slices that this rank
    saved (`Pieces`).
    """
    store: Any = store_of(block)
    *_, missing, _, errors = rest
    given = {key: state_dict.pop(prefix + key) for key in store.wholes if prefix + key in state_dict}
    missing += [prefix + key for key in dict.fromkeys(piece.key for piece in store.pieces) if key not in given]
    header = state_dict.pop(f"{prefix}{STORE}.format", None) if store.form else None
    try:
        if given and store.form:
            by_name = {key.removeprefix(f"{STORE}."): tensor for key, tensor in given.items()}
            given = {f"{STORE}.{name}": tensor for name, tensor in store.upgraded(header, by_name).items()}
        if given and next(store.parameters()).is_meta:
            if not metadata.get("assign_to_params_buffers"):
                raise ValueError("its shard is on the meta device: call to_empty() first, or load with assign=True")
            store.to_empty(device=next(iter(given.values())).device)
        store.fill(given)
    except ValueError as error:
        errors.append(f"{prefix.rstrip('.') or 'the block'}: {error}")
    state_dict.update({f"{prefix}{STORE}.{store.team.name}.{name}": tensor for name, tensor in store.tensors.items()})


@as_cached_text
def _local_spec(
    operands: dict[str, Operand],
    spec: str,
    is_plain: bool,
    share: Any,
    mode: str,
    listed: tuple[str, ...],
    trains: bool,
) -> BlockSpec:
    """Return the spec of a call for this rank's shard alone, to pass to the container that holds the shard.

    Its `sparsity` estimates how many top-k slots arrive for each one that names a local expert. The decorator caches
    the spec's JSON. The operands that `listed` names are a tensor for each expert.
    """
    own = shards.Share(share[0], range(share[1], share[2]), share[3])
    block = BlockSpec.parse(spec)
    part = len(own.experts) / block.experts
    arrives = 1 - (1 - part) ** block.top_k if mode == "all_to_all" else 1  # the share of all tokens that come here
    if is_plain:
        operands = {name: replace(each, per_expert=name in listed) for name, each in operands.items()}
        block = shards.over_local_tensors(block, operands, own)
    sparsity = max(1, round(arrives / part))
    # Other ranks' tokens bring slots for experts that are not here. Rows for all would outweigh the unsharded block's.
    recomputes = block.recomputes or (trains and sparsity > 1 and mode != "replicated")
    return replace(block, experts=len(own.experts), inner=len(own.inner), sparsity=sparsity, recomputes=recomputes)
