"""Loads a checkpoint with transformers' own loader, and quantised or offloaded experts a block at a time."""

from __future__ import annotations

import copy
import importlib.util
import re
import warnings
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from transformers.quantizers import AutoHfQuantizer
from transformers.utils.logging import tqdm

from ..api import find_blocks, replaceable
from ..checkpoints.classes import blank_model, config_for, own_class
from ..checkpoints.contents import Contents
from ..checkpoints.files import Lazy
from ..checkpoints.names import Names
from ..checkpoints.readers import EightBits, Nf4, Reader
from ..checkpoints.saving import STOP
from ..checkpoints.schemes import Scheme
from ..checkpoints.source import Checkpoint
from ..checkpoints.unused import keep_unused
from ..lowering import zero3
from ..lowering.ir.formats import Format
from ..lowering.ir.operands import FLOAT_DTYPES
from ..moving import Move, move_into_stores
from ..offloading.memory import DoesNotFit
from ..runtime.offload.cache import ExpertCache
from ..runtime.offload.host import release_free_memory
from ..stores import STORE
from .adapters import Adapter
from .blocks import BlockLoader, needs_of
from .placement import Offloading
from .quantizer import Request, free_room

_STOCK_ONLY = ("distributed_config", "tp_plan", "gguf_file", "state_dict")  # options for transformers' loader alone


class NoExperts(ValueError):
    """Says that a model has no experts that could be quantised or offloaded."""


def load(
    source: Checkpoint,
    wanted: Format | None,
    auto_class: Any,
    adapter: Adapter | None,
    offloading: Offloading | None,
    options: dict[str, Any],
) -> tuple[Any, dict[str, Any]]:
    """Load a checkpoint, and return the model and transformers' loading info.

    Floating experts are quantised to `wanted`, if that is given. The model's class is `auto_class`, or else the one
    that `adapter` was trained on, or else the checkpoint's own. `options` are for transformers' `from_pretrained`.
    """
    if auto_class is not None and not (isinstance(auto_class, type) and hasattr(auto_class, "from_pretrained")):
        raise TypeError(f"auto_class: expected a class of transformers', like AutoModelForCausalLM, got {auto_class!r}")
    config, options = _config(source, options)
    chosen, scheme = auto_class or (adapter and adapter.base_class(config)), source.scheme(config)
    cls: Any = chosen or own_class(config)
    if cls is None:
        raise ValueError(f"transformers has no {config.architectures[0]} for {source.name}: choose an `auto_class`")
    options["output_loading_info"] = True
    is_required = bool(scheme or wanted or (offloading and offloading.room is None))
    if is_required or (offloading and _overflows(source, config, offloading, options)):
        try:
            model, info = _load_by_blocks(source, cls, config, scheme, wanted, offloading, dict(options))
        except (DoesNotFit, NoExperts) as error:  # no weight has been read
            if is_required:
                raise
            if isinstance(error, DoesNotFit):
                warnings.warn(f"moe-compiler leaves this model's offloading to accelerate: {error}", stacklevel=3)
        else:
            if missing := [key for key in info["missing_keys"] if not (chosen and _is_in_new_head(model, key))]:
                raise ValueError(f"{min(missing)} is missing")
            return model, info
    options |= {"config": config_for(cls, config), "trust_remote_code": source.trust_remote_code}
    options |= {"adapter_name": adapter.name} if adapter else {}  # it loads one that lies beside the model
    return cls.from_pretrained(source.name, **source.hub_options, **options)


def _overflows(source: Checkpoint, config: Any, offloading: Offloading, options: dict[str, Any]) -> bool:
    """Tell whether an unquantised model is too large for the GPUs, and may be loaded a block at a time."""
    if any(options.get(name) is not None for name in (*_STOCK_ONLY, "quantization_config")):
        return False
    entries = source.entries(options.get("variant"), options.get("use_safetensors"))
    dtype = _dtype(options.get("torch_dtype"), options.get("dtype"), config, entries)
    return offloading.is_needed(sum(entry.shape.numel() for entry in entries.values()) * dtype.itemsize)


