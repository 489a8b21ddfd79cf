"""Takes over experts that another library has loaded quantised: transformers' FP8 experts, or bitsandbytes' NF4.

`give_back` returns them to that library's modules.
"""

from __future__ import annotations

import types
import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from ..analysis.replicas import replica
from ..lowering.ir.block import BlockSpec
from ..lowering.ir.formats import Format
from ..quantization import convert
from ..quantization.rollback import see_through
from ..stores import STORE, Replacement, detach, owner_of, store_of
from . import returning
from .experts import PackedExperts, rows_of_block
from .readers import Reader, reader_for
from .schemes import scheme_of

_RECORDS = "_moe_compiler_records"  # a weight container's attribute: by name, the records of the weights that it took


def _is_a(module: nn.Module, package: str, name: str) -> bool:
    return type(module).__name__ == name and type(module).__module__.startswith(f"{package}.")


def packed_names(model: nn.Module) -> list[str]:
    """Return the names of a model's quantised parameters in `FP8Experts` and `Linear4bit` modules.

    Not all of them need belong to experts.
    """
    names = []
    for path, module in model.named_modules():
        if _is_a(module, "bitsandbytes", "Linear4bit") and getattr(module.weight, "quant_state", None) is not None:
            names.append(_joined(path, "weight"))
        elif _is_a(module, "transformers", "FP8Experts"):
            own = module.named_parameters(recurse=False)
            names += [_joined(path, name) for name, each in own if name.endswith("_proj") and each.element_size() == 1]
    return names


def expanded(model: nn.Module, names: Collection[str]) -> nn.Module:
    """Return a replica of a model for the analysis, with floating meta tensors in place of the named quantised weights.

    With no names, return the model itself.
    """
    if not names:
        return model
    copy, dtype = replica(model), _dtype_of(model)
    for name in names:
        owner, key = _slot(copy, name)
        shape = _shape(owner, key)
        _make_plain(owner)
        owner._parameters[key] = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)
    return copy


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _slot(model: nn.Module, name: str) -> tuple[Any, str]:
    path, _, key = name.rpartition(".")
    return model.get_submodule(path), key


def _dtype_of(model: nn.Module) -> torch.dtype:
    """Guess the dtype of a model's tokens from its largest unquantised parameter."""
    plain = (
        each
        for name, each in model.named_parameters()
        if each.is_floating_point() and each.element_size() > 1 and "scale" not in name and type(each) is nn.Parameter
    )
    return max(plain, key=torch.numel, default=torch.empty(0, dtype=torch.bfloat16)).dtype


def _shape(owner: Any, key: str) -> tuple[int, ...]:
    """Return the shape that a module's quantised weight has once it is dequantised."""
    if isinstance(owner, nn.Linear):
        return owner.out_features, owner.in_features
    *rows, depth = (weight := owner._parameters[key]).shape
    return *rows, depth * (1 if weight.dtype == torch.float8_e4m3fn else 2)


def _make_plain(owner: nn.Module) -> None:
    """Turn a bitsandbytes `Linear4bit` into an `nn.Linear`, in place. Other modules are left alone."""
    if _is_a(owner, "bitsandbytes", "Linear4bit"):
        _set_class(owner, nn.Linear)
        vars(owner).pop("quant_state", None)


def _set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    module.__class__ = kind
    if "_old_forward" in vars(module):  # accelerate's hook calls this saved forward
        vars(module)["_old_forward"] = types.MethodType(kind.forward, module)


