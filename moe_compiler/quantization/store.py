"""The module that holds a block's quantised experts. Its state dict and its pickle are the same on every device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .. import migrations
from ..lowering.ir.block import BlockSpec
from ..lowering.ir.formats import BLOCK, Format
from ..lowering.ir.operands import FLOAT_DTYPES
from ..runtime import packed_cpu, rounding, scale_range
from .adapters import watch_for_tuners
from .tensors import QuantizedTensors

_MATRICES = ("w13", "w2")
_WITNESS = "like_tokens"  # the name of the empty parameter that holds the dtype


class QuantizedWeights(QuantizedTensors):
    """The weight container of a quantised block, which saves, loads and pickles its experts.

    On some CPUs, int4 weights are held repacked for torch's int4 matmul. State dicts and pickles always have the
    documented layout.
    """

    def __init__(
        self, spec: str, names: Sequence[str], dtype: torch.dtype, form: Format, tensors: dict[str, Tensor]
    ) -> None:
        frozen = {name: nn.Parameter(tensor, requires_grad=False) for name, tensor in tensors.items()}
        super().__init__(spec, names, dtype, form, frozen)
        watch_for_tuners()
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
    def tensors(self) -> dict[str, Tensor]:
        """The quantised weights, their scales and the biases, by name and in their current layout."""
        return {name: tensor for name, tensor in self._parameters.items() if tensor is not None and name != _WITNESS}

    def stored(self) -> dict[str, Tensor]:
        """Return the tensors, detached and in their documented layout, undoing any repacking for the CPU."""
        tensors, spec = super().stored(), BlockSpec.parse(self.spec)
        for name, depth in zip(_MATRICES, (spec.hidden, spec.inner), strict=True) if self.packing else ():
            tensors[name] = torch.stack([packed_cpu.unpack(matrix) for matrix in tensors[name]])
            step = (self.form.group or self.form.padded(depth)) // packed_cpu.packed_group(self.form)
            tensors[f"{name}_scale"] = tensors[f"{name}_scale"][:, ::step, :, 0].contiguous()
        return tensors

    def requires_grad_(self, requires_grad: bool = True) -> QuantizedWeights:
        if requires_grad:
            raise RuntimeError(f"{self.form.name} weights have no gradient: train them before quantising")
        return super().requires_grad_(False)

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
        """Apply a conversion such as `.to()`, undoing any repacking if the tensors leave the CPU."""
        stays_packed = self.packing and fn(torch.empty(0, device="cpu")).is_cpu
        with nullcontext() if stays_packed else self.unpacked():
            super()._apply(fn)
        return self

    def _follow_cast(self, fn: Callable[[Tensor], Tensor]) -> None:
        """Do nothing, since the parameter that holds the dtype is converted like any other."""

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        tensors = self.tensors if keep_vars and not self.packing else self.stored()
        destination.update({prefix + name: tensor for name, tensor in (tensors | {"format": self.header()}).items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        *_, missing, _, errors = rest
        given = {name: state_dict[prefix + name] for name in self.tensors if prefix + name in state_dict}
        header = state_dict.pop(f"{prefix}format", None)
        if header is None:
            missing.append(f"{prefix}format")
        try:
            given = self.upgraded(header, given) if given else {}
            self._check_dtypes(given)
        except ValueError as error:
            errors.append(f"{prefix.rstrip('.')}: {error}")
            return
        scale_range.forget()
        with self.unpacked() if given else nullcontext():
            own = self.tensors
            self._replace({name: own[name].float() for name in given if would_round(name, given[name], own[name])})
            entries = {prefix + name: each for name, each in (given | {_WITNESS: self._parameters[_WITNESS]}).items()}
            super()._load_from_state_dict(state_dict | entries, prefix, *rest)
        if self._parameters[_WITNESS].device != self.tensors["w2"].device:  # type: ignore[union-attr]
            self.dtype = self.dtype

    def _check_dtypes(self, given: dict[str, Tensor]) -> None:
        """Raise `ValueError` if a state dict's codes or scales have a dtype in which they cannot be loaded here."""
        floating = [name for name in given if self.tensors[name].dtype in FLOAT_DTYPES]
        for name in floating:
            if name.endswith("_scale") and given[name].dtype not in FLOAT_DTYPES:
                raise ValueError(f"{name} is {given[name].dtype}, and stored scales are plain floating numbers")
        for name, tensor in given.items():
            if name not in floating and tensor.dtype != self.tensors[name].dtype:
                raise ValueError(f"{name} has been converted to {tensor.dtype}")

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        if self.packing:
            stored = {
                name: nn.Parameter(tensor, self.tensors[name].requires_grad) for name, tensor in self.stored().items()
            }
            return state | {"_parameters": self._parameters | stored, "packing": ""}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.with_dtype_parameter(state))
        self._pack()
        watch_for_tuners()


def would_round(name: str, given: Tensor, own: Tensor) -> bool:
    """Tell whether `given` holds scales that would be rounded if they were loaded into the 16-bit tensor `own`."""
    if not name.endswith("_scale") or given.is_meta or given.dtype == own.dtype or own.dtype.itemsize != 2:
        return False
    return not torch.equal(given.to(own.dtype).to(given.dtype), given)
