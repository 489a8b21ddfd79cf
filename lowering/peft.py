"""Recognises PEFT's LoRA layers and reads their adapters, without importing that library.

A trace records only the base layer of a LoRA layer (an adapter), and the plan lists the adapters apart. Which
adapters those layers apply, and their ranks, scales and factors, are read on each call, so no plan depends on them.
"""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_compiler.lowering.decline import Decline
from moe_compiler.lowering.ir.block import BlockSpec
from moe_compiler.lowering.ir.matmuls import fills_operands
from moe_compiler.lowering.marks import original_forward
from moe_compiler.lowering.paths import Item, Path, child_of, dotted, resolve

Adapters = tuple[tuple[int, tuple[Path, ...]], ...]  # an operand's index, and its LoRA layer (or one for each expert)
BASE_LAYER = "base_layer"  # the name of the child that an adapter wraps
_DIFFERENT = "its experts do not all have the same adapters"


class Delta(NamedTuple):
    """Holds what one adapter adds to one stack of the experts' matrices, as stored: `scale * left @ right`."""

    left: Tensor  # [experts, rows, rank]
    right: Tensor  # [experts, rank, columns]
    scale: float | Tensor  # a tensor is [experts or 1, 1, 1]
    parameters: list[list[Tensor]]  # each expert's lora_A, and each one's lora_B; empty if PEFT holds them stacked


def is_adapter(cls: type) -> bool:
    """Tell whether a class is PEFT's LoRA layer for a `Linear` or for a parameter."""
    forward = original_forward(cls) if hasattr(cls, "forward") else None
    name = (getattr(forward, "__module__", ""), getattr(forward, "__qualname__", ""))
    return name in (("peft.tuners.lora.layer", "Linear.forward"), ("peft.tuners.lora.layer", "ParamWrapper.forward"))


def is_tuner(module: nn.Module) -> bool:
    """Tell whether a module is a PEFT tuner, which wraps a whole model and puts the adapters into it."""
    return type(module).__module__.startswith("peft.") and hasattr(type(module), "inject_adapter")


def holds_adapters(module: nn.Module | None) -> bool:
    """Tell whether a module is a layer that PEFT has put into a model, for LoRA or for any other method."""
    return hasattr(type(module), "adapter_layer_names")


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


def delta_of(layers: Sequence[Any], name: str) -> Delta:
    """Return adapter `name` of one LoRA layer on a stacked parameter, or of the layers on each expert's `Linear`."""
    if "parameter_name" in layers[0].__dict__:
        left, right, scale = layers[0].get_delta_factors(name)
        return Delta(left, right, _stacked_scales([scale], left.device), [])
    firsts, seconds = ([_factor_of(layer, part, name) for layer in layers] for part in ("lora_A", "lora_B"))
    scales = _stacked_scales([layer.scaling[name] for layer in layers], firsts[0].device)
    return Delta(torch.stack(seconds), torch.stack(firsts), scales, [firsts, seconds])


def _stacked_scales(scales: list[Any], device: torch.device) -> float | Tensor:
    """Return the experts' scales as one number if they are equal numbers, and otherwise as `[len(scales), 1, 1]`.

    PEFT keeps scales in tensors once a model is prepared for hot-swapping. Those are never read on the host.
    """
    kinds = set(map(type, scales))
    if not any(issubclass(kind, Tensor) for kind in kinds):
        if all(scale == scales[0] for scale in scales[1:]):
            return float(scales[0])
        return torch.tensor(scales, dtype=torch.float32, device=device).view(-1, 1, 1)
    if len(kinds) > 1:
        scales = [torch.as_tensor(scale, device=device) for scale in scales]
    return torch.stack(scales).to(device, torch.float32).view(-1, 1, 1)


def _factor_of(layer: Any, part: str, name: str) -> Tensor:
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
    """Return the name, rank and dropout of each active adapter in a LoRA layer, on which all experts must agree.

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
        if type(scale := own["scaling"][name]) is not float and not _is_one_number(scale):
            return "has a scale that is not a single number"
        chance = 0.0 if type(dropout) is nn.Identity else dropout_of(layer, name)
        states.append((name, own["r"][name], chance))
    return tuple(states)


def _is_one_number(scale: Any) -> bool:
    return scale.dim() == 0 if isinstance(scale, Tensor) else isinstance(scale, numbers.Real)


def can_fuse(layers: Sequence[Any]) -> bool:
    """Tell whether the LoRA layers on one matrix of each expert can be fused as they are now. Guards call this."""
    first = state_of(layers[0])
    return not isinstance(first, str) and all(state_of(layer) == first for layer in layers[1:])


def why_unfusable(module: nn.Module, adapters: Adapters) -> str:
    """Return why the LoRA layers that a plan lists cannot be fused as they are now.

    Return "" if they can, or if the module no longer has them.
    """
    try:
        groups = [{path: resolve(module, path) for path in paths} for _, paths in adapters]
    except (AttributeError, LookupError):
        return ""
    if not all(is_adapter(type(layer)) for group in groups for layer in group.values()):
        return ""
    for path, layer in (item for group in groups for item in group.items()):
        if isinstance(state := state_of(layer), str):
            return _about_adapter(path, state)
    return "" if all(can_fuse(list(group.values())) for group in groups) else _DIFFERENT


def _about_adapter(path: Path, problem: str) -> str:
    return f"the adapter{f' on `{dotted(path)}`' if path else ''} {problem}"


def match(module: nn.Module, layers: Sequence[Path], spec: BlockSpec, tensors: Sequence[Path]) -> Adapters:
    """Return (index of a fused block's weight operand, paths of the LoRA layers that adapt it) for each adapter.

    `layers` are the LoRA layers that the fused block would no longer call. Raises `Decline` if one cannot be fused, if
    it adapts anything but a whole expert matrix, or if the experts' adapters differ.
    """
    by_weight: dict[Path, list[Path]] = {}
    for path in sorted(set(layers), key=repr):
        layer, base = resolve(module, path), path
        if isinstance(state := state_of(layer), str):
            raise Decline(_about_adapter(path, state))
        while hasattr(resolve(module, base), BASE_LAYER):
            base = (*base, "_modules", Item(BASE_LAYER))
        by_weight.setdefault((*base, "_parameters", Item(adapted_parameter(layer))), []).append(path)
    adapters, weights = [], {projection.weight.operand for projection in spec.projections}
    for index, group in spec.group(tensors).items():
        found, operand = [by_weight.pop(path, []) for path in group], spec.operands[index]
        if len({tuple(state_of(resolve(module, path)) for path in paths) for paths in found}) > 1:
            raise Decline(_DIFFERENT)
        is_whole = index in weights and len(operand.shape) == 3 - operand.per_expert and fills_operands(spec)
        if found[0] and not is_whole:
            raise Decline(f"`{dotted(group[0])}` has an adapter, and is not one matrix for each expert")
        adapters += [(index, paths) for paths in zip(*found, strict=True)]
    if by_weight:
        raise Decline(f"`{dotted(next(iter(by_weight)))}` has an adapter, and is not an expert's matrix")
    return tuple(adapters)
