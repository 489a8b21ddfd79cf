"""Defines the weight container that runs quantised tensors. A block's own, `QuantizedWeights`, derives from it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..lowering.guards.layouts import KnownLayouts
from ..lowering.ir.block import BlockSpec
from ..lowering.ir.formats import FORMATS, Format
from ..lowering.ir.operands import Operand
from ..lowering.ir.stacked import stacked_spec
from ..lowering.privates import is_observed
from ..migrations import QUANTIZED_TENSORS
from ..ops.named_weights import as_cached_text
from ..runtime import packed_cpu
from ..stores import Resolved, Store


class QuantizedTensors(Store):
    """A weight container for stacked, quantised experts, whose codes and scales no cast changes.

    Its parameters (`w13`, `w13_scale`, `b13`, `w2` and so on) are the arguments of `fused_experts` with the same names.
    """

    description = "quantised"
    takes_adapters = True

    def __init__(
        self, spec: str, names: Sequence[str], dtype: torch.dtype, form: Format, tensors: Mapping[str, nn.Parameter]
    ) -> None:
        super().__init__(spec, names, dtype)
        self.options = (form.name, form.group, form.quantizes_tokens, form.power_of_two)
        self.packing = ""  # the CPU instruction set that the weights are repacked for, if any
        self._parameters.update(tensors)
        self._start_cache()

    def _start_cache(self) -> None:
        self._order = tuple(self.tensors)
        self._specs = KnownLayouts[str]()  # the resolved spec, by the caller's spec and the tensors' layouts

    @property
    def form(self) -> Format:
        return Format(*self.options)

    def resolve(self, ids: Tensor, spec: str) -> Resolved:
        """Return the ids as they are, the quantised tensors, and the caller's spec rewritten over those.

        The spec is kept, but the tensors are fetched and their layouts tested at each call: FSDP and accelerate replace
        parameters, or their data, without telling the module.
        """
        parameters: dict[str, Any] = self._parameters
        tensors = [parameters[name] for name in self._order]
        is_eager = not is_observed()
        if is_eager and (text := self._specs.get(tensors, spec)) is not None:
            return Resolved(ids, tensors, text)
        for tensor in tensors:
            if tensor.device != tensors[0].device:
                raise RuntimeError(f"the quantised experts are on both {tensors[0].device} and {tensor.device}")
        text = _spec_text(dict(zip(self._order, tensors, strict=True)), spec, self.options, self.packing)
        if is_eager:
            self._specs.add(tensors, spec, text)
        return Resolved(ids, tensors, text)

    def with_tensors(self, tensors: Mapping[str, nn.Parameter]) -> Store:
        return QuantizedTensors(self.spec, self.names, self.dtype, self.form, tensors)

    def header(self) -> Tensor:
        """Return the state dict's `format` entry: the layout's version, the format's number and the group size.

        The entry is a tensor, so that safetensors can hold it.
        """
        return torch.tensor([QUANTIZED_TENSORS.version, self.form.storage.number, self.form.group], device="cpu")

    def upgraded(self, header: Tensor | None, given: dict[str, Tensor]) -> dict[str, Tensor]:
        found, form = [] if header is None else header.flatten().tolist(), self.form
        given = QUANTIZED_TENSORS.upgrade(found[0] if found else None, given)
        if found[1:] != [form.storage.number, form.group]:
            names = {storage.number: name for name, storage in FORMATS.items()}
            theirs = names.get(found[1] if len(found) == 3 else -1, "an unknown format")
            raise ValueError(
                f"the weights are {theirs} (group {found[-1]}), and the model is {form.name} (group {form.group})"
            )
        return given

    def extra_repr(self) -> str:
        return self.form.label

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Store:
        """Apply a conversion such as `.to()`. A change of dtype leaves the quantised values and scales as they are."""
        return super()._apply(functools.partial(_apply_to_bytes, fn, self.tensors))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_order", "_specs")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start_cache()


def _apply_to_bytes(fn: Callable[[Tensor], Tensor], tensors: dict[str, Tensor], tensor: Tensor) -> Tensor:
    """Apply a module's conversion `fn` to one tensor, keeping the dtype of quantised weights and their scales.

    `tensors` are the weight container's, by name. All of them but the biases are passed to `fn` as raw bytes.
    """
    if not any(tensor is own for name, own in tensors.items() if not name.startswith("b")):
        return fn(tensor)
    return fn(tensor.detach().view(torch.uint8)).view(tensor.dtype)


@as_cached_text
def _spec_text(operands: dict[str, Operand], spec: str, options: Any, packing: str) -> BlockSpec:
    """Return the block's spec, rewritten over the quantised tensors. The decorator caches it as JSON text."""
    form = Format(*options)
    form = replace(form, group=packed_cpu.packed_group(form), packing=packing) if packing else form
    return stacked_spec(BlockSpec.parse(spec), operands, form)
