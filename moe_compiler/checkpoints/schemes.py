"""Parses a checkpoint's `quantization_config`.

A variant that cannot be read correctly, or a key that is not known, raises a `ValueError` that names the setting.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..lowering.ir import formats
from ..lowering.ir.formats import BLOCK, Format, WeightFormat
from . import config_keys

Settings = Mapping[str, Any]
_MX_GROUP = formats.MXFP4.group  # the inputs that share a scale in every MX format


@dataclass(frozen=True)
class Scheme:
    """The facts from a `quantization_config` that a checkpoint's tensors cannot tell by themselves."""

    method: str  # the `quant_method` whose layout the tensors have
    form: Format  # the experts' expected format; where there are tensors, those decide
    groups: tuple[int, ...] = ()  # the sizes of groups that the config names
    blocks: tuple[tuple[int, int], ...] = ()  # the sizes of blocks that it names, as (outputs, inputs)
    zero_offset: int = 0  # to be added to each stored zero point: GPTQ's first format stores them less one
    skipped: tuple[str, ...] = ()  # patterns of the modules that are not quantised
    widths: tuple[int, ...] = (4,)  # the bits that the config names for GPTQ's codes
    zeros_borrow: bool = False  # `zero_offset` was subtracted from whole words, so a 0 has borrowed from its neighbour
    scales_divide: bool = False  # an FP8 weight is its value divided by its scale

    def expected(self, path: str, inner: int) -> Format | None:
        """Return the format that the config implies for the experts of the block at `path`, or None if unquantised."""
        if any(re.match(pattern, f"{path}.0.down_proj") for pattern in self.skipped):
            return None
        return Format(formats.FP8_GROUP.name, BLOCK) if inner % self.form.storage.scale_rows else self.form


def scheme_of(settings: Any, expert_dtype: object = None) -> Scheme:
    """Parse a `quantization_config`, given as an object or a dict.

    `expert_dtype` is the model config's setting of that name, which DeepSeek-V4 has.
    """
    settings = settings.to_dict() if hasattr(settings, "to_dict") else settings
    if not isinstance(settings, Mapping):
        raise ValueError(f"quantization_config: expected an object, got {type(settings).__name__}")
    method = _method_of(settings)
    if method not in _METHODS:
        raise ValueError(f"quantization_config: the quant_method {method!r} is not one of {', '.join(_METHODS)}")
    parse, keys = _METHODS[method]
    keys.check(settings)
    try:
        return parse({"expert_dtype": expert_dtype, **settings, "quant_method": method})
    except (AttributeError, LookupError, TypeError, re.error) as error:
        raise ValueError(f"quantization_config: it is no valid {method} config ({error!r})") from error


def _method_of(settings: Settings) -> str:
    """Return a config's `quant_method`. Older releases of bitsandbytes and ModelOpt do not write one."""
    if method := settings.get("quant_method"):
        return str(getattr(method, "value", method)).lower()
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return "modelopt" if "quant_algo" in settings else "none"


def _require(settings: Settings, key: str, *allowed: Any) -> Any:
    """Return a setting, or raise `ValueError` if it is not among `allowed`. The first allowed value is the default."""
    value = allowed[0] if settings.get(key) is None else settings[key]
    value = getattr(value, "value", value)
    if (value := value.lower() if isinstance(value, str) else value) not in allowed:
        raise ValueError(f"quantization_config: {key}={settings[key]!r} is not supported")
    return value


def _format(storage: WeightFormat, group: Any = None, quantizes_tokens: bool = False) -> Format:
    if group is not None and type(group) is not int:
        raise ValueError(f"quantization_config: group_size={group!r} is not an integer")
    try:
        return Format(storage.name, storage.group if group is None else max(group, 0), quantizes_tokens)
    except ValueError:
        raise ValueError(f"quantization_config: group_size={group} is not supported for {storage.name}") from None


