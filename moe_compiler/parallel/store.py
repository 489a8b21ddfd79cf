"""A block's experts as one rank holds them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..analysis.stores import STORE, Store, store_of
from ..lowering.ir.block import BlockSpec
from ..lowering.ir.formats import Format
from ..lowering.ir.operands import Operand
from ..ops.experts import run_experts
from ..ops.named_weights import as_cached_text
from ..quantization.store import QuantizedWeights, apply_to_bytes
from . import modes, shards
from .checkpoints import Pieces
from .collectives import shared, summed
from .placement import Placement


@dataclass(frozen=True)
class Team:
    """The ranks that share a block, and how."""

    experts: ProcessGroup | None
    inner: ProcessGroup | None
    mode: str
    max_tokens: int
    name: str  # of this rank's place

    def __deepcopy__(self, memo: Any) -> Team:
        return self


class ShardedWeights(Store):
    """Its parameters are in a child named after the rank, so that no two ranks' optimiser states share a key."""

    description = "sharded"

    def __init__(
        self,
        source: Store,
        wholes: dict[str, Tensor],
        team: Team,
        placement: Placement,
        share: shards.Share,
        records: bool,
    ) -> None:
        """`wholes` are the tensors to cut, by their keys in the block's state dict."""
        super().__init__(source.spec, source.names, source.dtype)
        self.team, self.placement, self.records = team, placement, records
        self.share = (share.experts, share.inner.start, share.inner.stop, share.has_last_bias)
        self.options = source.options if isinstance(source, QuantizedWeights) else None
        self.header = source.header() if isinstance(source, QuantizedWeights) else None
        self.wholes = {key: torch.empty_like(tensor.detach(), device="meta") for key, tensor in wholes.items()}
        self._tables: dict[torch.device, Tensor] = {}
        self.load: Tensor | None = None  # tokens for each expert, and then slots with none
        self.add_module(team.name, local := nn.Module())

        form, like = self.options and Format(*self.options), next(iter(wholes.values()))
        layouts, self.pieces = shards.cut(BlockSpec.parse(self.spec), self.wholes, self.names, form, share)
        trains = any(tensor.requires_grad for tensor in wholes.values())
        for name, (shape, dtype) in layouts.items():
            keys = [piece.key for piece in self.pieces if piece.local == name]
            requires_grad = any(wholes[key].requires_grad for key in keys) if keys else trains and not form
            local.register_parameter(name, nn.Parameter(like.new_empty(shape, dtype=dtype), requires_grad))
        self.fill(wholes)

    @property
    def tensors(self) -> dict[str, Any]:
        return self._modules[self.team.name]._parameters  # type: ignore[union-attr]

    def run(self, x: Tensor, ids: Tensor, weights: Tensor, spec: str) -> Tensor:
        team, local, table = self.team, functools.partial(self._run_local, spec), self._table(x.device)
        experts, has_replicas = table.shape[1] - 1, table.shape[2] > 1
        if has_replicas and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors.values()):
            raise RuntimeError("replicas of an expert would drift apart in training: freeze them, or use no_grad()")
        ids = ids.long()
        chosen = torch.where((ids >= 0) & (ids < experts), ids, experts)
        if self.records and self.load is not None:
            self.load.scatter_add_(0, chosen.flatten(), torch.ones_like(chosen).flatten())
        if team.experts is None:
            return local(x, chosen, weights)
        turn: Any = 0
        if has_replicas:  # tokens take turns among them
            first = 0 if team.mode == "replicated" else team.experts.rank()
            turn = torch.arange(first, first + x.shape[0], device=x.device)[:, None] % table[2, chosen, 0]
        routes = modes.Routes(table[0, chosen, turn], table[1, chosen, turn], weights)
        if team.mode == "decode":
            return modes.decode(x, routes, local, team.experts, team.max_tokens)
        return (modes.replicated if team.mode == "replicated" else modes.all_to_all)(x, routes, local, team.experts)

    def _run_local(self, spec: str, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        group, tensors = self.team.inner, self.tensors
        if any(tensor.device != x.device for tensor in tensors.values()):
            raise RuntimeError(
                f"the tokens are on {x.device}, and this rank's experts on {next(self.parameters()).device}"
            )
        if group:
            x, weights = shared(x, group), shared(weights, group)
        if self.share[0] and self.share[1] < self.share[2]:
            out = run_experts(
                x,
                ids,
                weights,
                list(tensors.values()),
                _spec_text(tensors, spec, self.options, self.share, self.team.mode),
            )
        else:  # zeros that depend on all inputs: the other ranks expect this one in their backward
            block, inputs = BlockSpec.parse(spec), [t for t in (x, weights, *tensors.values()) if t.requires_grad]
            out = x.new_zeros((x.shape[0], block.out_features), dtype=block.out_dtype)
            out = sum((tensor[:0].sum().to(out.dtype) for tensor in inputs), out)
        return summed(out, group) if group else out

    def _table(self, device: torch.device) -> Tensor:
        """`[3, experts + 1, copies]`: each copy's rank, its id there, and how many there are; last, no expert."""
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
        """By key and by corner, views of the local tensors."""
        boxes: dict[str, dict[torch.Size, Tensor]] = {key: {} for key in self.wholes}
        for piece in self.pieces:
            boxes[piece.key][piece.corner] = piece.box(self.tensors[piece.local].detach())
        return boxes

    @torch.no_grad()
    def fill(self, given: dict[str, Tensor]) -> None:
        """From whole tensors, or from this rank's own pieces."""
        for key, boxes in self.boxes().items():
            for corner, box in boxes.items() if key in given else ():
                source, place = given[key], tuple(slice(n, n + size) for n, size in zip(corner, box.shape, strict=True))
                part = source.boxes.get(corner) if isinstance(source, Pieces) else source[place]
                if part is None or part.shape != box.shape or source.shape != self.wholes[key].shape:
                    raise ValueError(f"{key} has another shape, or holds the pieces of another rank or placement")
                box.copy_(part)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> ShardedWeights:
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=next(self.parameters()).device)).dtype
        super()._apply(functools.partial(apply_to_bytes, fn, dict(self.tensors)) if self.options else fn)
        self._table(next(self.parameters()).device)  # now, since a first call may be under a CUDA graph or a compiler
        return self


