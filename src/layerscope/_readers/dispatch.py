"""Finds the reader for a model, and calls it."""

import importlib
import os
import re
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from layerscope._base import progress
from layerscope._base.errors import LayerscopeError, require
from layerscope._readers import factory
from layerscope._readers.formats import FORMATS, file_format, object_format
from layerscope._records import Graph
from layerscope._request import Array, Loaded, Port, Source

ZOOS = {"torchvision": "torchvision", "timm": "timm", "hf": "transformers"}
"""The prefix of each zoo, which is also its extra, and its package."""

_CODE = re.compile(r"(?P<module>.+\.py|[A-Za-z_][\w.]*):(?P<name>[^\W\d][\w.]*)")


def load(source: Source, *, run: bool) -> Loaded:
    """Open or build the model. Unless it is to be `run`, its weights may be left without values."""
    if not isinstance(source.model, str | os.PathLike):
        return _load_as(object_format(source.model), source, run)
    text = os.fspath(source.model)
    progress.step(f"Loading {text}")
    path = Path(os.path.expanduser(text))
    if os.path.isdir(path):
        return _load_folder(source, path, run)
    if not os.path.exists(path):
        if (zoo := text.partition(":")[0]) in ZOOS and ":" in text:
            require("torch", zoo)  # the zoo's extra, as torch's own would not be enough
            return _load_as("torch", source, run)
        if code := _CODE.fullmatch(text):
            built = factory.build(source, code["module"], code["name"])
            loaded = _load_as(object_format(built.model), built, run)
            return replace(loaded, name=text, source=source, random_weights=not source.checkpoint)
        for program in (f"{path}.json", f"{path}.pdmodel"):  # Paddle names a model by a prefix
            if os.path.isfile(program) and os.path.isfile(f"{path}.pdiparams"):
                return load(replace(source, model=program), run=run)
        if re.fullmatch(r"[\w-]+", text):
            raise LayerscopeError(
                f"The model {text} does not exist. Give a file, net.py:Name, or a name with its "
                f"zoo: torchvision:{text}, timm:{text} or hf:{text}."
            )
    return _load_as(file_format(path), replace(source, model=path), run)


def _load_folder(source: Source, folder: Path, run: bool) -> Loaded:
    programs = [path for path in folder.glob("*.json") if path.with_suffix(".pdiparams").exists()]
    programs = programs or [*folder.glob("*.pdmodel"), *folder.glob("__model__")]
    if len(programs) == 1:
        return load(replace(source, model=programs[0]), run=run)
    if (folder / "config.json").is_file():
        require("torch", "hf")
        return replace(_load_as("torch", replace(source, model=f"hf:{folder}"), run), source=source)
    raise LayerscopeError(
        f"The folder {folder} holds neither a config.json nor one Paddle inference model. "
        "Name the model file itself."
    )


def _load_as(format_name: str, source: Source, run: bool) -> Loaded:
    known = FORMATS[format_name]
    if not known.takes_weights:
        for flag in ("arg", "checkpoint", "pretrained", "class_"):
            if getattr(source, flag):
                raise LayerscopeError(
                    f"--{flag.rstrip('_')} is for models that are built from code, and this is "
                    f"{known.title}. Leave it out."
                )
    if known.reader is None:
        return Loaded(source.model.name, format_name, source, path=source.model)
    loaded: Loaded = _reader(known.reader).load(source, format_name, run=run)
    return loaded


def is_code(model: object) -> bool:
    """Whether loading this MODEL runs the user's own code."""
    if not isinstance(model, str) or os.path.exists(model):
        return False
    return bool(_CODE.fullmatch(model)) and model.partition(":")[0] not in ZOOS


def can_read(loaded: Loaded) -> bool:
    return FORMATS[loaded.format].reader is not None


def read(loaded: Loaded, *, train: bool = False, values: bool = False) -> Graph:
    """`train` adds the backward pass; `values` adds statistics to each weight."""
    if train and FORMATS[loaded.format].reader not in ("pytorch", "paddle"):
        raise LayerscopeError(
            f"--train needs a model that can run backward, and {FORMATS[loaded.format].title} "
            "holds the forward pass only. Give the PyTorch model, or leave out --train."
        )
    progress.step(f"Counting {loaded.name}")
    graph: Graph = _reader_of(loaded).read(loaded, train=train, values=values)
    return replace(graph, name=loaded.name, notes=tuple(dict.fromkeys(loaded.notes + graph.notes)))


def feeds(loaded: Loaded) -> dict[str, Array]:
    """The model's inputs as arrays, the same on every call."""
    arrays: dict[str, Array] = _reader_of(loaded).feeds(loaded)
    return arrays


def declared_ports(loaded: Loaded) -> list[Port] | None:
    """Return the inputs that a file declares, or None for a module or a file with no reader."""
    if loaded.module is not None or not can_read(loaded):
        return None
    list_ports = getattr(_reader_of(loaded), "input_ports", None)
    return list_ports(loaded) if list_ports else None


def _reader_of(loaded: Loaded) -> ModuleType:
    known = FORMATS[loaded.format]
    if known.reader is None:
        raise LayerscopeError(
            f"{loaded.name} is {known.title}, which can be timed but not counted. Use "
            "layerscope bench on it, or give the model that it was converted from."
        )
    return _reader(known.reader)


def _reader(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}")