def _skipped(names: Any) -> tuple[str, ...]:
    """Turn a config's list of unquantised modules into regular expressions for their paths.

    An entry is either `re:` and a pattern, or a part of a path in which `*` matches anything.
    """
    patterns = tuple(
        name[3:] if name.startswith("re:") else rf"(.*\.)?{re.escape(name).replace(re.escape('*'), '.*')}(\.|$)"
        for name in names or ()
    )
    return tuple(re.compile(pattern).pattern for pattern in patterns)


def _block(sizes: Any) -> tuple[int, int]:
    if not isinstance(sizes, (list, tuple)) or len(sizes) != 2 or any(type(n) is not int or n < 1 for n in sizes):
        raise ValueError(f"quantization_config: a block of {sizes!r} is not two positive integers")
    return sizes[0], sizes[1]


def _is_of_experts(pattern: object) -> bool:
    """Guess whether a config's name or pattern for some layers stands for routed experts."""
    return "expert" in str(pattern).replace("shared_expert", "")


def _fp8(settings: Settings) -> Scheme:
    for key in ("fmt", "format", "checkpoint_format"):
        _require(settings, key, "e4m3", "float8_e4m3fn", "fp8")
    for key, allowed in {"method": "fp8", "bits": 8, "desc_act": False}.items():
        _require(settings, key, allowed)
    if any((settings.get("dynamic") or {}).values()):
        raise ValueError("quantization_config: `dynamic` settings for single layers are not supported for fp8")
    # GPTQModel's `weight_scale_inv` divides, and it keeps activations in 16 bits.
    is_gptqmodels = bool(settings.get("weight_scale_method") or settings.get("weight_scale_semantics"))
    divides = is_gptqmodels and _require(settings, "weight_scale_semantics", "inverse", "multiplier") == "inverse"
    has_blocks = _require(settings, "weight_scale_method", "block", "row", "tensor") == "block"
    default = (BLOCK, BLOCK) if "activation_scheme" not in settings else None
    sizes = settings.get("weight_block_size", default) if has_blocks else None
    power_of_two = _require(settings, "scale_fmt", "float", "ue8m0") == "ue8m0"
    if settings.get("quant_algo") or settings.get("moe_quant_algo"):  # ModelOpt has quantised the experts again
        form = _modelopt(settings).form
    elif _require(settings, "expert_dtype", "fp8", "fp4") == "fp4":
        form = _format(formats.MXFP4)
    elif sizes:
        form = Format(formats.FP8_BLOCK.name, BLOCK, not is_gptqmodels, power_of_two)
    else:
        form = _format(formats.FP8_CHANNEL, 0, not is_gptqmodels)
    skipped = _skipped(settings.get("modules_to_not_convert") or settings.get("ignored_layers"))
    return Scheme("fp8", form, blocks=(_block(sizes or (BLOCK, BLOCK)),), skipped=skipped, scales_divide=divides)


def _mxfp4(settings: Settings) -> Scheme:
    return Scheme("mxfp4", _format(formats.MXFP4), skipped=_skipped(settings.get("modules_to_not_convert")))


