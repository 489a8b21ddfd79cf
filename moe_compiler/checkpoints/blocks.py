"""Lays out one block's quantised experts under the keys of a transformers checkpoint."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

from ..lowering.ir import formats
from ..lowering.ir.block import BlockSpec
from ..lowering.ir.formats import BLOCK
from ..lowering.ir.matmuls import Matmul
from ..quantization.coded import Coded, each_expert, matmuls_of
from ..quantization.convert import quantised_holder
from ..quantization.store import QuantizedWeights
from .contents import role_key
from .experts import axes_of
from .names import Names
from .writers import Fp8Blocks, GptOss, Tensors, Writer


def quantised_stores(model: nn.Module) -> dict[str, QuantizedWeights]:
    """Return the model's containers of quantised experts, by the path of their block."""
    stores = {path: quantised_holder(module) for path, module in model.named_modules()}
    return {path: store for path, store in stores.items() if store is not None}


class SavedBlock:
    """Lays out one block's quantised experts for a writer. A "target" is the model's name for an original tensor."""

    def __init__(self, path: str, store: QuantizedWeights, writer: Writer, names: Names) -> None:
        self.path, self.store, self.writer, self._names = path, store, writer, names
        self.spec = BlockSpec.parse(store.spec)
        self.keys: dict[str, list[str]] = {}  # by target: the keys of its matrices, as a 16-bit checkpoint spells them
        self.is_misread = False  # whether transformers by itself would load wrong or random experts, with no error
        self._matrices = {suffix: self._keys_of(matmul) for suffix, matmul in matmuls_of(self.spec)}

    @property
    def stems(self) -> tuple[str, ...]:
        """The prefixes of the keys of all saved matrices and their scales."""
        return tuple(key.removesuffix("weight") for keys in self.keys.values() for key in keys)

    def tensors(self, stored: Tensors) -> Tensors:
        """Return the weights and scales among a container's `stored` tensors, on the CPU and by checkpoint key.

        Raises `ValueError` if the writer's layout cannot hold them.
        """
        result = Tensors()
        for suffix, matmul in matmuls_of(self.spec):
            matrices = each_expert(stored, f"w{suffix}", self.store.form, matmul.size_k)
            if isinstance(self.writer, GptOss):
                result |= self._stacked(matmul, matrices)
                continue
            for matrix, keys in zip(matrices, self._matrices[suffix], strict=True):
                rows = len(matrix.codes) // len(keys)
                for index, key in enumerate(keys):
                    result |= self._written(key, matrix.rows(slice(index * rows, (index + 1) * rows)))
        return result

    def _written(self, key: str, matrix: Coded) -> Tensors:
        tensors = self.writer.tensors(key, matrix)
        return {key: each.to("cpu", memory_format=torch.contiguous_format, copy=True) for key, each in tensors.items()}

    def _targets(self, matmul: Matmul, name: str) -> list[str]:
        operand = dict(matmul.projections)[name].weight.operand
        return [f"{self.path}.{each}" for each in self.spec.group(self.store.names)[operand]]

    def _stacked(self, matmul: Matmul, matrices: Iterator[Coded]) -> Tensors:
        """Return one expert layer's quantised weights and scales by checkpoint key, each stacked over the experts.

        The output features are put in the order that the model's original parameter has.
        """
        (target,) = self._targets(matmul, matmul.results[0])
        order = torch.empty(len(matmul.results) * matmul.width, dtype=torch.long, device="cpu")
        for rows, (_, projection) in zip(torch.arange(len(order)).split(matmul.width), matmul.projections, strict=True):
            order[axes_of(self.spec, matmul, projection.weight, target).chosen] = rows
        parts = [self._written(target, matrix.rows(order)) for matrix in matrices]
        return {key: torch.stack([part[key] for part in parts]) for key in parts[0]}

    def _keys_of(self, matmul: Matmul) -> list[list[str]]:
        """Choose the keys of one expert layer's matrices. Return, for each expert, those that share out its rows."""
        first, experts = self._targets(matmul, matmul.results[0]), range(self.spec.experts)
        if isinstance(self.writer, GptOss):
            self.keys[first[0]] = first
            return []
        owner, is_list = first[0].rpartition(".")[0], len(first) > 1
        has_blocks = isinstance(self.writer, Fp8Blocks) and self.store.form.storage == formats.FP8_BLOCK
        shares_blocks = has_blocks and len(matmul.results) > 1 and matmul.width % BLOCK != 0
        own = {name: self._own_keys(matmul, name) for name in matmul.results}
        if is_list and not all(own.values()):
            raise ValueError(f"the experts of {self.path} are laid out in a way that no checkpoint can hold")
        if shares_blocks and not is_list:  # gate and up stay one matrix, since a block of scales lies across both
            keys = {matmul.results[0]: [role_key(owner, expert, "gate_up") for expert in experts]}
        elif all(own.values()):
            keys = own
        else:
            keys = {name: [role_key(owner, expert, name) for expert in experts] for name in matmul.results}
        self.is_misread |= keys is not own or (not is_list and self.writer.is_misread(matmul.width, matmul.size_k))
        for name, by_expert in keys.items():
            targets = self._targets(matmul, name)
            for expert, key in enumerate(by_expert):
                self.keys.setdefault(targets[expert if is_list else 0], []).append(key)
        return [list(each) for each in zip(*keys.values(), strict=True)]

    def _own_keys(self, matmul: Matmul, name: str) -> list[str]:
        """Return each expert's key for a projection in this model family's checkpoints.

        The list is empty if those checkpoints have no key for this projection alone.
        """
        names, targets = self._names, self._targets(matmul, name)
        keys = [key for target in targets for key in names.saved_keys(target)]
        try:
            axes = axes_of(self.spec, matmul, dict(matmul.projections)[name].weight, targets[0])
        except ValueError:
            return []
        place = names.place(keys[0])
        if axes.is_transposed or axes.outputs != matmul.width * place.part[1] or not place.keeps_rows:
            return []
        if len(targets) > 1:
            return keys
        part = axes.chosen.start // matmul.width
        by_expert = {place.expert(key): key for key in keys if (place := names.place(key)).part[0] == part}
        return [] if None in by_expert else [by_expert[expert] for expert in range(self.spec.experts)]
