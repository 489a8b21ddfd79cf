"""Keeps the tensors of a checkpoint that its model does not use, so that saving the model writes them again.

These are static scales for activations and for the attention's cache, and whole layers, such as those for multi-token
prediction (MTP). The model holds copies in host memory, where neither `.to()` nor a change to the files reaches them.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .contents import Contents
from .readers import Reader, reader_for, weight_key
from .schemes import Scheme, scheme_of
from .writers import Tensors, Writer

# The model's attribute. It holds a dict of the "tensors" by their keys, and of the "settings" that described them.
# Each tensor is held as its bytes, its dtype and its shape, since `pickle` cannot read 8-bit floats back.
_ATTRIBUTE = "_moe_compiler_unused"
_STATIC = re.compile(r"[._]((input|output|activation|[qkv])_(global_)?(scale|zero_point)|input_scale_ub|[kv]_bias)$")
OF_INPUTS = ("input_scale", "input_global_scale", "activation_scale")
_STATIC_FP8 = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor", "dynamic": False}

Settings = dict[str, Any]


def static_scale(key: str) -> str:
    """Return the name of the static scale that a key stands for, such as "input_scale", or "" for any other key."""
    return found[1] if (found := _STATIC.search(key)) else ""


def keep_unused(model: Any, contents: Contents, rest: Collection[str], settings: Any, saved: Settings) -> None:
    """Copy the checkpoint's tensors that a model has not loaded, and keep them on the model.

    `rest` are the keys that were left to transformers. `settings` is the checkpoint's `quantization_config`, and
    `saved` its `config.json`. If the caller asked for a part of the model, only the scales within that part are kept.
    """
    names, tensors, with_layers = contents.names, {}, _is_whole(model.config, saved)
    modules = {name.rpartition(".")[0] for name in names.own}

    def is_loaded(key: str) -> bool:
        return (contents.places.get(key) or names.place(key)).target in names.own

    for key, entry in contents.entries.items():
        if static_scale(key):
            is_wanted = with_layers or key not in rest or _is_within(names.place(key).target, modules)
        else:  # a quantizer of transformers' loads the scales beside a weight
            is_wanted = (
                with_layers and key in rest and not is_loaded(re.sub(r"\.(weight[._].*|scale)$", ".weight", key))
            )
        if is_wanted and not is_loaded(key):
            tensors[key] = _held(entry[...])
    if settings or tensors:
        settings = settings.to_dict() if hasattr(settings, "to_dict") else settings
        vars(model)[_ATTRIBUTE] = {"tensors": tensors, "settings": dict(settings or {})}


def _is_whole(config: Any, saved: Settings) -> bool:
    """Tell whether a model has all the layers and towers that the `config.json` of its checkpoint has."""
    text = saved.get("text_config") or saved
    layers = getattr(config.get_text_config(decoder=True), "num_hidden_layers", None)
    has_towers = bool(config.sub_configs) or text is saved
    return has_towers and text.get("num_hidden_layers", layers) == layers


def _is_within(target: str, modules: Collection[str]) -> bool:
    """Tell whether a tensor would lie in or above one of the model's modules that have weights."""
    parent = target.rpartition(".")[0]
    return any(f"{name}.".startswith(f"{parent}.") for name in modules)


def unused_tensors(model: Any) -> Tensors:
    """Return the tensors that the model carries, by the keys of the checkpoint that it was loaded from."""
    held = vars(model).get(_ATTRIBUTE, {}).get("tensors", {})
    return {key: data.view(dtype).view(shape) for key, (data, dtype, shape) in held.items()}


def _held(tensor: Tensor) -> tuple[Tensor, torch.dtype, tuple[int, ...]]:
    copy = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return copy.flatten().view(torch.uint8), copy.dtype, tuple(copy.shape)


def source_settings(model: Any) -> Settings:
    """Return the `quantization_config` of the checkpoint that the model was loaded from, or {} if it had none."""
    settings = vars(model).get(_ATTRIBUTE, {}).get("settings", {})
    method = {"quant_method": "modelopt"} if "quant_algo" in settings else {}  # its older releases name none
    return method | settings | settings.get("quantization", {})  # its own file nests the settings


def drop_static_scales(model: Any) -> None:
    """Forget the static scales, which mean nothing once the model is no longer quantised."""
    held = vars(model).get(_ATTRIBUTE, {}).get("tensors", {})
    if layers := {key: each for key, each in held.items() if not static_scale(key)}:
        vars(model)[_ATTRIBUTE] = vars(model)[_ATTRIBUTE] | {"tensors": layers}
    else:
        vars(model).pop(_ATTRIBUTE, None)


def as_written(model: Any, writer: Writer | None, dtype: torch.dtype) -> Tensors:
    """Return the unused tensors by key, with any quantised weights in a layout that the writer's config describes.

    A weight that this layout cannot hold is dequantised to `dtype`, and so is every one if there is no writer.
    """
    given = unused_tensors(model)
    if not given or not (settings := vars(model)[_ATTRIBUTE]["settings"]):
        return given
    scheme = scheme_of(settings, getattr(model.config.get_text_config(decoder=True), "expert_dtype", None))
    config = writer.config([]) if writer else {}
    is_same = config.get("quant_method") == scheme.method and _layout(config) == _layout(source_settings(model))
    return given if is_same else converted(given, scheme, writer, dtype)


