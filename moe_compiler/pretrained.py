"""Provides `from_pretrained`, which loads a transformers model with its experts fused."""

from __future__ import annotations

import os
import warnings
from typing import Any

from .api import rewrite
from .checkpoints.names import check_transformers
from .checkpoints.source import HUB_OPTIONS, Checkpoint
from .offloading.api import allocate_caches
from .runtime.rounding import make_format, roundable


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    quantize: str | None = None,
    *,
    auto_class: Any = None,
    offload: bool | None = None,
    cache_bytes: int | str | None = None,
    **kwargs: Any,
) -> Any:
    """Load a transformers model with its experts fused. A quantised checkpoint's experts stay packed.

    Args:
        name_or_folder: a Hugging Face id, or a folder. A PEFT adapter's gives its base model, with the adapter loaded.
        quantize: a format of `moe_compiler.quantize`, to which a 16-bit checkpoint's experts are rounded as they load.
            A quantised checkpoint's own format may be named too, in order to choose `activations`.
        auto_class: the class to load, such as `AutoModelForCausalLM`. The default is the checkpoint's own, or the one
            that the adapter was trained on.
        offload: load the experts into host memory, as `moe_compiler.offload` would leave them. By default, that is done
            with a warning if `device_map` is "auto" and the model does not fit the GPUs.
        cache_bytes: as for `moe_compiler.offload`.
        kwargs: `group_size`, `activations` and `power_of_two_scales`, as for `moe_compiler.quantize`. The rest are for
            transformers' `from_pretrained`, such as `dtype` and `device_map`. With quantised experts, a
            `quantization_config` must be a `BitsAndBytesConfig`, and applies to the layers outside them.

    Raises `ValueError` for a format that is not supported, and for experts' tensors that are missing or misshapen.
    """
    if not isinstance(name_or_folder, (str, os.PathLike)):
        raise TypeError(f"name_or_folder: expected a Hugging Face id or a path, got {type(name_or_folder).__name__}")
    rounding = {name: kwargs.pop(name, None) for name in ("group_size", "activations", "power_of_two_scales")}
    if quantize is not None and quantize not in roundable():
        raise ValueError(f"quantize: expected None or one of {', '.join(roundable())}, got {quantize!r}")
    if quantize is None and (option := next((name for name, value in rounding.items() if value), None)):
        raise ValueError(f"{option}: expected only with `quantize`")
    wanted = None if quantize is None else make_format(quantize, *rounding.values())
    check_transformers("from_pretrained")
    from .huggingface import loading
    from .huggingface.adapters import find_adapter
    from .huggingface.placement import offloading_for

    offloading = offloading_for(offload, cache_bytes, kwargs)
    hub_options = {name: kwargs.pop(name) for name in HUB_OPTIONS if name in kwargs}
    source = Checkpoint(os.fspath(name_or_folder), hub_options, kwargs.pop("trust_remote_code", None))
    wants_info = kwargs.pop("output_loading_info", False)
    adapter = find_adapter(source, kwargs.pop("adapter_name", "default"), kwargs.pop("adapter_kwargs", None))
    model, info = loading.load(adapter.base if adapter else source, wanted, auto_class, adapter, offloading, kwargs)
    report = rewrite(model)
    loading.check_loaded(
        info, [block.path for blocks in (report.fused, report.declined, report.waiting) for block in blocks]
    )
    if report.declined or not (report.fused or report.waiting):
        warnings.warn(f"moe-compiler: {report}", stacklevel=2)
    if adapter:
        adapter.load_into(model)
    allocate_caches(model)
    return (model, info) if wants_info else model