def save_original_keys(block: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    store: Any = store_of(block)
    for name in store.tensors:
        del state_dict[f"{prefix}{STORE}.{store.team.name}.{name}"]
    for key, boxes in store.boxes().items():
        if boxes:
            state_dict[prefix + key] = Pieces(store.wholes[key].shape, next(iter(boxes.values())), boxes)
    if store.header is not None:
        state_dict[f"{prefix}{STORE}.format"] = store.header.clone()


def load_original_keys(block: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
    store: Any = store_of(block)
    *_, missing, _, errors = rest
    given = {key: state_dict.pop(prefix + key) for key in store.wholes if prefix + key in state_dict}
    missing += [prefix + key for key in dict.fromkeys(piece.key for piece in store.pieces) if key not in given]
    header = state_dict.pop(f"{prefix}{STORE}.format", None) if store.header is not None else None
    try:
        if given and store.header is not None and (header is None or header.tolist() != store.header.tolist()):
            raise ValueError("the weights are quantised in another format, or in another version of it")
        if given and next(store.parameters()).is_meta:
            if not metadata.get("assign_to_params_buffers"):
                raise ValueError("its shard is on the meta device: call to_empty() first, or load with assign=True")
            store.to_empty(device=next(iter(given.values())).device)
        store.fill(given)
    except ValueError as error:
        errors.append(f"{prefix.rstrip('.') or 'the block'}: {error}")
    state_dict.update({f"{prefix}{STORE}.{store.team.name}.{name}": tensor for name, tensor in store.tensors.items()})


@as_cached_text
def _spec_text(operands: dict[str, Operand], spec: str, options: Any, share: Any, mode: str) -> BlockSpec:
    own = shards.Share(share[0], range(share[1], share[2]), share[3])
    block = BlockSpec.parse(spec)
    part = len(own.experts) / block.experts
    arrives = 1 - (1 - part) ** block.top_k if mode == "all_to_all" else 1  # the share of all tokens that come here
    local = shards.local_spec(block, operands, options and Format(*options), own)
    return replace(local, sparsity=max(1, round(arrives / part)))
