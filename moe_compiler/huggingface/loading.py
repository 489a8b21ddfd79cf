"""Loads a checkpoint with transformers' own loader, except for quantised experts, which are read a block at a time."""

from __future__ import annotations

import copy
import importlib.util
import warnings
from functools import partial
from typing import Any

import torch
import transformers
from transformers.quantizers import AutoHfQuantizer

from ..api import find_blocks, replaceable
from ..checkpoints.contents import BlockContents, Contents
from ..checkpoints.files import Lazy
from ..checkpoints.names import Names
from ..checkpoints.schemes import Scheme
from ..checkpoints.source import Checkpoint, blank_model, model_class
from ..lowering import zero3
from ..lowering.ir.formats import Format
from ..lowering.ir.operands import FLOAT_DTYPES
from ..lowering.ir.summary import Summary
from ..lowering.paths import dotted
from ..moving import Move, move_into_stores
from ..quantization import convert
from ..stores import STORE, Replacement
from .quantizer import Request, free_room


def load(source: Checkpoint, wanted: Format | None, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Load a checkpoint, and return the model and transformers' loading info.

    Floating experts are quantised to `wanted`, if that is given. `options` are for transformers' `from_pretrained`.
    """
    config, options = _config(source, options)
    cls, scheme = model_class(config), source.scheme(config)
    options["output_loading_info"] = True
    if scheme or wanted:
        return _load_packed(source, cls, config, scheme, wanted, options)
    options |= {"config": config, "trust_remote_code": source.trust_remote_code}
    return cls.from_pretrained(source.name, **source.hub_options, **options)


def check_loaded(info: dict[str, Any], blocks: list[str]) -> None:
    """Raise `ValueError` if the loading info shows a missing or misshapen tensor, or an unused scale, in these blocks.

    transformers itself only logs the tensors that it has given random values.
    """
    prefixes = tuple(f"{path}." for path in blocks)
    lacking = [*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])]
    if keys := [key for key in lacking if key.startswith(prefixes)]:
        is_ours = any(f".{STORE}." in key for key in info["unexpected_keys"])
        hint = (
            ": the checkpoint holds a quantised model's state dict, which is for `load_state_dict`" if is_ours else ""
        )
        raise ValueError(f"{min(keys)} is missing or misshapen{hint}")
    if keys := [key for key in info["unexpected_keys"] if key.startswith(prefixes) and "scale" in key]:
        raise ValueError(f"{min(keys)} has been left out, since the config has no quantization_config for it")


def _config(source: Checkpoint, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the model's config with any options that are config settings applied, and the remaining options."""
    given = options.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        return copy.deepcopy(given), options
    kept = {name: options.pop(name) for name in ("dtype", "torch_dtype", "quantization_config") if name in options}
    config, rest = transformers.AutoConfig.from_pretrained(
        given or source.name,
        return_unused_kwargs=True,
        trust_remote_code=source.trust_remote_code,
        **source.hub_options,
        **options,
    )
    return config, {name: value for name, value in rest.items() if name in options} | kept


@zero3.unknown_to_transformers()
def _load_packed(
    source: Checkpoint, cls: Any, config: Any, scheme: Scheme | None, wanted: Format | None, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Load a model whose experts are quantised, or are to be, and return it with transformers' loading info.

    The model is analysed on the meta device, transformers loads all but the experts, and then each block's are read.
    """
    for name in ("distributed_config", "tp_plan", "gguf_file", "state_dict", "quantization_config"):
        if options.get(name) is not None:
            raise ValueError(f"{name}: it cannot be combined with quantised experts")
    entries, settings = source.entries(options.pop("variant", None)), _take_quantization_config(config)
    options["dtype"] = dtype = _dtype(options.pop("torch_dtype", None), options.get("dtype"), config, entries)
    blank = blank_model(cls, copy.deepcopy(config), dtype=dtype, trust_remote_code=source.trust_remote_code)
    findings = replaceable(blank, find_blocks(blank, None, owns_weights=True))
    plans = {finding.path: plan for finding, plan in findings.planned()}
    if not plans:
        raise ValueError(f"{source.name} has no experts that can run quantised. {findings.report()}")

    contents = Contents(entries, Names(blank, options.get("key_mapping")), scheme)
    blocks, stores = {}, {}
    for path, plan in plans.items():
        names = list(map(dotted, plan.tensors))
        if (block := BlockContents(contents, plan.block_spec, [f"{path}.{name}" for name in names], wanted)).form:
            size = Summary.of(convert.quantized_spec(plan.block_spec, block.form)).bytes
            blocks[path], stores[path] = block, (names, size)
    _check_devices(options.get("device_map"), list(blocks))
    stock = _stock_quantizer(scheme, settings, options.get("device_map"))
    rest = contents.rest(lambda target: stock is not None and not any(target.startswith(f"{p}.") for p in plans))
    if not options.get("ignore_mismatched_sizes"):
        contents.check_shapes()
    if (report := findings.report()).declined:
        warnings.warn(f"moe-compiler did not load every block's experts quantised: {report}", stacklevel=4)

    options.setdefault("generation_config", source.generation_config())
    request = Request(stores, list(plans), stock)
    options |= {"config": config, "state_dict": rest, "quantization_config": request}
    model, info = type(blank).from_pretrained(None, **options)
    if info["missing_keys"]:
        raise ValueError(f"{min(info['missing_keys'])} is missing")
    _check_devices(getattr(model, "hf_device_map", None), list(blocks))

    def read(path: str, device: torch.device) -> Replacement:
        block = blocks[path]
        assert block.form
        return convert.replacement(plans[path].block_spec, stores[path][0], block.form, block.read(device))

    modules = {path: model.get_submodule(path) for path in blocks}
    move_into_stores(model, [Move(path, each, partial(read, path, free_room(each))) for path, each in modules.items()])
    model.name_or_path = model.config.name_or_path = source.name
    return model, info


def _take_quantization_config(config: Any) -> Any:
    found = [vars(each).pop("quantization_config", None) for each in (config, config.get_text_config(decoder=True))]
    return found[0] or found[1]


def _dtype(older: Any, given: Any, config: Any, entries: dict[str, Lazy]) -> torch.dtype:
    """Return the dtype to load in: the one asked for, or else the config's, or else the largest floating tensor's."""
    if (dtype := given or older) in (None, "auto"):
        floating = [entry for key, entry in entries.items() if entry.dtype in FLOAT_DTYPES and "scale" not in key]
        largest = max(floating, key=lambda entry: entry.shape.numel(), default=None)
        dtype = config.dtype if config.dtype in FLOAT_DTYPES else largest.dtype if largest else torch.bfloat16
    if (dtype := getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype) not in FLOAT_DTYPES:
        raise ValueError(f"dtype: expected 'auto', or a floating dtype of 16 bits or more, got {dtype!r}")
    return dtype


def _stock_quantizer(scheme: Scheme | None, settings: Any, device_map: Any) -> Any:
    """Return transformers' own quantizer if it can run the checkpoint's other layers quantised here, or else None."""
    if scheme and scheme.method == "fp8":
        is_on_gpu = device_map is not None and str(device_map) != "cpu" and torch.cuda.is_available()
        can_run = is_on_gpu and torch.cuda.get_device_capability() >= (8, 9) and _has("kernels")
    else:
        can_run = bool(scheme and scheme.method == "bitsandbytes" and _has("bitsandbytes"))
    return AutoHfQuantizer.from_config(copy.deepcopy(settings), pre_quantized=True) if can_run else None


def _has(package: str) -> bool:
    """Tell whether both this package and accelerate are installed."""
    return all(importlib.util.find_spec(name) is not None for name in (package, "accelerate"))


def _check_devices(device_map: Any, blocks: list[str]) -> None:
    """Raise `ValueError` if a device map offloads any of these blocks: to disk, or to the CPU beside other devices."""
    places = {name: str(place) for name, place in device_map.items()} if isinstance(device_map, dict) else {}
    offloaded = {"disk", "cpu"} if set(places.values()) - {"disk", "cpu"} else {"disk"}
    for name, place in ((name, place) for name, place in places.items() if place in offloaded):
        for path in blocks:
            if not name or f"{path}.".startswith(f"{name}.") or name.startswith(f"{path}."):
                raise ValueError(f"device_map: quantised experts cannot be offloaded, and {path} would go to {place}")
