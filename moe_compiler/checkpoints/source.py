"""Reads a model's local folder or Hub repository, with transformers' own functions."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
        settings, text = self.settings(config), config.get_text_config(decoder=True)
        return None if settings is None else scheme_of(settings, getattr(text, "expert_dtype", None))

    def settings(self, config: Any) -> Any:
        """Return the `quantization_config` in the config or in `hf_quant_config.json`, or None if neither has one."""
        text = config.get_text_config(decoder=True)
        settings = getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None)
        if settings is None and (path := self.file("hf_quant_config.json")):  # where ModelOpt may keep it
            settings = {**read_json(Path(path)), "quant_method": "modelopt"}
        return settings

    def saved_config(self) -> dict[str, Any]:
        """Return the settings in the checkpoint's `config.json`, without the caller's changes. It may have none."""
        return read_json(Path(path)) if (path := self.file("config.json")) else {}

    def entries(self, variant: str | None, use_safetensors: bool | None = None) -> dict[str, Lazy]:
        """Return the checkpoint's tensors by key, unread, from its one file or from those in its index.

        It looks for safetensors and then for `.bin` files, unless `use_safetensors` rules out either.
        """
        infix, tried = f".{variant}" if variant else "", []
        for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin")):
            if use_safetensors is (are_pickles := suffix == "bin"):
                continue
            tried.append(f"{stem}{infix}.{suffix}")
            if path := self.file(tried[-1]):
                return entries_of([path], are_pickles)
            if path := self.file(f"{stem}.{suffix}.index{infix}.json"):
                return entries_of(self._shards(path), are_pickles)
        raise FileNotFoundError(f"{self.name} has no {' or '.join(tried)}, and no index of such files")

    def _shards(self, index: str) -> list[str]:
        files = read_json(Path(index)).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise ValueError(f"{index} has no weight_map from keys to files")
        return list(map(self._shard, sorted(set(files.values()))))

    def generation_config(self) -> Any:
        import transformers

        with suppress(OSError):
            if self.file("generation_config.json"):
                return transformers.GenerationConfig.from_pretrained(self.name, **self.hub_options)
        return None

    def _shard(self, name: str) -> str:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"the index of {self.name} names {name!r}, which lies outside it")
        if not (path := self.file(name)):
            raise FileNotFoundError(f"{self.name} lacks {name}, which its index names")
        return path

    def file(self, name: str) -> str | None:
        """Return the local path of one of the checkpoint's files, fetched if need be, or None if there is none."""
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
