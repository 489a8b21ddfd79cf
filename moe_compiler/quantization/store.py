"""The module that holds a block's quantised experts. Its state dict and its pickle are the same on every device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import migrations
from ..lowering import zero3
from ..lowering.ir.formats import Format
from ..lowering.ir.operands import FLOAT_DTYPES
from ..runtime import scale_range
from . import offloading
from .adapters import watch_for_tuners
from .as_bytes import gathering_as_bytes, is_bytes, is_coded, is_sharded, to_bytes, typed_layout
from .older_fsdp import accept_integer_parameters
from .tensors import QuantizedTensors, plain_bytes


class QuantizedWeights(QuantizedTensors):
    """The weight container of a quantised block, which saves, loads and pickles its experts."""

    def __init__(
        self, spec: str, names: Sequence[str], dtype: torch.dtype, form: Format, tensors: dict[str, Tensor]
    ) -> None:
        frozen = {name: nn.Parameter(tensor, requires_grad=False) for name, tensor in tensors.items()}
        super().__init__(spec, names, dtype, form, frozen)
        watch_for_tuners()
        accept_integer_parameters()
        self.dtype = dtype

    @property
    def dtype(self) -> torch.dtype:
        """The floating dtype that the experts compute in.

        It is that of the parameter `format`, and so follows FSDP and other code that casts parameters one by one. That
        parameter stands for the state dict's entry of the same name, and its values are never read.
        """
        return self._parameters["format"].dtype  # type: ignore[union-attr]

    @dtype.setter
    def dtype(self, dtype: torch.dtype) -> None:
        self._parameters.pop("format", None)  # it comes last, since code takes a module's device from the first
        if self._parameters:  # or else the container is still being built
            self._parameters["format"] = nn.Parameter(self.header().to(self.device, dtype), requires_grad=False)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The parameters that hold the codes, the scales and the biases, by name and as they are held."""
        return {name: tensor for name, tensor in self._parameters.items() if tensor is not None and name != "format"}

    def forward(self) -> dict[str, Tensor]:
        """Return `tensors`. If accelerate has offloaded them, it loads them for this call."""
        return self.tensors

    def stored(self) -> dict[str, Tensor]:
        """Return the tensors, detached and in their documented dtypes and layout. Offloaded ones are loaded."""
        return {name: self._documented(name, tensor) for name, tensor in self._loaded().items()}

    def _loaded(self) -> dict[str, Tensor]:
        """Return `tensors` with their values. Raises `RuntimeError` if ZeRO-3 has released them."""
        tensors = self.forward()
        if not torch.compiler.is_compiling():
            zero3.check_gathered(list(tensors.values()))
        return tensors

    def _for_a_call(self) -> dict[str, Tensor]:
        return {name: plain_bytes(name, tensor) for name, tensor in self._loaded().items()}

    def requires_grad_(self, requires_grad: bool = True) -> QuantizedWeights:
        if requires_grad:
            raise RuntimeError(f"{self.form.name} weights have no gradient: train them before quantising")
        return super().requires_grad_(False)

    def _is_partitioned(self) -> bool:
        """Tell whether FSDP or ZeRO-3 owns the parameters, which must then keep their identity and their shapes."""
        return is_sharded(self.tensors["w2"]) or zero3.is_managed(self.tensors["w2"])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> QuantizedWeights:
        was_meta = self._parameters["format"].is_meta  # type: ignore[union-attr]
        super()._apply(fn)
        if was_meta and not self._is_partitioned():  # `to_empty` leaves `format` without its values
            self.dtype = self.dtype
        return self

    def _follow_cast(self, fn: Callable[[Tensor], Tensor]) -> None:
        """Do nothing, since the parameter that holds the dtype is converted like any other."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == offloading.HOOK:
            self._follow_accelerate(offloading.offloading_hooks(value))

    def _follow_accelerate(self, hooks: list[Any]) -> None:
        """Adapt to accelerate's having offloaded the parameters, which it does without `.to()`."""
        for hook in hooks:
            if is_bytes("w2", hook.weights_map["w2"], self.form):
                return  # it has the parameters themselves, and not a state dict
            hook.weights_map = offloading.Converted(hook.weights_map, _bytes_if_coded)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for name, held in self.tensors.items():
            if keep_vars or zero3.is_released(held):
                destination[prefix + name] = held if keep_vars else held.detach()
            else:
                tensor = self._documented(name, held)
                destination[prefix + name] = gathering_as_bytes(tensor) if is_coded(name) else tensor
        destination[f"{prefix}format"] = self.header()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        *_, missing, _, errors = rest
        own, witness = self.tensors, self._parameters["format"]
        given = {name: state_dict[prefix + name] for name in own if prefix + name in state_dict}
        header = state_dict.pop(f"{prefix}format", None)
        if header is None:
            missing.append(f"{prefix}format")
        elif is_sharded(header):  # `set_model_state_dict` has scattered it like the parameter
            witness, header = header.to(self.dtype), header.full_tensor()
        # ZeRO-3 saves and loads its partitions apart, and leaves empty tensors in their places.
        empty = {name for name in given if zero3.is_released(own[name]) and not given[name].numel()}
        assigns = metadata.get("assign_to_params_buffers", False)
        try:
            given = {name: tensor for name, tensor in given.items() if name not in empty}
            given = self._in_own_dtypes(self.upgraded(header, given), assigns) if given else {}
        except ValueError as error:
            errors.append(f"{prefix.rstrip('.')}: {error}")
            return
        scale_range.forget()
        held = {name: _bytes_if_coded(name, tensor) for name, tensor in given.items()}
        for name in filter(is_coded, given):
            self._make_room(name, held[name])
        entries = {prefix + name: each for name, each in (held | {"format": witness}).items()}
        super()._load_from_state_dict(state_dict | entries, prefix, metadata, *rest)
        if self._parameters["format"].device != self.device:  # type: ignore[union-attr]
            self.dtype = self.dtype

    def _in_own_dtypes(self, given: dict[str, Tensor], assigns: bool) -> dict[str, Tensor]:
        """Return a state dict's tensors with floating scales in the dtype that they are to be held in.

        That is fp32 where the present one would round them. Raises `ValueError` if codes or scales cannot be loaded.
        """
        result = dict(given)
        for name in filter(is_coded, given):
            if zero3.is_released(self.tensors[name]):
                raise ValueError(f"ZeRO-3 has partitioned {name}: load it inside `deepspeed.zero.GatheredParameters`")
            tensor, dtype = given[name], typed_layout(name, self.tensors[name].shape, self.form)[1]
            if dtype not in FLOAT_DTYPES:
                if tensor.dtype != dtype:
                    raise ValueError(f"{name} has been converted to {tensor.dtype}")
            elif tensor.dtype not in FLOAT_DTYPES:
                raise ValueError(f"{name} is {tensor.dtype}, and stored scales are plain floating numbers")
            elif assigns and not self._is_partitioned():
                continue
            elif not would_round(name, tensor, torch.empty(0, dtype=dtype, device="meta")):
                result[name] = tensor.to(dtype)
            elif self._is_partitioned():
                raise ValueError(f"{name} is {tensor.dtype}, and would be rounded to {dtype}: load it before sharding")
            else:
                result[name] = tensor.float()
        return result

    def _make_room(self, name: str, new: Tensor) -> None:
        """Give the parameter `name` the shape of the bytes `new`, if they stand for like scales in another dtype."""
        old = self.tensors[name]
        shapes = {typed_layout(name, each.shape, self.form)[0] for each in (old, new)}
        if old.shape != new.shape and len(shapes) == 1:
            self._parameters[name] = nn.Parameter(old.new_empty(new.shape), requires_grad=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.with_format_parameter(state))
        if "format" not in state["_parameters"]:  # the migration leaves it without its values
            self.dtype = self.dtype
        watch_for_tuners()
        accept_integer_parameters()


def _bytes_if_coded(name: str, tensor: Tensor) -> Tensor:
    return to_bytes(tensor) if is_coded(name) else tensor


def would_round(name: str, given: Tensor, own: Tensor) -> bool:
    """Tell whether `given` holds scales that would be rounded if they were loaded into the 16-bit tensor `own`."""
    if not name.endswith("_scale") or given.is_meta or given.dtype == own.dtype or own.dtype.itemsize != 2:
        return False
    return not torch.equal(given.to(own.dtype).to(given.dtype), given)
