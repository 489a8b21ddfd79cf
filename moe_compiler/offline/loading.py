"""Turn the command's MODEL argument into a module. No weights are downloaded."""

from __future__ import annotations

import importlib
import re
import runpy
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..api import ExampleInputs
from ..checkpoints.classes import blank_model, own_class
from ..checkpoints.schemes import Scheme
from ..checkpoints.source import Checkpoint, read_json
from ..lowering.capture.fake import map_leaves

PIPELINE_INDEX = "model_index.json"  # lists the parts of a diffusers pipeline


class BadModel(Exception):
    """An error in the command's input. The command prints only its message, with no traceback."""


@dataclass
class Loaded:
    """A model that the command has loaded. `is_graph` says that it is an exported program."""

    model: nn.Module
    example_inputs: ExampleInputs = None
    is_graph: bool = False
    scheme: Scheme | None = None  # how its config says that it is quantised


def load(name: str, dtype: torch.dtype | None, trust_remote_code: bool) -> Loaded:
    """Load the model that the command's MODEL argument names: a factory, an exported program or a library's config.

    Any failure is raised as `BadModel`.
    """
    path, (source, _, factory) = Path(name), name.rpartition(":")
    try:
        if source and factory.isidentifier() and not path.exists():
            return _from_factory(source, factory, dtype)
        if path.suffix == ".py":
            raise BadModel(f"name the function that builds the model, as in {name}:build")
        is_hub_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and path.suffix not in (".json", ".pt2")
        if not path.exists() and (not is_hub_id or (len(path.parts) > 1 and path.parent.is_dir())):
            raise BadModel(f"{name}: no such file or folder")
        if path.suffix == ".pt2":
            return _from_export(path, dtype)
        return _from_diffusers(path, dtype) or _from_config(name, dtype, trust_remote_code)
    except BadModel:
        raise
    except Exception as error:  # the user's code or a library's: either way the cause is the model
        raise BadModel(f"cannot load {name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}") from error


def _from_factory(source: str, factory: str, dtype: torch.dtype | None) -> Loaded:
    if source.endswith(".py") and not Path(source).is_file():
        raise BadModel(f"{source}: no such file")
    sys.path.insert(0, str(Path(source).parent.resolve()) if source.endswith(".py") else str(Path.cwd()))
    names = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    if not callable(names.get(factory)):
        raise BadModel(f"{source} has no function or class named {factory}")
    torch.manual_seed(0)
    made = names[factory]()
    model, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module):
        raise BadModel(f"{factory}() returned a {type(made).__name__}; expected a module, or (module, example_inputs)")
    if dtype:
        model = model.to(dtype)
        inputs = map_leaves(inputs, torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t)
    return Loaded(model.eval(), inputs)


def _from_export(path: Path, dtype: torch.dtype | None) -> Loaded:
    if dtype:
        raise BadModel("--dtype cannot change an exported program; export the model in that dtype")
    if not zipfile.is_zipfile(path):
        raise BadModel(f"{path} is not a program saved by torch.export.save")
    program = torch.export.load(path)
    if program.example_inputs is None:
        raise BadModel(f"{path} was saved without example inputs")
    args, kwargs = program.example_inputs
    return Loaded(program.module(), (*args, *kwargs.values()), is_graph=True)


def _from_diffusers(path: Path, dtype: torch.dtype | None) -> Loaded | None:
    """Build a diffusers model, or all the models of a pipeline, on the meta device. Return None for any other path."""
    index = path / PIPELINE_INDEX if path.is_dir() else path
    if index.name == PIPELINE_INDEX and index.is_file():
        return Loaded(_pipeline(index, dtype))
    settings = _read_config(path) if path.is_file() or (path / "config.json").is_file() else {}
    if "_class_name" not in settings or "_diffusers_version" not in settings:
        return None
    if "quantization_config" in settings:
        raise BadModel(f"{path}: diffusers' quantised checkpoints are not read; name the 16-bit model")
    cls = getattr(_diffusers(), str(settings["_class_name"]), None)
    if not (isinstance(cls, type) and issubclass(cls, _diffusers().ModelMixin)):
        version = _diffusers().__version__
        raise BadModel(f"{path}: diffusers {version} has no model named {settings['_class_name']!r}")
    with torch.device("meta"):
        model = cls.from_config(settings)  # type: ignore[attr-defined]
    return Loaded(nn.Module.to(model, dtype or torch.bfloat16).eval())  # diffusers' own `to` warns of any cast


def _pipeline(index: Path, dtype: torch.dtype | None) -> nn.Module:
    """Return a module whose children are those of a diffusers pipeline's models that have a folder with a config.

    It is named as the pipeline is. No code from the folder runs.
    """
    settings = _read_config(index)
    model = type(str(settings.get("_class_name", "Pipeline")), (nn.Module,), {})()
    folders = {folder.name: folder for folder in index.parent.iterdir() if (folder / "config.json").is_file()}
    for name, entry in settings.items():
        if name in folders and isinstance(entry, list) and entry and entry[0] is not None:
            loaded = _from_diffusers(folders[name], dtype)
            if not loaded and entry[0] == "transformers":
                loaded = _from_config(str(folders[name]), dtype, trust_remote_code=False)
            if loaded:
                model.add_module(name, loaded.model)
    if not list(model.children()):
        raise BadModel(
            f"{index.parent}: none of the models that {PIPELINE_INDEX} lists has a folder with a config.json"
        )
    return model


def _diffusers() -> Any:
    try:
        diffusers = importlib.import_module("diffusers")
    except ImportError:
        raise BadModel("this is a diffusers model, which needs diffusers: install it") from None
    diffusers.logging.set_verbosity_error()
    return diffusers


def _from_config(name: str, dtype: torch.dtype | None, trust_remote_code: bool) -> Loaded:
    try:
        import transformers
    except ImportError:
        raise BadModel('Hugging Face models need transformers: install it, or the extra ".[transformers]"') from None
    transformers.logging.set_verbosity_error()
    path = Path(name)
    settings = _read_config(path) if path.exists() else transformers.PretrainedConfig.get_config_dict(name)[0]
    kind = settings.get("model_type")
    is_remote = not (isinstance(kind, str) and kind in transformers.CONFIG_MAPPING)
    if is_remote and not (trust_remote_code and "auto_map" in settings):
        hint = (
            "it needs the model's own code: pass --trust-remote-code"
            if "auto_map" in settings
            else "upgrade it, or check the config"
        )
        raise BadModel(f"{name}: transformers {transformers.__version__} does not know the model_type {kind!r}; {hint}")
    if is_remote:
        config = transformers.AutoConfig.from_pretrained(
            path.parent if path.is_file() else name, trust_remote_code=True
        )
    else:
        config = transformers.CONFIG_MAPPING[kind].from_dict(settings)
    stated = getattr(config, "dtype", None)
    options = {
        "dtype": dtype or (stated if isinstance(stated, torch.dtype) else torch.bfloat16),
        "trust_remote_code": is_remote,
    }
    try:
        scheme = Checkpoint(str(path.parent) if path.is_file() else name, {}).scheme(config)
    except ValueError as error:
        raise BadModel(f"{name}: {error}") from None
    cls = own_class(config) or transformers.AutoModel  # the blocks are the same without a head
    return Loaded(blank_model(cls, config, **options), scheme=scheme)


def _read_config(path: Path) -> dict[str, Any]:
    file = path / "config.json" if path.is_dir() else path
    if not file.is_file():
        raise BadModel(f"{path} has no config.json")
    try:
        return read_json(file)
    except ValueError as error:
        raise BadModel(str(error)) from None
