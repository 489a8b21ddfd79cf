"""Reads a model's local folder or Hub repository, with transformers' own functions."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .files import Lazy, entries_of
from .schemes import Scheme, scheme_of

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
MAX_JSON_BYTES = 2**26


@dataclass(frozen=True)
class Checkpoint:
    """A model's local folder or Hub repository, with the options for fetching its files."""

    name: str
    hub_options: dict[str, Any]
    trust_remote_code: bool | None = None

    def scheme(self, config: Any) -> Scheme | None:
        """Return the quantisation scheme in the config or in `hf_quant_config.json`, or None if neither has one."""
        text = config.get_text_config(decoder=True)
        settings = getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None)
        if settings is None and (path := self._file("hf_quant_config.json")):  # where ModelOpt may keep it
            settings = {**read_json(Path(path)), "quant_method": "modelopt"}
        return None if settings is None else scheme_of(settings, getattr(text, "expert_dtype", None))

    def entries(self, variant: str | None) -> dict[str, Lazy]:
        """Return the checkpoint's tensors by key, unread, from its safetensors file or those in its index."""
        infix = f".{variant}" if variant else ""
        if path := self._file(f"model{infix}.safetensors"):
            return entries_of([path])
        if not (path := self._file(f"model.safetensors.index{infix}.json")):
            raise FileNotFoundError(f"{self.name} has no model{infix}.safetensors, and no index of such files")
        files = read_json(Path(path)).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise ValueError(f"{path} has no weight_map from keys to files")
        return entries_of(map(self._shard, sorted(set(files.values()))))

    def generation_config(self) -> Any:
        import transformers

        with suppress(OSError):
            if self._file("generation_config.json"):
                return transformers.GenerationConfig.from_pretrained(self.name, **self.hub_options)
        return None

    def _shard(self, name: str) -> str:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"the index of {self.name} names {name!r}, which lies outside it")
        if not (path := self._file(name)):
            raise FileNotFoundError(f"{self.name} lacks {name}, which its index names")
        return path

    def _file(self, name: str) -> str | None:
        from transformers.utils import cached_file

        quiet = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        return cached_file(self.name, name, **self.hub_options, **quiet)


def read_json(file: Path) -> dict[str, Any]:
    """Return the JSON object in a file. Raises `ValueError` if the file is too large or holds anything else."""
    if file.stat().st_size > MAX_JSON_BYTES:
        raise ValueError(f"{file} is too large for a config or an index: the limit is {MAX_JSON_BYTES >> 20} MiB")
    try:
        settings = json.loads(file.read_bytes())  # from bytes, it follows a byte-order mark
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{file} holds a {type(settings).__name__}; expected a JSON object")
    return settings


def model_class(config: Any) -> Any:
    """Return the transformers class that a checkpoint was saved from, or else the auto class for generating text.

    A model that does not generate text gets `AutoModel`.
    """
    import transformers

    if type(config).__module__.startswith("transformers_modules."):  # the model brings its own code
        return (
            transformers.AutoModelForCausalLM if "AutoModelForCausalLM" in config.auto_map else transformers.AutoModel
        )
    for name in config.architectures or ():
        if getattr(cls := getattr(transformers, str(name), None), "config_class", None) is type(config):
            return cls
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel


def blank_model(cls: Any, config: Any, **options: Any) -> Any:
    """Build a transformers model from its config, on the meta device and in eval mode.

    Initialisation is skipped: even on that device, it would take a minute for 45,000 matrices.
    """
    try:
        from transformers.initialization import no_init_weights
    except ImportError:  # transformers 4
        from transformers.modeling_utils import no_init_weights
    if not hasattr(cls, "from_config"):
        options.pop("trust_remote_code", None)
    with torch.device("meta"), no_init_weights():
        return (cls.from_config if hasattr(cls, "from_config") else cls._from_config)(config, **options).eval()