def converted(given: Tensors, scheme: Scheme, writer: Writer | None, dtype: torch.dtype) -> Tensors:
    """Return tensors with the quantised weights among them in the writer's layout, or else dequantised to `dtype`."""
    result = dict(given)
    for key in dict.fromkeys(map(weight_key, given)):
        try:
            if key.endswith(("weight", "_proj")) and (kind := reader_for(given, key, scheme)):
                tensors = _rewritten(reader := kind(given, key, scheme), writer, dtype)
                for old in (*reader.keys.values(), f"{key}_shape"):
                    result.pop(old, None)
                result |= {name: tensor.contiguous() for name, tensor in tensors.items()}
        except ValueError as error:
            message = f"moe-compiler saves {key} as it was loaded, though the new config may not describe it: {error}"
            warnings.warn(message, stacklevel=2)
    return result


def _layout(settings: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return those settings of a `quantization_config` that decide the layout of weights within its method."""
    fields = ("num_bits", "type", "symmetric", "strategy", "group_size")
    groups = (group.get("weights") or {} for group in (settings.get("config_groups") or {}).values())
    kinds = {tuple(str(weights.get(field)) for field in fields) for weights in groups}
    algorithm = str(settings.get("quant_algo")).upper().removeprefix("W4A16_")
    block = list(settings.get("weight_block_size") or ())
    return block, algorithm, kinds if algorithm == "NONE" else None, settings.get("weight_scale_semantics")


def _rewritten(reader: Reader, writer: Writer | None, dtype: torch.dtype) -> Tensors:
    """Return a quantised weight's tensors in the writer's layout if that can hold them, and otherwise dequantised."""
    if len(reader.shape) > 2:
        stack = torch.stack([reader.weights(expert).to(dtype) for expert in range(reader.shape[0])])
        return {reader.key: stack.mT if reader.keys["codes"].endswith("_blocks") else stack}
    if writer and reader.fits_kernels and reader.form.label == writer.form.label:
        with suppress(ValueError):
            return writer.tensors(reader.key, reader.read(None, "cpu"))
    return {reader.key: reader.weights(None).to(dtype)}


def with_static_scales(config: Settings, source: Settings, has_inputs: bool, others: Tensors) -> Settings:
    """Return a writer's `quantization_config` with the settings that describe the static scales saved beside it.

    `source` is the config that they were loaded with. `has_inputs` says that the experts' inputs have such scales.
    """
    method, config = config["quant_method"], dict(config)
    cache = _cache_settings(source, method, others)
    if method == "compressed-tensors" and has_inputs:
        group = config["config_groups"]["group_0"]
        config["config_groups"] = {"group_0": group | {"input_activations": _inputs(source, group)}}
    if method == "fp8" and has_inputs:
        config["activation_scheme"] = source.get("activation_scheme", "static")
    if method == "modelopt" and not has_inputs and str(source.get("quant_algo", "NVFP4")).upper() != "NVFP4":
        config["quant_algo"] = "W4A16_NVFP4"
    return config | cache


def _cache_settings(source: Settings, method: str, tensors: Tensors) -> Settings:
    """Return the settings for the attention's cache that a config of this method needs to say what `source` said."""
    given = {name: source[name] for name in ("kv_cache_scheme", "kv_cache_quant_algo") if source.get(name)}
    if method not in ("compressed-tensors", "modelopt"):
        return given if method == source.get("quant_method") else {}
    if isinstance(scheme := given.get("kv_cache_scheme"), dict):
        return {"kv_cache_scheme": scheme}
    has_scales = any(static_scale(key) in ("k_scale", "v_scale") for key in tensors)
    if str(next(iter(given.values()), "FP8" if has_scales else "")).upper() == "FP8":
        return {"kv_cache_scheme": _STATIC_FP8}
    return given if method == "modelopt" else {}


def _inputs(source: Settings, group: Settings) -> Any:
    """Return compressed-tensors' settings for the statically scaled inputs of experts that are saved as `group`."""
    groups = source["config_groups"].values() if source.get("quant_method") == "compressed-tensors" else ()
    alike = [each for each in groups if (each.get("weights") or {}).get("num_bits") == group["weights"]["num_bits"]]
    alike.sort(key=lambda each: "expert" not in str(each.get("targets")))
    if alike:
        return alike[0].get("input_activations")
    return _STATIC_FP8 if group["format"] == "float-quantized" else group["input_activations"]


def take_unused(model: Any, state_dict: dict[str, Tensor], keys: Collection[str]) -> None:
    """Remove from a state dict those of `keys` that are static scales, or belong to layers that the model carries.

    The model's copies of the scales take the new values.
    """
    kept = vars(model).get(_ATTRIBUTE, {}).get("tensors", {})
    layers = {_layer_of(key) for key in kept if not static_scale(key)}
    for key in keys:
        if static_scale(key) and key in kept and not state_dict[key].is_meta:
            kept[key] = _held(state_dict[key])
        if static_scale(key) or _layer_of(key) in layers:
            del state_dict[key]


def _layer_of(key: str) -> str:
    """Return the part of a key that a weight shares with its scales, in any layout."""
    return re.sub(r"(\.weight\b.*|\.[^.]*)$", "", key)