def _is_in_new_head(model: Any, key: str) -> bool:
    """Tell whether a tensor lies in a head that is there to be trained, such as a classifier's."""
    owner = model.get_submodule(key.rpartition(".")[0])
    return owner is not model.get_output_embeddings() and owner not in model.base_model.modules()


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
def _load_by_blocks(
    source: Checkpoint,
    cls: Any,
    config: Any,
    scheme: Scheme | None,
    wanted: Format | None,
    offloading: Offloading | None,
    options: dict[str, Any],
) -> tuple[Any, dict[str, Any]]:
    """Load a model whose experts are quantised or offloaded, and return it with transformers' loading info.

    The model is analysed on the meta device, transformers loads all but the experts, and then each block's are read.
    """
    kind = "quantised" if scheme or wanted else "offloaded"
    for name in _STOCK_ONLY:
        if options.get(name) is not None:
            raise ValueError(f"{name}: it cannot be combined with {kind} experts")
    requested = _requested_quantizer(options.get("quantization_config"))
    entries = source.entries(options.pop("variant", None), options.pop("use_safetensors", None))
    described, settings = source.settings(config), _take_quantization_config(config)
    options["dtype"] = dtype = _dtype(options.pop("torch_dtype", None), options.get("dtype"), config, entries)
    config = config_for(cls, config)
    blank = blank_model(cls, copy.deepcopy(config), dtype=dtype, trust_remote_code=source.trust_remote_code)
    findings = replaceable(blank, find_blocks(blank, None, owns_weights=True))
    plans = {finding.path: plan for finding, plan in findings.planned()}
    contents = Contents(entries, Names(blank, options.get("key_mapping")), scheme)
    blocks = {path: BlockLoader(contents, path, plan, wanted) for path, plan in plans.items()}
    layers = _linear_layers(blank, list(plans))
    readers = {} if requested else contents.packed_layers()
    packed = [path for path in layers if _can_stay_packed(readers.get(f"{path}.weight"))]
    stock = _stock_quantizer(scheme, settings, options.get("device_map"), layers, packed) if packed else None
    needs = needs_of(blank, blocks.values(), has_other_quantizer=bool(requested or stock))
    if offloading and not (needs.layouts and offloading.is_needed(needs.resident)):
        offloading = None
    blocks = {path: block for path, block in blocks.items() if (block.layout if offloading else block.form)}
    if not plans or not (blocks or scheme or wanted):
        raise NoExperts(f"{source.name} has no experts that can run {kind}. {findings.report()}")
    if offloading:
        offloading.start(needs, options)
        findings.decline({path: "its experts are interleaved in memory" for path in plans if path not in blocks})
    _check_devices(options.get("device_map"), list(blocks))
    stores = {path: block.withhold(takes_room=not offloading) for path, block in blocks.items()}
    rest = contents.rest({f"{path}.weight" for path in packed} if stock else ())
    if not options.get("ignore_mismatched_sizes"):
        contents.check_shapes()
    if (report := findings.report()).declined:
        warnings.warn(f"moe-compiler did not load every block's experts {kind}: {report}", stacklevel=5)

    options.setdefault("generation_config", source.generation_config())
    request = Request(stores, list(plans), requested or stock)
    options |= {"config": config, "state_dict": rest, "quantization_config": request}
    model, info = type(blank).from_pretrained(None, **options)
    if stock:
        _check_and_cast(model, blank, packed, dtype)
    _check_devices(getattr(model, "hf_device_map", None), list(blocks))

    release_free_memory()  # the analysis leaves hundreds of megabytes, which would stay beside the experts
    rooms = {path: free_room(model.get_submodule(path)) for path in blocks}
    if offloading:
        cache, device = ExpertCache(offloading.cache_bytes), offloading.device
        builders = {path: partial(block.read_offloaded, cache, device) for path, block in blocks.items()}
    else:
        builders = {path: partial(block.read, rooms[path]) for path, block in blocks.items()}
    moves = [Move(path, model.get_submodule(path), build) for path, build in builders.items()]
    move_into_stores(model, tqdm(moves, desc="Loading experts", unit="block"))
    model.name_or_path = model.config.name_or_path = source.name
    if scheme or wanted:
        keep_unused(model, contents, rest, described, source.saved_config())
    else:
        Names(model).save_experts_as_the_family_does()
    if offloading and options["device_map"] is None:
        model.to(offloading.device)
    return model, info