def _integers(method: str, settings: Settings, overrides: Mapping[str, Settings]) -> Scheme:
    """Return the scheme of a checkpoint in GPTQ's or AWQ's layout. `overrides` has layers' own settings, by pattern.

    The patterns go by the exporter's names for modules, which need not be the checkpoint's. So the scheme lists all the
    widths and group sizes, and each weight's shapes tell which of them it has.
    """
    skipped, layers = _skipped(settings.get("modules_to_not_convert")), [settings]
    for pattern, own in overrides.items():
        if pattern.startswith("-:") or own.get("bits") in (16, 32):
            skipped += _skipped([f"re:{pattern.removeprefix('-:').removeprefix('+:')}"])
        else:
            config_keys.INTEGER_LAYER.check(own)
            merged = {**settings, **{key: value for key, value in own.items() if value is not None}}
            layers.insert(0 if _is_of_experts(pattern) else len(layers), merged)
    for layer in layers:
        _require(layer, "data_type", "int", "int_sym", "int_asym")
        _require(layer, "act_bits", 16, 32)
        if not layer.get("static_groups") and layer.get("group_size") != -1:
            _require(layer, "desc_act", False)
    widths = tuple(_require(layer, "bits", *((4, 8) if method == "gptq" else (4,))) for layer in layers)
    if 4 not in widths:
        _require(settings, "bits", 4)
    is_symmetric = method == "gptq" and all([_require(layer, "sym", True, False) for layer in layers])
    storage = formats.INT4 if is_symmetric else formats.INT4_ASYMMETRIC
    forms = [_format(storage, layer.get("group_size", 128)) for layer in layers]
    return Scheme(method, forms[widths.index(4)], tuple(form.group for form in forms), skipped=skipped, widths=widths)


def _gptq(settings: Settings) -> Scheme:
    for key, allowed in {"method": "gptq", "is_marlin_format": False, "pack_dtype": "int32"}.items():
        _require(settings, key, allowed)
    versions = {key: _require(settings, key, "gptq", "gptq_v2") for key in ("checkpoint_format", "format")}
    version = versions["checkpoint_format" if "checkpoint_format" in settings else "format"]
    writer = f"{(settings.get('meta') or {}).get('quantizer')} {settings.get('provider')}".lower()
    borrows = "gptqmodel" in writer or "auto-round" in writer
    scheme = _integers("gptq", settings, settings.get("dynamic") or {})
    return replace(scheme, zero_offset=int(version == "gptq"), zeros_borrow=borrows)


def _awq(settings: Settings) -> Scheme:
    for key in ("version", "format", "checkpoint_format"):
        _require(settings, key, "gemm")
    for key, allowed in {"method": "awq", "zero_point": True, "pack_dtype": "int32"}.items():
        _require(settings, key, allowed)
    if settings.get("backend") == "llm-awq":  # the one backend that stands for a layout
        _require(settings, "backend", "autoawq")
    return _integers("awq", settings, settings.get("dynamic") or {})


def _auto_round(settings: Settings) -> Scheme:
    layouts = {  # each one's method, and what it has subtracted from the zero points
        "auto_round:auto_gptq": ("gptq", 1),
        "auto_round:gptq": ("gptq", 1),
        "auto_round:gptqmodel": ("gptq", 0),
        "auto_round": ("gptq", 0),
        "auto_round:auto_awq": ("awq", 0),
    }
    packing = {"packing_format": settings.get("packing_format") or settings.get("backend") or ""}
    method, zero_offset = layouts[_require(packing, "packing_format", *layouts)]
    scheme = _integers(method, settings, settings.get("extra_config") or {})
    return replace(scheme, zero_offset=zero_offset, zeros_borrow=True)


def _bitsandbytes(settings: Settings) -> Scheme:
    _require(settings, "load_in_8bit", False)
    _require({"bnb_4bit_quant_type": "fp4", **settings}, "bnb_4bit_quant_type", "nf4")
    return Scheme("bitsandbytes", _format(formats.NF4), skipped=_skipped(settings.get("llm_int8_skip_modules")))


def _modelopt(settings: Settings) -> Scheme:
    if "quantization" in settings:  # as in `hf_quant_config.json`
        config_keys.MODELOPT.check(settings := settings["quantization"])
    layers: list[Settings] = [{**settings, "quant_algo": settings.get("moe_quant_algo") or settings.get("quant_algo")}]
    if str(settings.get("quant_algo")).lower() == "mixed_precision":
        named = sorted(settings["quantized_layers"].items(), key=lambda item: not _is_of_experts(item[0]))
        layers = [layer for _, layer in named]
        for layer in layers:
            config_keys.MODELOPT_LAYER.check(layer)
    forms = list(map(_modelopt_format, layers))
    if forms[0].storage == formats.FP8_GROUP:
        raise ValueError("quantization_config: quant_algo='MXFP8' is supported only outside the experts")
    groups = (_MX_GROUP,) if any(form.storage == formats.FP8_GROUP for form in forms) else ()
    skipped = _skipped(settings.get("exclude_modules") or settings.get("ignore"))
    return Scheme("modelopt", forms[0], groups, skipped=skipped)


