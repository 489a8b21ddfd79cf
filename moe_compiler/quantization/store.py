"""The module that holds a block's quantised experts. Its state dict and its pickle are the same on every device."""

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
_WITNESS = "like_tokens"  # the name of the empty parameter that holds the dtype


class QuantizedWeights(Store):
    """A weight container that holds one block's quantised experts, and runs them.

    Its parameters (`w13`, `w13_scale`, `b13`, `w2` and so on) are the arguments of `fused_experts` with the same names.
    On some CPUs, int4 weights are held repacked for torch's int4 matmul. State dicts and pickles always have the
    documented layout.
    """

    description = "quantised"
    takes_adapters = True

    def __init__(
        self, spec: str, names: Sequence[str], dtype: torch.dtype, form: Format, tensors: dict[str, Tensor]
    ) -> None:
        super().__init__(spec, names, dtype)
        watch_for_tuners()
        self.options = (form.name, form.group, form.quantizes_tokens, form.power_of_two)
        self.packing = ""  # the CPU instruction set that the weights are repacked for, if any
        self._replace(tensors)
        self._pack()
        self.dtype = dtype

    @property
    def dtype(self) -> torch.dtype:
        """The floating dtype that the experts compute in.

        An empty parameter holds the dtype, so that it follows code that casts a model's parameters one by one.
        """
        return self._parameters[_WITNESS].dtype  # type: ignore[union-attr]

    @dtype.setter
    def dtype(self, dtype: torch.dtype) -> None:
        self._parameters.pop(_WITNESS, None)  # it comes last, since code takes a module's device from the first
        device = next(self.parameters(), torch.empty(0, device="cpu")).device
        self._parameters[_WITNESS] = nn.Parameter(torch.empty(0, dtype=dtype, device=device), requires_grad=False)

    @property
    def form(self) -> Format:
        """The weight format, with its group size and its other options."""
        return Format(*self.options)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The quantised weights, their scales and the biases, by name and in their current layout."""
        return {name: tensor for name, tensor in self._parameters.items() if tensor is not None and name != _WITNESS}

    def run(self, x: Tensor, ids: Tensor, weights: Tensor, spec: str) -> Tensor:
        """Return each token's weighted sum of its experts' outputs. `spec` describes the block's original weights."""
        spec, tensors = self.packed(spec)
        if any(tensor.device != x.device for tensor in tensors):
            raise RuntimeError(f"the tokens are on {x.device}, and the quantised experts on {tensors[0].device}")
        return run_experts(x, ids, weights, tensors, spec)

    def packed(self, spec: str) -> tuple[str, list[Tensor]]:
        """Return the block's spec, rewritten for the quantised tensors in their current layout, and those tensors."""
        tensors = self.tensors
        return _spec_text(tensors, spec, self.options, self.packing), list(tensors.values())

    def stored(self) -> dict[str, Tensor]:
        """Return the tensors, detached and in their documented layout, undoing any repacking for the CPU."""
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
        """Register tensors as parameters, in place of any with their names. A bias that trained goes on training."""
        for name, tensor in tensors.items():
            trains = name.startswith("b") and name in self._parameters and self.tensors[name].requires_grad
            self._parameters[name] = nn.Parameter(tensor, requires_grad=trains)

    def _pack(self) -> None:
        """Repack the weights and scales for this CPU's int4 matmul, if it has one that fits them.

        The repacked tensors replace those in the documented layout, since keeping both would take twice the memory.
        """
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
        """Hold the tensors in their documented layout for a `with` block, and then repack them for the CPU."""
        if self.packing:
            self._replace({name: tensor for name, tensor in self.stored().items() if not name.startswith("b")})
            self.packing = ""
        try:
            yield
        finally:
            self._pack()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> QuantizedWeights:
        """Apply a conversion such as `.to()`. A change of dtype leaves the quantised values and scales as they are."""
        if self.packing and fn(torch.empty(0, device="cpu")).is_cpu:
            super()._apply(functools.partial(apply_to_bytes, fn, self.tensors))
            return self
        with self.unpacked():
            super()._apply(functools.partial(apply_to_bytes, fn, self.tensors))
        return self

    def header(self) -> Tensor:
        """Return the state dict's `format` entry: the layout's version, the format's number and the group size.

        The entry is a tensor, so that safetensors can hold it.
        """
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
        """Return why a state dict's `format` entry and tensors cannot be loaded here, or "" if they can."""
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
    """Tell whether `given` holds scales that would be rounded if they were loaded into the 16-bit tensor `own`."""
    if not name.endswith("_scale") or given.is_meta or given.dtype == own.dtype or own.dtype.itemsize != 2:
        return False
    return not torch.equal(given.to(own.dtype).to(given.dtype), given)


def apply_to_bytes(fn: Callable[[Tensor], Tensor], tensors: dict[str, Tensor], tensor: Tensor) -> Tensor:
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
