"""Parses `--preprocess`, and says in words what it does."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

from layerscope._base.errors import LayerscopeError

MAX_SIDE = 16_384
Size = tuple[int, int]
"""Height and width."""

_PRESETS = {
    "imagenet": "crop=0.875,size=224,mean=0.485/0.456/0.406,std=0.229/0.224/0.225",
    "yolo": "letterbox,size=640",
}
_FILTERS = ("nearest", "bilinear", "bicubic", "lanczos")
_EXAMPLE = (
    "Use imagenet, yolo, or steps such as resize=256,crop=224,mean=0.485/0.456/0.406,"
    "std=0.229/0.224/0.225,range=255,bgr,letterbox,bicubic"
)


@dataclass(frozen=True)
class Preprocess:
    """How an image becomes an array.

    `resize` is a size, or the length of the shorter side. `crop` is a size, or the share of the
    shorter side that is kept. `size` is used where the model does not fix one. Pixels run from 0
    to `range` before `mean` and `std`, which are in the order of the model's channels.
    """

    resize: int | Size | None = None
    crop: float | Size | None = None
    size: Size | None = None
    letterbox: bool = False
    filter: str = "bilinear"
    bgr: bool = False
    range: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @property
    def normalizes(self) -> bool:
        return any(self.mean) or set(self.std) != {1.0}

    def describe_values(self) -> str:
        text = f"pixels from 0 to {self.range:g}"
        mean, std = ("/".join(f"{value:g}" for value in values) for values in (self.mean, self.std))
        return f"{text}, then mean {mean} and std {std}" if self.normalizes else text


def parse_preprocess(spec: str) -> Preprocess:
    """Read steps and presets. A later step replaces an earlier one, as in `imagenet,bgr`."""
    if not isinstance(spec, str):
        raise LayerscopeError(f"preprocess= takes text. {_EXAMPLE}")
    steps = re.split(r"[,，]", spec.lower().replace(" ", ""))
    result = Preprocess()
    for step in [part for name in steps for part in _PRESETS.get(name, name).split(",") if part]:
        try:
            result = replace(result, **_parse_step(*step.partition("=")[::2]))
        except ValueError:
            raise LayerscopeError(f"Can't read '{step}' in --preprocess. {_EXAMPLE}") from None
    if max(result.mean) > result.range:
        raise LayerscopeError(
            f"The mean {max(result.mean):g} is above the brightest pixel, which is "
            f"{result.range:g}. Add range=255 to --preprocess, or divide mean and std by 255."
        )
    return result


def _parse_step(name: str, value: str) -> dict[str, Any]:
    if not value and name in _FILTERS:
        return {"filter": name}
    if not value and name in ("bgr", "rgb", "letterbox"):
        return {"bgr": False} if name == "rgb" else {name: True}
    if name in ("mean", "std", "range"):
        numbers = tuple(map(float, value.split("/")))
        allowed = all(math.isfinite(n) and (n > 0 or name == "mean") for n in numbers)
        if allowed and len(numbers) in ((1,) if name == "range" else (1, 3)):
            return {name: numbers[0] if name == "range" else numbers}
    elif name == "crop" and "." in value and 0.1 <= float(value) <= 1:
        return {name: float(value)}
    elif name in ("resize", "crop", "size"):
        sides = tuple(map(int, re.split("[x×]", value)))
        if len(sides) <= 2 and all(0 < side <= MAX_SIDE for side in sides):
            return {name: sides[0] if (name, len(sides)) == ("resize", 1) else (sides * 2)[:2]}
    raise ValueError(name)
