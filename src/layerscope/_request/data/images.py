"""Turns an image into a model's input."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from layerscope._base import units
from layerscope._base.errors import LayerscopeError, describe
from layerscope._request.data.layout import InputLayout
from layerscope._request.inputs import Array
from layerscope._request.ports import Dim
from layerscope._request.preprocess import Preprocess, Size, parse_preprocess

MAX_PIXELS = 100_000_000
_LETTERBOX_GREY = 114  # as YOLO models are trained with
_CHANNELS = (3, 1)


def read_image(content: object, origin: str) -> Image.Image:
    """Decode an image and turn it upright. Transparency is ignored, as in most training code."""
    try:
        with warnings.catch_warnings(action="ignore"):
            if isinstance(content, Image.Image):
                return _to_rgb(content.copy())
            assert isinstance(content, Path)
            with Image.open(content) as image:
                return _to_rgb(image)
    except Image.DecompressionBombError:
        raise LayerscopeError(
            f"The image {origin} has more than {MAX_PIXELS:,} pixels. Make it smaller or remove it."
        ) from None
    except Exception as error:  # Pillow's decoders raise errors of many types
        raise LayerscopeError(
            f"Can't read the image {origin}, which may be damaged ({describe(error, 120)}). "
            "Replace it or remove it."
        ) from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):  # convert() would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")


def _has_channels_last(dims: tuple[Dim, ...]) -> bool:
    return len(dims) > 2 and dims[-1] in _CHANNELS and dims[-3] not in _CHANNELS


def _is_image(dims: tuple[Dim, ...]) -> bool:
    if len(dims) not in (3, 4):
        return False
    return dims[-1] in _CHANNELS or dims[-3] in _CHANNELS or isinstance(dims[-3], str)


class ImageEncoder:
    """The size, the channels and their position come from the model, and the rest from `spec`."""

    def __init__(self, layout: InputLayout, spec: str | None) -> None:
        self._steps = parse_preprocess(spec or layout.presets.preprocess or "")
        self._port = layout.find_port("images", _is_image)
        dims = layout.dims(self._port) or (1, 3, "?", "?")
        self._last, self._batched = _has_channels_last(dims), len(dims) == 4
        self._grey = dims[-1 if self._last else -3] == 1
        sides = slice(-3, -1) if self._last else slice(-2, None)
        self._height, self._width = self._choose_size(dims[sides], (self._port.dims or ())[sides])
        self._integer = "int" in (self._port.dtype or "")
        self._check_values()
        self._origin = (
            "" if spec else ", as the model was trained" * bool(layout.presets.preprocess)
        )

    def _choose_size(
        self, wanted: tuple[Dim, ...], declared: tuple[Dim, ...]
    ) -> tuple[int | None, int | None]:
        steps = self._steps
        if own := next((s for s in (steps.crop, steps.resize) if isinstance(s, tuple)), None):
            if any(isinstance(d, int) and d != n for d, n in zip(declared, own, strict=False)):
                raise LayerscopeError(
                    f"--preprocess makes images of {units.shape(own)}, but the model's input is "
                    f"{self._port}. Change resize and crop, or leave them out."
                )
            return own
        height, width = (dim if isinstance(dim, int) else None for dim in wanted)
        return (height, width) if height or width else steps.size or (None, None)

    def _check_values(self) -> None:
        steps, port = self._steps, self._port
        if self._grey and max(len(steps.mean), len(steps.std)) > 1:
            raise LayerscopeError(
                f"The model's input {port} takes grey images, so mean and std in --preprocess "
                "take one value each."
            )
        if self._integer and steps.normalizes and not port.quantization:
            raise LayerscopeError(
                f"The model's input {port.name} is {port.dtype}, and takes the pixels as they are. "
                "Leave mean and std out of --preprocess."
            )

    def describe(self) -> str:
        steps, size = self._steps, f"{self._height or 'H'}x{self._width or 'W'}"
        resize = self._resize_before_crop()
        shown = units.shape(resize) if isinstance(resize, tuple) else f"a shorter side of {resize}"
        if not (self._height or self._width):
            geometry = f"resized to {shown}" if steps.resize else "kept at their size"
        elif steps.letterbox:
            geometry = f"fitted into {size} with grey borders"
        elif steps.crop or isinstance(steps.resize, int):
            first = f"resized to {shown} ({steps.filter}) and " if resize else ""
            geometry = f"{first}cropped to {size}"
        else:
            geometry = f"resized to {size} ({steps.filter})"
        colours = "grey" if self._grey else "BGR" if steps.bgr else "RGB"
        raw = self._integer and not steps.normalizes
        values = f"{self._port.dtype} pixels" if raw else steps.describe_values()
        order = "N" * self._batched + ("HWC" if self._last else "CHW")
        return f"Images were {geometry}: {colours}, {order}, {values}{self._origin}."

    def __call__(self, content: object, origin: str) -> dict[str, Array]:
        image = self._fit(read_image(content, origin))
        pixels = np.asarray(image.convert("L"))[..., None] if self._grey else np.asarray(image)
        pixels = pixels[..., ::-1] if self._steps.bgr else pixels
        array = self._scale(np.ascontiguousarray(pixels.transpose(2, 0, 1)))
        array = array.transpose(1, 2, 0) if self._last else array
        return {self._port.name: array[None] if self._batched else array}

    def _resize_before_crop(self) -> int | Size | None:
        steps = self._steps
        if steps.resize or not isinstance(steps.crop, float):
            return steps.resize
        return int(max(self._height or 1, self._width or 1) / steps.crop)

    def _fit(self, image: Image.Image) -> Image.Image:
        steps, height, width = self._steps, self._height, self._width
        resample = Image.Resampling[steps.filter.upper()]
        if not (height or width):
            return _resize(image, steps.resize, resample)
        height = height or max(1, round((width or 1) * image.height / image.width))
        width = width or max(1, round(height * image.width / image.height))
        if steps.letterbox:
            return ImageOps.pad(image, (width, height), resample, (_LETTERBOX_GREY,) * 3)
        if not (steps.crop or isinstance(steps.resize, int)):
            return _resize(image, (height, width), resample)
        image = _resize(image, self._resize_before_crop(), resample)
        left, top = round((image.width - width) / 2), round((image.height - height) / 2)
        return image.crop((left, top, left + width, top + height))

    def _scale(self, pixels: Array) -> Array:
        """Convert channels-first bytes to the values that the model takes."""
        steps, port = self._steps, self._port
        if self._integer and not steps.normalizes:
            return (pixels ^ 128).view(np.int8) if port.dtype == "int8" else pixels
        values = _normalize(pixels, steps)
        if not (self._integer and port.quantization):
            return values
        scale, zero_point = port.quantization
        limits = np.iinfo(str(port.dtype))
        quantized: Array = np.rint(values / scale + zero_point).clip(limits.min, limits.max)
        return quantized


def _normalize(pixels: Array, steps: Preprocess) -> Array:
    values = pixels.astype(np.float32)
    values /= np.float32(255 / steps.range)
    if steps.normalizes:
        values -= np.array(steps.mean, np.float32)[:, None, None]
        values /= np.array(steps.std, np.float32)[:, None, None]
    return values


def _resize(image: Image.Image, size: int | Size | None, resample: Image.Resampling) -> Image.Image:
    """Resize to a height and width, or to a shorter side, with torchvision's rounding."""
    if isinstance(size, int):
        shorter = min(image.size)
        size = size * image.height // shorter, size * image.width // shorter
    if size and size[0] * size[1] > MAX_PIXELS:
        raise LayerscopeError("It is too long and narrow to be resized. Remove it.")
    return (
        image
        if size in (None, image.size[::-1]) or not size
        else image.resize(size[::-1], resample)
    )