def _reader(block: nn.Module, name: str) -> Reader:
    """Return a reader for a loaded quantised weight, by presenting its tensors as a checkpoint would hold them."""
    owner, key = _slot(block, name)
    weight = owner._parameters[key]
    if weight.is_meta:
        raise ValueError(f"`{name}` is packed, and has no values")
    if isinstance(owner, nn.Linear):
        state = weight.quant_state
        if getattr(state, "packing_format_for_cpu", False):
            raise ValueError(
                "bitsandbytes has reordered its weights for this CPU: rewrite the model before its first call"
            )
        scheme = scheme_of({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": state.quant_type})
        entries = {f"{name}.{part}": tensor for part, tensor in state.as_dict(packed=True).items()}
    else:
        is_ue8m0 = (scales := owner._parameters[f"{key}_scale_inv"]).element_size() == 1
        settings = {"weight_block_size": owner.block_size, "scale_fmt": "ue8m0" if is_ue8m0 else None}
        scheme = scheme_of({"quant_method": "fp8", "activation_scheme": owner.activation_scheme, **settings})
        entries = {f"{name}_scale_inv": scales.detach()}
    entries[name] = weight.data
    kind = reader_for(entries, name, scheme)
    assert kind
    return kind(entries, name, scheme)


class LoadedExperts:
    """One block's expert weights as another library has loaded them, ready to move into a `QuantizedWeights`.

    The constructor changes nothing, and raises `ValueError` if the weights cannot be read.
    """

    def __init__(self, block: nn.Module, spec: BlockSpec, names: list[str]) -> None:
        """Check a block's expert weights that another library has quantised, and choose our format for them.

        `names` are the expert tensors' names within the block. Raises `ValueError` if only some are quantised.
        """
        self._block, self._spec, self._names = block, spec, names
        self._weights = [name for each in spec.projections for name in spec.group(names)[each.weight.operand]]
        if plain := set(self._weights) - set(packed_names(block)):
            raise ValueError(f"`{min(plain)}` is not quantised, and other weights of its experts are")
        self._readers = {name: _reader(block, name) for name in self._weights}
        self._packed = PackedExperts(spec, rows_of_block(spec, names, self._readers))

    @property
    def form(self) -> Format:
        return self._packed.form

    def replacement(self) -> Replacement:
        """Convert the block's quantised experts from the other library's layout to ours, and return their container."""
        tensors = [getattr(*_slot(self._block, name)) for name in self._names]
        stored = convert.with_biases(self._spec, self._packed.read(tensors[0].device), tensors)
        result = convert.replacement(self._spec, self._names, self.form, stored)
        records = {name: returning.record_of(*_slot(self._block, name), each) for name, each in self._readers.items()}
        biases = {name: {"requires_grad": each.requires_grad} for name, each in zip(self._names, tensors, strict=True)}
        vars(result.store)[_RECORDS] = biases | records
        return result._replace(tidy_up=self._let_go)

    def _let_go(self) -> None:
        """Drop what still keeps the old weights and their scales alive, once they have left the block."""
        for name in self._names:
            _make_plain(_slot(self._block, name)[0])
        del self._packed, self._readers


@torch.inference_mode(False)
def give_back(block: nn.Module) -> bool:
    """Return a block's experts to the modules of the library that had quantised them, and detach its container.

    Their tensors have the bits that they had, unless the experts have changed since. Returns False, and changes
    nothing, if the experts were not another library's, or have changed so that its layout cannot hold them.
    """
    if (store := store_of(block)) is None or not (records := vars(store).get(_RECORDS)):
        return False
    assert store.form
    stored, parameters, linears = store.stored(), dict[str, nn.Parameter](), []
    try:
        for name, matrices in returning.matrices_by_name(store, stored):
            (owner, key), record = owner_of(block, name), records[name]
            if "state" in record:
                from bitsandbytes.nn import Params4bit

                codes, state = returning.nf4_tensors(record, next(matrices), store.form)
                parameters[name] = Params4bit.from_prequantized(codes, state, record["requires_grad"], codes.device)
                linears.append(owner)
            else:
                codes, scales = returning.fp8_tensors(record, matrices)
                parameters[name] = nn.Parameter(codes, record["requires_grad"])
                trains = getattr(owner, f"{key}_scale_inv").requires_grad
                parameters[f"{name}_scale_inv"] = nn.Parameter(scales, trains)
                if "static_scales" in record:
                    present = getattr(owner, f"{key}_activation_scale")
                    static = returning.static_scales(record, present)
                    parameters[f"{name}_activation_scale"] = nn.Parameter(static, present.requires_grad)
    except ValueError as error:
        warnings.warn(f"moe-compiler cannot give a block's experts back in their own layout: {error}", stacklevel=3)
        return False
    for name, bias in convert.original_biases(BlockSpec.parse(store.spec), store.names, stored).items():
        parameters[name] = nn.Parameter(bias, records[name]["requires_grad"])

    def finish() -> None:
        detach(block)
        for name, parameter in parameters.items():
            owner, key = owner_of(block, name)
            owner._parameters[key] = parameter
        for owner in linears:
            _make_4_bit(owner)

    see_through(finish)  # Ctrl-C must not leave the block with neither its container nor its weights
    return True


def _make_4_bit(owner: Any) -> None:
    """Turn an `nn.Linear` whose weight is bitsandbytes' back into a `Linear4bit`, in place."""
    from bitsandbytes.nn import Linear4bit

    _set_class(owner, Linear4bit)
    owner.weight.module, owner.quant_state = owner, owner.weight.quant_state


def quantisation_of(block: nn.Module, model: nn.Module) -> str:
    """Return the name of the method or layer with which another library has quantised a block, or "" if none has."""
    settings = getattr(getattr(model, "config", None), "quantization_config", None)
    method = settings.get("quant_method") if isinstance(settings, dict) else getattr(settings, "quant_method", None)
    for path, module in block.named_modules():
        tensors = [*module._parameters.values(), *(it for name, it in module._buffers.items() if "weight" in name)]
        if hasattr(module, "quantization_scheme") or type(module._parameters).__module__.startswith("compressed_"):
            return "compressed-tensors"
        if STORE not in path and any(map(_is_packed, tensors)):
            layer = f"{type(module).__module__.partition('.')[0]}'s {type(module).__name__}"
            return str(getattr(method, "value", method) or layer)
    return ""


def _is_packed(tensor: Tensor | None) -> bool:
    if tensor is None or nn.parameter.is_lazy(tensor) or tensor.dim() < 2:
        return False
    is_of_a_quantiser = type(tensor).__module__.partition(".")[0] in ("bitsandbytes", "torchao", "optimum")
    return (
        is_of_a_quantiser or tensor.dtype == torch.int32 or (tensor.element_size() == 1 and tensor.dtype != torch.bool)
    )