def _modelopt_format(layer: Settings) -> Format:
    algorithms = ("nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token", "mxfp8")
    algorithm = _require({"quant_algo": layer.get("quant_algo") or ""}, "quant_algo", *algorithms)
    if algorithm.endswith("nvfp4"):
        return _format(formats.NVFP4, layer.get("group_size"))
    if algorithm == "mxfp8":  # its groups are too short for the kernels
        _require(layer, "group_size", _MX_GROUP)
        return _format(formats.FP8_GROUP)
    return _format(formats.FP8_CHANNEL, 0, True)


def _compressed_tensors(settings: Settings) -> Scheme:
    _require(settings, "transform_config", {})
    _require(settings.get("sparsity_config") or {}, "format", "dense")
    _require(settings, "quantization_status", "compressed", "frozen")
    groups = [group for group in settings["config_groups"].values() if group.get("weights")]
    forms = [_compressed_format(group, settings.get("format")) for group in groups]
    of_experts = [form for form, group in zip(forms, groups, strict=True) if _is_of_experts(group.get("targets"))]
    blocks = tuple(_block(sizes) for group in groups if (sizes := group["weights"].get("block_structure")))
    sizes = tuple(group["weights"].get("group_size") or 0 for group in groups)
    return Scheme(
        "compressed-tensors", (of_experts or forms)[0], sizes, blocks, skipped=_skipped(settings.get("ignore"))
    )


def _compressed_format(group: Settings, default: Any) -> Format:
    config_keys.COMPRESSED_GROUP.check(group)
    config_keys.COMPRESSED_WEIGHTS.check(group["weights"])
    packings = ("pack", "float", "int", "naive", "mxfp4-pack", "nvfp4-pack")
    _require({"format": group.get("format") or default}, "format", *(f"{name}-quantized" for name in packings))
    weights, quantizes_tokens = group["weights"], bool(group.get("input_activations"))
    _require(weights, "dynamic", False)
    _require(weights, "actorder", False, "weight", "static")
    is_float, bits = _require(weights, "type", "int", "float") == "float", _require(weights, "num_bits", 8, 4)
    strategy = _require(weights, "strategy", "tensor", "channel", "group", "tensor_group", "block")
    size = weights.get("group_size") or 0
    if bits == 4 and is_float:
        return _format(formats.NVFP4 if strategy == "tensor_group" else formats.MXFP4, size)
    if bits == 4:
        return _format(formats.INT4 if weights.get("symmetric", True) else formats.INT4_ASYMMETRIC, size)
    _require(weights, "symmetric", True)
    if not is_float:
        return _format(formats.INT8, size, quantizes_tokens)
    if size > 0:
        return _format(formats.FP8_GROUP, size)
    return _format(formats.FP8_BLOCK if strategy == "block" else formats.FP8_CHANNEL, None, quantizes_tokens)


_METHODS: dict[str, tuple[Callable[[Settings], Scheme], config_keys.Keys]] = {
    "fp8": (_fp8, config_keys.FP8),
    "mxfp4": (_mxfp4, config_keys.MXFP4),
    "compressed-tensors": (_compressed_tensors, config_keys.COMPRESSED_TENSORS),
    "gptq": (_gptq, config_keys.GPTQ),
    "awq": (_awq, config_keys.AWQ),
    "auto-round": (_auto_round, config_keys.AUTO_ROUND),
    "modelopt": (_modelopt, config_keys.MODELOPT),
    "bitsandbytes": (_bitsandbytes, config_keys.BITSANDBYTES),
}
