"""Defines the weight container that runs quantised tensors. Its subclass `QuantizedWeights` saves and loads them."""

from __future__ import annotations

import math
import operator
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
from ..lowering.schedule.cpu import rounds_on_cpu
from ..migrations import QUANTIZED_TENSORS
from ..ops.named_weights import as_cached_text
from ..stores import Resolved, Store
from .as_bytes import SCALES, from_bytes, is_bytes, is_coded, to_bytes, typed_layout


class QuantizedTensors(Store):
    """Holds and runs stacked, quantised experts, as a weight container whose codes and scales no cast changes.

    Its parameters (`w13`, `w13_scale`, `b13`, `w2` and so on) hold the arguments of `fused_experts` with the same
    names. All but the biases hold them as bytes, and `stored` gives them in their own dtypes.
    """

    description = "quantised"
    takes_adapters = True
    keeps_float_tokens = False  # for pickles of earlier releases

    def __init__(
        self, spec: str, names: Sequence[str], dtype: torch.dtype, form: Format, tensors: Mapping[str, nn.Parameter]
    ) -> None:
        super().__init__(spec, names, dtype)
        self.options = (form.name, form.group, form.quantizes_tokens, form.power_of_two)
        self.keeps_float_tokens = form.keeps_float_tokens
        self._parameters.update(tensors)
        self._set_up()

    def _set_up(self) -> None:
        """Replace any codes and scales that have their own dtypes by their bytes, and start the cache of specs."""
        for name, tensor in self.tensors.items():
            if is_coded(name) and not self._is_held(name, tensor):
                self._parameters[name] = nn.Parameter(to_bytes(tensor), requires_grad=False)
        self._order = tuple(self.tensors)
        self._specs = KnownLayouts[str]()  # the resolved spec, by the caller's spec and the tensors' layouts

    def _is_held(self, name: str, tensor: Tensor) -> bool:
        """Tell whether codes or scales are bytes already, even if a cast has given those another dtype since."""
        is_one_byte = name in SCALES and bool(self.form.storage.scale_code)
        return is_one_byte or is_bytes(name, tensor, self.form)

    @property
    def form(self) -> Format:
        return Format(*self.options, keeps_float_tokens=self.keeps_float_tokens)

    def resolve(self, ids: Tensor, spec: str) -> Resolved:
        """Return the ids as they are, the tensors as they are held, and the caller's spec rewritten over those.

        The spec is kept, but the tensors are fetched and their layouts tested at each call: FSDP and accelerate replace
        parameters, or their data, without telling the module.
        """
        parameters: dict[str, Any] = self._parameters
        tensors = [parameters[name] for name in self._order]
        is_eager = not is_observed()
        if is_eager and (text := self._specs.get(tensors, spec)) is not None:
            return Resolved(ids, tensors, text)
        usable = self._for_a_call()
        device = usable["w13"].device
        for tensor in usable.values():
            if tensor.device != device:
                raise RuntimeError(f"the quantised experts are on both {device} and {tensor.device}")
        text = _spec_text(usable, spec, self.options, self.keeps_float_tokens, device.type == "cpu")
        if is_eager and all(map(operator.is_, tensors, usable.values())):
            self._specs.add(tensors, spec, text)
        return Resolved(ids, list(usable.values()), text)

    def _for_a_call(self) -> dict[str, Tensor]:
        """Return the tensors that a call runs on."""
        return {name: plain_bytes(name, tensor) for name, tensor in self.tensors.items()}

    def stored(self) -> dict[str, Tensor]:
        return {name: self._documented(name, tensor) for name, tensor in self.tensors.items()}

    def _documented(self, name: str, held: Tensor) -> Tensor:
        """Return one of the parameters detached, and in its documented dtype and layout."""
        return from_bytes(name, held, self.form) if is_coded(name) else held.detach()

    def with_tensors(self, tensors: Mapping[str, nn.Parameter]) -> Store:
        return QuantizedTensors(self.spec, self.names, self.dtype, self.form, tensors)

    def header(self) -> Tensor:
        """Return the state dict's `format` entry: the layout's version, the format's number and the group size.

        The entry is a tensor, so that safetensors can hold it.
        """
        return torch.tensor([QUANTIZED_TENSORS.version, self.form.storage.number, self.form.group], device="cpu")

    def upgraded(self, header: Tensor | None, given: dict[str, Tensor]) -> dict[str, Tensor]:
        found, form = [] if header is None else header.flatten().tolist(), self.form
        if header is not None and header.is_floating_point():  # it has been through the parameter `format`
            own = self.header()
            found = own.tolist() if found == own.to(header.dtype).tolist() else found
        given = QUANTIZED_TENSORS.upgrade(found[0] if found else None, given)
        if found[1:] != [form.storage.number, form.group]:
            names = {storage.number: name for name, storage in FORMATS.items()}
            theirs = names.get(found[1] if len(found) == 3 else -1, "an unknown format")
            raise ValueError(
                f"the weights are {theirs} (group {found[-1]}), and the model is {form.name} (group {form.group})"
            )
        return {
            name: from_bytes(name, each, form) if is_bytes(name, each, form) else each for name, each in given.items()
        }

    def extra_repr(self) -> str:
        return self.form.label

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Store:
        """Apply a conversion such as `.to()`. A change of dtype leaves the quantised values and scales as they are."""
        coded = {id(tensor): name for name, tensor in self.tensors.items() if is_coded(name)}
        return super()._apply(lambda tensor: plain_bytes(coded.get(id(tensor), ""), fn(tensor)))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_order", "_specs")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._set_up()


def plain_bytes(name: str, tensor: Tensor) -> Tensor:
    """Return a container's codes or scales as contiguous uint8, which is a copy only if they have been converted.

    That happens under code that casts all parameters, whatever their dtype. A bias is returned as it is.
    """
    if not is_coded(name) or (tensor.dtype == torch.uint8 and tensor.is_contiguous()):
        return tensor
    return tensor.to(torch.uint8).contiguous()


@as_cached_text
def _spec_text(held: dict[str, Operand], spec: str, options: Any, keeps_float_tokens: bool, is_cpu: bool) -> BlockSpec:
    """Return the block's spec, rewritten over the tensors that the bytes stand for. The decorator caches its JSON."""
    form, operands = replace(Format(*options), keeps_float_tokens=keeps_float_tokens), dict(held)
    for name in filter(is_coded, held):
        shape, dtype = typed_layout(name, held[name].shape, form)
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        operands[name] = Operand(shape, strides, dtype)
    block = stacked_spec(BlockSpec.parse(spec), operands, form)
    return replace(block, rounds_on_cpu=is_cpu and rounds_on_cpu(block.dtype, form))
