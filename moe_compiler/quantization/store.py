"""A block's quantised experts, as a module. Its state dict and its pickle are the same on every device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..analysis.stores import FORMAT_VERSION, Store
from ..lowering.ir.block import BlockSpec
from ..lowering.ir.formats import BLOCK, FORMATS, Format
from ..lowering.ir.operands import FLOAT_DTYPES, Operand
from ..lowering.ir.stacked import stacked_spec
from ..ops.experts import run_experts
from ..ops.named_weights import as_cached_text
from ..runtime import packed_cpu, rounding, scale_range
from .adapters import watch_for_tuners

_MATRICES = ("w13", "w2")
_WITNESS = "like_tokens"


class QuantizedWeights(Store):
    """Its parameters are the arguments of `fused_experts` with the same names."""

    description = "quantised"
    takes_adapters = True

    def __init__(
        self, spec: str, names: Sequence[str], dtype: torch.dtype, form: Format, tensors: dict[str, Tensor]
    ) -> None:
        super().__init__(spec, names, dtype)
        watch_for_tuners()
        self.options = (form.name, form.group, form.quantizes_tokens, form.power_of_two)
        self.packing = ""  # see `packed_cpu.packing`
        self._replace(tensors)
        self._pack()
        self.dtype = dtype

    @property
    def dtype(self) -> torch.dtype:
        """An empty parameter holds it, so that it follows code that casts a model's parameters one by one."""
        return self._parameters[_WITNESS].dtype  # type: ignore[union-attr]

    @dtype.setter
    def dtype(self, dtype: torch.dtype) -> None:
        self._parameters.pop(_WITNESS, None)  # it comes last, since code takes a module's device from the first
        device = next(self.parameters(), torch.empty(0, device="cpu")).device
        self._parameters[_WITNESS] = nn.Parameter(torch.empty(0, dtype=dtype, device=device), requires_grad=False)

    @property
    def form(self) -> Format:
        return Format(*self.options)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._parameters.items() if tensor is not None and name != _WITNESS}

    def run(self, x: Tensor, ids: Tensor, weights: Tensor, spec: str) -> Tensor:
        spec, tensors = self.packed(spec)
        if any(tensor.device != x.device for tensor in tensors):
            raise RuntimeError(f"the tokens are on {x.device}, and the quantised experts on {tensors[0].device}")
        return run_experts(x, ids, weights, tensors, spec)

    def packed(self, spec: str) -> tuple[str, list[Tensor]]:
        """The plan's spec over the tensors as they lie now, and those tensors."""
        tensors = self.tensors
        return _spec_text(tensors, spec, self.options, self.packing), list(tensors.values())

    def stored(self) -> dict[str, Tensor]:
        """The tensors in their documented layout."""
        tensors, spec = {name: tensor.detach() for name, tensor in self.tensors.items()}, BlockSpec.parse(self.spec)
        for name, depth in zip(_MATRICES, (spec.hidden, spec.inner), strict=True) if self.packing else ():
            tensors[name] = torch.stack([packed_cpu.unpack(matrix) for matrix in tensors[name]])
            step = (self.form.group or self.form.padded(depth)) // packed_cpu.packed_group(self.form)
            tensors[f"{name}_scale"] = tensors[f"{name}_scale"][:, ::step, :, 0].contiguous()
        return tensors

    def requires_grad_(self, requires_grad: bool = True) -> QuantizedWeights:
        if requires_grad:
            raise RuntimeError(f"{self.form.name} weights have no gradient: train them before quantising")
        return super().requires_grad_(False)

    def extra_repr(self) -> str:
        return self.form.label

    def _replace(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            trains = name.startswith("b") and name in self._parameters and self.tensors[name].requires_grad
            self._parameters[name] = nn.Parameter(tensor, requires_grad=trains)

    def _pack(self) -> None:
        """Into the layout of this CPU's int4 matmul, in place of the stored one: both would take twice the memory."""
        tensors, form = self.tensors, self.form
        fits = form.storage.cpu_matmul_bits == 4 and all(tensors[name].shape[2] % 16 == 0 for name in _MATRICES)
        if self.packing or not (fits and tensors["w2"].is_cpu and packed_cpu.packing()):
            return
        group, packed = packed_cpu.packed_group(form), {}
        for name in _MATRICES:
            depth, scales = BLOCK * tensors[name].shape[1], tensors[f"{name}_scale"].detach()
            packed[name] = torch.stack(
                [packed_cpu.repack(matrix).transpose(0, 1) for matrix in tensors[name]]
            ).transpose(1, 2)
            scales = scales.repeat_interleave(rounding.group_within(form, depth) // group, 1)[:, : depth // group]
            packed[f"{name}_scale"] = torch.stack([scales, torch.zeros_like(scales)], -1)
        self._replace(packed)
        self.packing = packed_cpu.packing()

    @contextmanager
    def unpacked(self) -> Iterator[None]:
        if self.packing:
            self._replace({name: tensor for name, tensor in self.stored().items() if not name.startswith("b")})
            self.packing = ""
        try:
            yield
        finally:
            self._pack()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> QuantizedWeights:
        """`.to(dtype)` must leave the values and the scales as they are."""
        if self.packing and fn(torch.empty(0, device="cpu")).is_cpu:
            super()._apply(functools.partial(apply_to_bytes, fn, self.tensors))
            return self
        with self.unpacked():
            super()._apply(functools.partial(apply_to_bytes, fn, self.tensors))
        return self

    def header(self) -> Tensor:
        """A tensor, so that safetensors can hold it: the format's version, its number, and the group size."""
        return torch.tensor([FORMAT_VERSION, self.form.storage.number, self.form.group], device="cpu")

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        tensors = self.tensors if keep_vars and not self.packing else self.stored()
        destination.update({prefix + name: tensor for name, tensor in (tensors | {"format": self.header()}).items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        *_, missing, _, errors = rest
        given = {name: state_dict[prefix + name] for name in self.tensors if prefix + name in state_dict}
        header = state_dict.pop(f"{prefix}format", None)
        if header is None:
            missing.append(f"{prefix}format")
        if given and (problem := self.why_not_loadable(header, given)):
            errors.append(f"{prefix.rstrip('.')}: {problem}")
            return
        scale_range.forget()
        with self.unpacked() if given else nullcontext():
            own = self.tensors
            self._replace({name: own[name].float() for name in given if would_round(name, given[name], own[name])})
            super()._load_from_state_dict(state_dict | {prefix + _WITNESS: self._parameters[_WITNESS]}, prefix, *rest)
        if self._parameters[_WITNESS].device != self.tensors["w2"].device:  # type: ignore[union-attr]
            self.dtype = self.dtype

    def why_not_loadable(self, header: Tensor | None, given: dict[str, Tensor]) -> str:
        found, ours = [] if header is None else header.flatten().tolist(), self.header().tolist()
        if found[:1] != ours[:1]:
            return f"the weights have format version {found[0] if found else None}, and this release reads {ours[0]}"
        if found != ours:
            names = {storage.number: name for name, storage in FORMATS.items()}
            theirs = names.get(found[1] if len(found) == 3 else -1, "an unknown format")
            return f"the weights are {theirs} (group {found[-1]}), and the model is {self.form.name} (group {ours[2]})"
        floating = [name for name in given if self.tensors[name].dtype in FLOAT_DTYPES]
        for name in floating:
            if name.endswith("_scale") and given[name].dtype not in FLOAT_DTYPES:
                return f"{name} is {given[name].dtype}, and stored scales are plain floating numbers"
        wrong = [name for name in given if name not in floating and given[name].dtype != self.tensors[name].dtype]
        return f"{wrong[0]} has been converted to {given[wrong[0]].dtype}" if wrong else ""

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        if self.packing:
            stored = {
                name: nn.Parameter(tensor, self.tensors[name].requires_grad) for name, tensor in self.stored().items()
            }
            return state | {"_parameters": self._parameters | stored, "packing": ""}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._pack()
        self.dtype = vars(self).pop("dtype", None) or self.dtype  # earlier releases kept it as an attribute
        watch_for_tuners()


def would_round(name: str, given: Tensor, own: Tensor) -> bool:
    """Return whether these are scales that would change if they were loaded into a store's own 16-bit tensor."""
    if not name.endswith("_scale") or given.is_meta or given.dtype == own.dtype or own.dtype.itemsize != 2:
        return False
    return not torch.equal(given.to(own.dtype).to(given.dtype), given)


def apply_to_bytes(fn: Callable[[Tensor], Tensor], tensors: dict[str, Tensor], tensor: Tensor) -> Tensor:
    """Only a bias may change its dtype."""
    if not any(tensor is own for name, own in tensors.items() if not name.startswith("b")):
        return fn(tensor)
    return fn(tensor.detach().view(torch.uint8)).view(tensor.dtype)


@as_cached_text
def _spec_text(operands: dict[str, Operand], spec: str, options: Any, packing: str) -> BlockSpec:
    form = Format(*options)
    form = replace(form, group=packed_cpu.packed_group(form), packing=packing) if packing else form
    return stacked_spec(BlockSpec.parse(spec), operands, form)
