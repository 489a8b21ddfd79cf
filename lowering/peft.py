"""Holds what the compiler knows of PEFT's classes, without importing that library.

A trace records only the base layer of a LoRA layer (an adapter), and the plan lists the adapters apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from moe_compiler.lowering.decline import Decline
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.matmuls import fills_operands
from moe_compiler.lowering.marks import original_forward
from moe_compiler.lowering.paths import Item, Path, child_of, dotted, resolve

Adapters = tuple[tuple[int, tuple[Path, ...]], ...]  # an operand's index, and its LoRA layer (or one for each expert)
FACTORS = ("lora_A", "lora_B")
BASE_LAYER = "base_layer"  # the name of the child that an adapter wraps


def is_adapter(cls: type) -> bool:
    """Tell whether a class is PEFT's LoRA layer for a `Linear` or for a parameter."""
    forward = original_forward(cls) if hasattr(cls, "forward") else None
    name = (getattr(forward, "__module__", ""), getattr(forward, "__qualname__", ""))
    return name in (("peft.tuners.lora.layer", "Linear.forward"), ("peft.tuners.lora.layer", "ParamWrapper.forward"))


def is_tuner(module: nn.Module) -> bool:
    """Tell whether a module is a PEFT tuner, which wraps a whole model and puts the adapters into it."""
    return type(module).__module__.startswith("peft.") and hasattr(type(module), "inject_adapter")


def wrapped_layer(module: nn.Module) -> nn.Module | None:
    """Return the module that an adapter wraps directly, which may be another adapter. For other modules, None."""
    return child_of(module, BASE_LAYER) if is_adapter(type(module)) else None


def base_layer(module: nn.Module) -> nn.Module:
    """Return the layer inside any number of adapters, or the module itself if it is no adapter."""
    while (inner := wrapped_layer(module)) is not None:
        module = inner
    return module


def call_wrapped_layer(self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Call the layer that an adapter wraps. This is traced in place of the adapter's forward."""
    return self.base_layer(x, *args, **kwargs)


def name_past_adapters(module: Any, name: str) -> str:
    """Return the name that one of the module's tensors had before PEFT's LoRA layers added `base_layer` to it."""
    *steps, last = name.split(".")
    kept = []
    for step in steps:
        kept += [] if step == BASE_LAYER and is_adapter(type(module)) else [step]
        module = getattr(module, "_modules", {}).get(step)
    return ".".join([*kept, last])


def adapted_parameter(layer: Any) -> str:
    """Return the name, in its base layer, of the parameter that an adapter changes."""
    return getattr(layer, "parameter_name", "weight")


def active(layer: Any) -> list[str]:
    """Return the names of the adapters that a PEFT LoRA layer applies: none, if it is disabled or merged."""
    is_off = layer.disable_adapters or layer.merged
    return [] if is_off else [name for name in layer.active_adapters if name in layer._modules["lora_A"]._modules]


def factor_of(layer: Any, part: str, name: str) -> Tensor:
    """Return the weight of adapter `name` in a LoRA layer, where `part` is "lora_A" or "lora_B".

    This equals `layer.lora_A[name].weight`, but avoids `nn.Module`'s slow lookups: a block has hundreds of layers.
    """
    factor = layer._modules[part]._modules[name]
    weight = factor._parameters.get("weight")
    return factor.weight if weight is None else weight


def dropout_of(layer: Any, name: str) -> float:
    """Return the dropout probability that adapter `name` of a LoRA layer applies now, which is 0 in eval mode."""
    dropout = layer._modules["lora_dropout"]._modules[name]
    return float(dropout.p) if type(dropout) is nn.Dropout and dropout.training else 0.0


def state_of(layer: Any) -> tuple[Any, ...] | str:
    """Return the name, rank, scaling and dropout of each active adapter in a LoRA layer.

    If the layer cannot be fused, return the reason as a string. A fused block rechecks this for each layer on every
    call.
    """
    own, states = layer.__dict__, []
    if "parameter_name" in own and not hasattr(layer, "get_delta_factors"):
        return "needs a newer PEFT to be fused"
    if (is_merged := layer.merged) | (is_disabled := layer.disable_adapters):
        return "is about to be unmerged" if is_merged and is_disabled else ()
    parts = own["_modules"]
    firsts = parts["lora_A"]._modules
    for name in layer.active_adapters:
        if name not in firsts:
            continue
        first, second, dropout = firsts[name], parts["lora_B"]._modules[name], parts["lora_dropout"]._modules[name]
        if name in own["lora_variant"] or own["lora_bias"][name]:
            return "is a variant of LoRA, or has a bias"
        if type(dropout) is not nn.Identity and type(dropout) is not nn.Dropout:
            return "has a dropout of its own kind"
        if type(first) is not nn.Linear or type(second) is not nn.Linear:
            return "has factors that are not plain matrices"
        for each in (first.__dict__, second.__dict__, dropout.__dict__):
            if each["_forward_hooks"] or each["_forward_pre_hooks"] or "forward" in each:
                return "has hooks"
            if each["_backward_hooks"] or each["_backward_pre_hooks"]:
                return "has hooks"
        chance = 0.0 if type(dropout) is nn.Identity else dropout_of(layer, name)
        states.append((name, own["r"][name], own["scaling"][name], chance))
    return tuple(states)


def match(module: nn.Module, layers: Sequence[Path], spec: BlockSpec, tensors: Sequence[Path]) -> Adapters:
    """Return (index of a fused block's weight operand, paths of the LoRA layers that adapt it) for each adapter.

    `layers` are the LoRA layers that the fused block would no longer call. Raises `Decline` if one cannot be fused, if
    it adapts anything but a whole expert matrix, or if the experts' adapters differ.
    """
    by_weight: dict[Path, list[Path]] = {}
    for path in sorted(set(layers), key=repr):
        layer, base = resolve(module, path), path
        if isinstance(state := state_of(layer), str):
            raise Decline(f"the adapter{f' on `{dotted(path)}`' if path else ''} {state}")
        while hasattr(resolve(module, base), BASE_LAYER):
            base = (*base, "_modules", Item(BASE_LAYER))
        by_weight.setdefault((*base, "_parameters", Item(adapted_parameter(layer))), []).append(path)
    adapters, weights = [], {projection.weight.operand for projection in spec.projections}
    for index, group in spec.group(tensors).items():
        found, operand = [by_weight.pop(path, []) for path in group], spec.operands[index]
        if len({tuple(state_of(resolve(module, path)) for path in paths) for paths in found}) > 1:
            raise Decline("its experts do not all have the same adapters")
        is_whole = index in weights and len(operand.shape) == 3 - operand.per_expert and fills_operands(spec)
        if found[0] and not is_whole:
            raise Decline(f"`{dotted(group[0])}` has an adapter, and is not one matrix for each expert")
        adapters += [(index, paths) for paths in zip(*found, strict=True)]
    if by_weight:
        raise Decline(f"`{dotted(next(iter(by_weight)))}` has an adapter, and is not an expert's matrix")
    return tuple(adapters)
