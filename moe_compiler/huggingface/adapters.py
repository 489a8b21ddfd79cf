"""Loads a PEFT adapter's folder as transformers does: first its base model, and then the adapter into that."""

from __future__ import annotations

import copy
import importlib.util
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers

from ..checkpoints.classes import auto_class, blank_model, named_class, own_class
from ..checkpoints.files import entries_of
from ..checkpoints.source import Checkpoint, read_json

_HEADS = {  # by PEFT's `task_type`
    "SEQ_CLS": "SequenceClassification",
    "TOKEN_CLS": "TokenClassification",
    "QUESTION_ANS": "QuestionAnswering",
}


@dataclass(frozen=True)
class Adapter:
    """Stands for a saved PEFT adapter, with the checkpoint of its base model."""

    source: Checkpoint
    base: Checkpoint
    name: str
    settings: dict[str, Any]  # its `adapter_config.json`

    def base_class(self, config: Any) -> Any:
        """Return the class that the adapter was trained on, or None to use the base checkpoint's own class."""
        name = (self.settings.get("auto_mapping") or {}).get("base_model_class")
        if name and (cls := named_class(str(name), config)):
            return cls
        if (task := self.settings.get("task_type")) in _HEADS:
            return auto_class((_HEADS[task],), config)
        # PEFT records no class beside a task, and these classes give one layer different paths.
        others = []
        if task == "FEATURE_EXTRACTION":
            others = [transformers.AutoModel]
        elif config.get_text_config() is not config and (causal := auto_class(("CausalLM",), config)):
            others = [causal]
        if not others or (own := own_class(config)) is None:
            return next(iter(others), None)
        return others[0] if self._matches(others[0], config) > self._matches(own, config) else None

    def _matches(self, cls: Any, config: Any) -> int:
        """Count the adapter's tensors whose paths begin like those of a class's modules."""
        blank = blank_model(cls, copy.deepcopy(config), trust_remote_code=self.base.trust_remote_code)
        paths = {path for path, _ in blank.named_modules()}
        return sum(".".join(key.removeprefix("base_model.model.").split(".")[:3]) in paths for key in self._keys())

    def _keys(self) -> list[str]:
        for suffix in ("safetensors", "bin"):
            if path := self.source.file(f"adapter_model.{suffix}"):
                return list(entries_of([path], are_pickles=suffix == "bin"))
        raise FileNotFoundError(f"{self.source.name} has no adapter_model.safetensors or adapter_model.bin")

    def load_into(self, model: Any) -> None:
        """Add the adapter to its base model. Raises `ValueError` unless its tensors are those that the model takes."""
        if self.name in getattr(model, "peft_config", ()):  # transformers has found it beside a 16-bit model
            return
        info = model.load_adapter(self.source.name, self.name, adapter_kwargs=dict(self.source.hub_options))
        if keys := [*info.unexpected_keys, *info.missing_keys]:
            raise ValueError(
                f"the adapter in {self.source.name} does not fit {type(model).__name__}, at {min(keys)}: "
                "pass the class that it was trained on as `auto_class`"
            )


def find_adapter(source: Checkpoint, name: str, hub_options: dict[str, Any] | None) -> Adapter | None:
    """Return the adapter that a folder or a Hub repository holds, or None if it holds none.

    `name` is what the model is to call it. `hub_options` are for the adapter's files alone.
    """
    own = replace(source, hub_options=source.hub_options | (hub_options or {}))
    if not (path := own.file("adapter_config.json")):
        return None
    if importlib.util.find_spec("peft") is None:
        raise ImportError(f"{source.name} holds an adapter, which needs peft: install it")
    settings = read_json(Path(path))
    if Path(source.name).is_dir() and source.file("config.json"):  # the base model lies beside it
        return Adapter(own, source, name, settings)
    if not (base := settings.get("base_model_name_or_path")) or not isinstance(base, str):
        raise ValueError(f"{path} names no base_model_name_or_path")
    shared = {key: value for key, value in source.hub_options.items() if key not in ("revision", "subfolder")}
    shared |= {"revision": settings["revision"]} if settings.get("revision") else {}
    return Adapter(own, replace(source, name=base, hub_options=shared), name, settings)
