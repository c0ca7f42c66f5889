"""Expands patterns and list files into model names."""

import glob
import os
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from layerscope._base.errors import LayerscopeError, require
from layerscope._base.files import check_input_file

MAX_LIST_BYTES = 10**7
_TORCHVISION_FAMILIES = ("detection", "segmentation", "video", "optical_flow", "quantization")


def expand_model_names(given: Iterable[Any]) -> list[str]:
    """Each model once, in the order given. A pattern that matches nothing is refused."""
    names: list[str] = []
    for text in _entries(given):
        is_pattern = any(sign in text for sign in "*?[") and not os.path.exists(text)
        matches = _matches(text) if is_pattern else [text]
        if not matches:
            raise LayerscopeError(f"No model matches {text}. Check the pattern and the folder.")
        names += matches
    if not names:
        raise LayerscopeError(
            "There is no model to sweep. Give names or a pattern, such as 'torchvision:resnet*'."
        )
    return list(dict.fromkeys(names))


def _entries(given: Iterable[Any]) -> Iterator[str]:
    for model in given:
        if not isinstance(model, str | os.PathLike):
            raise LayerscopeError(
                "sweep runs each model in another process, so it takes names and paths, not "
                "objects. Name the model as net.py:Name, or call summary or bench on it."
            )
        text = os.fspath(model)
        if text.startswith("@") and not os.path.exists(text):
            yield from _listed(text[1:])
        else:
            yield text


def _listed(path: str) -> list[str]:
    content = check_input_file(path, "model list", max_bytes=MAX_LIST_BYTES).read_bytes()
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    lines = map(str.strip, content.decode(encoding, errors="replace").splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def _matches(pattern: str) -> list[str]:
    zoo, _, name = pattern.partition(":")
    if zoo == "torchvision":
        return [f"{zoo}:{found}" for found in _torchvision_names(name)]
    if zoo == "timm":
        return [f"{zoo}:{found}" for found in require("timm", "timm").list_models(name)]
    if zoo == "hf":
        raise LayerscopeError(f"{pattern} would search the hub. Name each hf: model in full.")
    place, colon, factory = pattern.rpartition(".py:")
    paths = glob.glob(os.path.expanduser(f"{place}.py" if colon else pattern), recursive=True)
    return [f"{path}:{factory}" if colon else path for path in sorted(paths)]


def _torchvision_names(pattern: str) -> list[str]:
    """A family may come first: classification/*, detection/ssd*."""
    models = require("torchvision", "torchvision").models
    family, _, name = pattern.rpartition("/")
    families = {"": None, "classification": models}
    families |= {one: getattr(models, one) for one in _TORCHVISION_FAMILIES}
    if family not in families:
        raise LayerscopeError(
            f"torchvision has no family {family}. Use {', '.join(filter(None, families))}."
        )
    return [found for found in models.list_models(families[family]) if fnmatchcase(found, name)]