def _take_quantization_config(config: Any) -> Any:
    vars(config).pop(STOP, None)  # `save_pretrained` sets it for transformers alone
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


def _requested_quantizer(settings: Any) -> Any:
    """Return transformers' quantizer for the caller's `quantization_config`, or None if there is none."""
    if settings is None:
        return None
    if isinstance(settings, dict) and (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        settings = transformers.BitsAndBytesConfig.from_dict(settings)
    if not isinstance(settings, transformers.BitsAndBytesConfig):
        kind = type(settings).__name__
        raise ValueError(f"quantization_config: beside quantised experts, expected a BitsAndBytesConfig, got {kind}")
    return AutoHfQuantizer.from_config(copy.deepcopy(settings), pre_quantized=False)


def _linear_layers(model: nn.Module, blocks: list[str]) -> list[str]:
    """Return the paths of the modules that transformers' quantizers replace, but for those within `blocks`."""
    prefixes = tuple(f"{path}." for path in blocks)
    outside = ((path, module) for path, module in model.named_modules() if not f"{path}.".startswith(prefixes))
    return [path for path, module in outside if isinstance(module, nn.Linear) or path.endswith(".experts")]


def _can_stay_packed(reader: Reader | None) -> bool:
    """Tell whether a linear layer's weight has a layout that transformers' `Linear4bit` or `FP8Linear` takes."""
    if isinstance(reader, EightBits):
        return reader.block_depth > 0 and not reader.keys["scales"].endswith("weight_scale")
    return isinstance(reader, Nf4)


def _stock_quantizer(
    scheme: Scheme | None, settings: Any, device_map: Any, layers: list[str], packed: list[str]
) -> Any:
    """Return transformers' own quantizer if it can run the checkpoint's `packed` layers here, or else None.

    It leaves the other `layers` alone, whatever the config says of them.
    """
    if not scheme or scheme.method not in ("fp8", "bitsandbytes"):
        return None
    settings = settings.to_dict() if hasattr(settings, "to_dict") else copy.deepcopy(settings)
    plain = [f"{path}$" for path in sorted(set(layers) - set(packed))]  # transformers takes them for patterns
    if scheme.method == "fp8":
        is_on_gpu = device_map is not None and str(device_map) != "cpu" and torch.cuda.is_available()
        can_run = is_on_gpu and torch.cuda.get_device_capability() >= (8, 9) and _has("kernels")
        can_run &= not scheme.scales_divide and settings.get("activation_scheme", "dynamic") == "dynamic"
        settings |= {"modules_to_not_convert": plain, "modules_to_convert": None, "dequantize": False}
    else:
        can_run = _has("bitsandbytes")
        settings |= {"llm_int8_skip_modules": plain}
    return AutoHfQuantizer.from_config(settings, pre_quantized=True) if can_run else None


def _check_and_cast(model: Any, blank: nn.Module, packed: list[str], dtype: torch.dtype) -> None:
    """Raise `ValueError` unless transformers has replaced the `packed` layers, and cast the weights of all others.

    Under bitsandbytes' quantizer, each `weight` keeps the dtype that it was read in. `blank` has the right ones.
    """
    for path in packed:
        if type(model.get_submodule(path)) is type(blank.get_submodule(path)):
            raise ValueError(f"{path} is quantised, and transformers has loaded it as a plain layer")
    in_fp32, likes = [name.replace("*", ".*") for name in model._get_dtype_plan(dtype)], dict(blank.named_parameters())
    for name, weight in model.named_parameters():
        if name in likes and name.removesuffix(".weight") not in (name, *packed) and weight.dtype in FLOAT_DTYPES:
            is_kept = any(re.search(pattern, name) for pattern in in_fp32)
            weight.data = weight.data.to(torch.float32 if is_kept else likes[name].dtype)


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
                raise ValueError(f"device_map: {path} cannot be offloaded to {place} in this way: pass `offload=True`")
