"""Parses a checkpoint's `quantization_config`.

A variant that cannot be read correctly raises a `ValueError` that names the setting.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..lowering.ir import formats
from ..lowering.ir.formats import BLOCK, Format, WeightFormat

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Scheme:
    """The facts from a `quantization_config` that a checkpoint's tensors cannot tell by themselves."""

    method: str
    form: Format  # the experts' expected format; where there are tensors, those decide
    groups: tuple[int, ...] = ()  # the sizes of groups that the config names
    blocks: tuple[tuple[int, int], ...] = ()  # the sizes of blocks that it names, as (outputs, inputs)
    zero_offset: int = 0  # to be added to each stored zero point: GPTQ's first format stores them less one
    skipped: tuple[str, ...] = ()  # patterns of the modules that are not quantised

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
    is_bnb = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = settings.get("quant_method", "bitsandbytes" if is_bnb else None)
    method = str(getattr(method, "value", method)).lower()
    if method not in _METHODS:
        raise ValueError(f"quantization_config: the quant_method {method!r} is not one of {', '.join(_METHODS)}")
    try:
        return _METHODS[method]({"expert_dtype": expert_dtype, **settings, "quant_method": method})
    except (AttributeError, LookupError, TypeError, re.error) as error:
        raise ValueError(f"quantization_config: it is no valid {method} config ({error!r})") from error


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


def _fp8(settings: Settings) -> Scheme:
    _require(settings, "fmt", "e4m3")
    sizes = settings.get("weight_block_size", (BLOCK, BLOCK) if "activation_scheme" not in settings else None)
    power_of_two = _require(settings, "scale_fmt", "float", "ue8m0") == "ue8m0"
    if _require(settings, "expert_dtype", "fp8", "fp4") == "fp4":
        form = _format(formats.MXFP4)
    else:
        form = (
            Format(formats.FP8_BLOCK.name, BLOCK, True, power_of_two)
            if sizes
            else _format(formats.FP8_CHANNEL, 0, True)
        )
    skipped = _skipped(settings.get("modules_to_not_convert") or settings.get("ignored_layers"))
    return Scheme("fp8", form, blocks=(_block(sizes or (BLOCK, BLOCK)),), skipped=skipped)


def _mxfp4(settings: Settings) -> Scheme:
    return Scheme("mxfp4", _format(formats.MXFP4), skipped=_skipped(settings.get("modules_to_not_convert")))


def _integers(settings: Settings, is_symmetric: Any, zero_offset: int = 0) -> Scheme:
    _require(settings, "bits", 4)
    form = _format(formats.INT4 if is_symmetric else formats.INT4_ASYMMETRIC, settings.get("group_size", 128))
    skipped = _skipped(settings.get("modules_to_not_convert"))
    return Scheme(settings["quant_method"], form, (form.group,), zero_offset=zero_offset, skipped=skipped)


def _gptq(settings: Settings) -> Scheme:
    if not settings.get("static_groups") and settings.get("group_size") != -1:
        _require(settings, "desc_act", False)
    _require(settings, "is_marlin_format", False)
    _require(settings, "pack_dtype", "int32")
    version = _require(
        settings, "checkpoint_format" if "checkpoint_format" in settings else "format", "gptq", "gptq_v2"
    )
    if any(overrides for overrides in (settings.get("dynamic") or {}).values()):
        raise ValueError("quantization_config: `dynamic` settings for single layers are not supported")
    return _integers(settings, _require(settings, "sym", True, False), zero_offset=int(version == "gptq"))


def _awq(settings: Settings) -> Scheme:
    _require(settings, "version", "gemm")
    _require(settings, "format", "gemm")
    _require(settings, "zero_point", True)
    return _integers(settings, is_symmetric=False)


def _bitsandbytes(settings: Settings) -> Scheme:
    _require(settings, "load_in_8bit", False)
    _require({"bnb_4bit_quant_type": "fp4", **settings}, "bnb_4bit_quant_type", "nf4")
    return Scheme("bitsandbytes", _format(formats.NF4), skipped=_skipped(settings.get("llm_int8_skip_modules")))


def _modelopt(settings: Settings) -> Scheme:
    settings = settings.get("quantization", settings)
    is_nvfp4 = _require({"quant_algo": "", **settings}, "quant_algo", "nvfp4", "fp8") == "nvfp4"
    form = _format(formats.NVFP4, settings.get("group_size")) if is_nvfp4 else _format(formats.FP8_CHANNEL, 0, True)
    return Scheme("modelopt", form, skipped=_skipped(settings.get("exclude_modules") or settings.get("ignore")))


def _compressed_tensors(settings: Settings) -> Scheme:
    _require(settings, "transform_config", {})
    _require(settings.get("sparsity_config") or {}, "format", "dense")
    _require(settings, "quantization_status", "compressed", "frozen")
    groups = [group for group in settings["config_groups"].values() if group.get("weights")]
    forms = [_compressed_format(group, settings.get("format")) for group in groups]
    of_experts = [form for form, group in zip(forms, groups, strict=True) if "expert" in str(group.get("targets"))]
    blocks = tuple(_block(sizes) for group in groups if (sizes := group["weights"].get("block_structure")))
    sizes = tuple(group["weights"].get("group_size") or 0 for group in groups)
    return Scheme(
        "compressed-tensors", (of_experts or forms)[0], sizes, blocks, skipped=_skipped(settings.get("ignore"))
    )


def _compressed_format(group: Settings, default: Any) -> Format:
    packings = ("pack", "float", "int", "naive", "mxfp4-pack", "nvfp4-pack")
    _require({"format": group.get("format") or default}, "format", *(f"{name}-quantized" for name in packings))
    weights, quantizes_tokens = group["weights"], bool(group.get("input_activations"))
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


_METHODS: dict[str, Callable[[Settings], Scheme]] = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "modelopt": _modelopt,
    "bitsandbytes": _bitsandbytes,
}
