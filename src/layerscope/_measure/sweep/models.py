"""Expands patterns and list files into model names."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from layerscope._base.errors import LayerscopeError, require
from layerscope._base.files import PathLike, read_text

MAX_LIST_BYTES = 10**7
_TORCHVISION_FAMILIES = ("detection", "segmentation", "video", "optical_flow", "quantization")


def expand_model_names(given: Iterable[PathLike]) -> list[str]:
    """Return each model's name once, in order. A pattern that matches nothing is an error."""
    names: list[str] = []
    for text in _expand_lists(given):
        is_pattern = any(sign in text for sign in "*?[") and not os.path.exists(text)
        matches = _expand_pattern(text) if is_pattern else [text]
        if not matches:
            raise LayerscopeError(f"No model matches {text}. Check the pattern and the folder.")
        names += matches
    if not names:
        raise LayerscopeError(
            "There is no model to sweep. Give names or a pattern, such as 'torchvision:resnet*'."
        )
    return list(dict.fromkeys(names))


def _expand_lists(given: Iterable[PathLike]) -> Iterator[str]:
    for model in given:
        if not isinstance(model, str | os.PathLike):
            raise LayerscopeError(
                "sweep runs each model in another process, so it takes names and paths, not "
                "objects. Name the model as net.py:Name, or call summary or bench on it."
            )
        text = os.fspath(model)
        if text.startswith("@") and not os.path.exists(text):
            yield from _read_list(text[1:])
        else:
            yield text


def _read_list(path: str) -> list[str]:
    """Read a name from each line. It may be in quotes, and a comment may follow it."""
    lines = map(str.strip, read_text(path, "model list", max_bytes=MAX_LIST_BYTES).splitlines())
    return [_parse_line(line) for line in lines if line and not line.startswith("#")]


def _parse_line(line: str) -> str:
    if os.path.exists(line):
        return line
    quoted = re.fullmatch(r"""["'“‘](.+?)["'”’]\s*,?\s*(?:#.*)?""", line)
    return quoted[1] if quoted else re.sub(r"\s+#.*", "", line)


def _expand_pattern(pattern: str) -> list[str]:
    zoo, _, name = pattern.partition(":")
    if zoo == "torchvision":
        return [f"{zoo}:{found}" for found in _torchvision_names(name)]
    if zoo == "timm":
        return [f"{zoo}:{found}" for found in require("timm", "timm").list_models(name)]
    if zoo == "hf":
        raise LayerscopeError(f"{pattern} would search the hub. Name each hf: model in full.")
    stem, colon, factory = pattern.rpartition(".py:")
    paths = glob.glob(os.path.expanduser(f"{stem}.py" if colon else pattern), recursive=True)
    return [f"{path}:{factory}" if colon else path for path in sorted(paths)]


def _torchvision_names(pattern: str) -> list[str]:
    """List the models that match. A family may come first, as in detection/ssd*."""
    models = require("torchvision", "torchvision").models
    family, _, name = pattern.rpartition("/")
    families = {"": None, "classification": models}
    families |= {key: getattr(models, key) for key in _TORCHVISION_FAMILIES}
    if family not in families:
        raise LayerscopeError(
            f"torchvision has no family {family}. Use {', '.join(filter(None, families))}."
        )
    return [found for found in models.list_models(families[family]) if fnmatchcase(found, name)]
