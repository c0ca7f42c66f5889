"""Builds torchvision and timm models by name, with the inputs that each was made for."""

import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from layerscope._base.errors import LayerscopeError, describe, require
from layerscope._readers.pytorch.state import preserved_globals, reseed
from layerscope._request import InputSpec, Source

_DETECTOR_SIDES = {"ssd300": 300, "320": 320}


def construct(make: Callable[[], nn.Module], name: str, *, weights: bool) -> nn.Module:
    """Call a constructor with a fixed seed. Use the meta device if `weights` is false."""
    if not weights:
        # Some constructors read the values that they compute, and so need a real device.
        with suppress(Exception), preserved_globals(), torch.device("meta"):
            return make().eval()
    try:
        with preserved_globals():
            reseed()
            return make().eval()
    except LayerscopeError:
        raise
    except OSError as error:
        raise LayerscopeError(
            f"Can't fetch {name}: {describe(error)}. Check the network, or give the weights "
            "with --checkpoint FILE."
        ) from error
    except Exception as error:
        raise LayerscopeError(
            f"Building {name} raised {describe(error)}. Check the values given with --arg."
        ) from error


def suggestions(name: str, known: Iterable[str]) -> str:
    """Return "Did you mean ...? ", or an empty text if no known name is close."""
    by_key = {other.lower(): other for other in known}
    key = name.lower().replace("-", "_")
    near = difflib.get_close_matches(key, by_key, 3, 0.7)
    near = near or sorted((other for other in by_key if key and key in other), key=len)[:3]
    return f"Did you mean {' or '.join(by_key[other] for other in near)}? " if near else ""


def build_torchvision(name: str, source: Source, *, weights: bool) -> nn.Module:
    models = require("torchvision", "torchvision").models
    try:
        builder = models.get_model_builder(name)
    except ValueError:
        raise LayerscopeError(
            f"torchvision has no model called {name}. {suggestions(name, models.list_models())}"
            "torchvision.models.list_models() has all the names."
        ) from None
    options: dict[str, object] = {"weights": "DEFAULT" if source.pretrained else None}
    parameters = inspect.signature(builder).parameters
    if "weights_backbone" in parameters:
        options["weights_backbone"] = None
    if source.pretrained:
        options["progress"] = False
    options.update(source.arg or {})
    # Detectors choose boxes by their scores, so they are never counted by shapes alone.
    weights = weights or ".detection." in builder.__module__ or options["weights"] is not None
    return construct(lambda: builder(**options), f"torchvision:{name}", weights=weights)


def torchvision_inputs(name: str, module: nn.Module) -> tuple[InputSpec, ...]:
    """Return inputs of the size at which torchvision evaluates the model's first weights."""
    models = require("torchvision", "torchvision").models
    family = models.get_model_builder(name).__module__.split(".")[2]
    if family == "detection":
        side = next((side for key, side in _DETECTOR_SIDES.items() if key in name), 800)
        return (InputSpec(items=(InputSpec((3, side, side)),)),)
    if family == "optical_flow":
        return (InputSpec((1, 3, 520, 960)),) * 2
    preset = next(iter(models.get_model_weights(name))).transforms.keywords
    size = getattr(module, "image_size", None) or preset.get("crop_size") or preset["resize_size"]
    sides = (size, size) if isinstance(size, int) else tuple(size)
    frames = (16,) if family == "video" else ()
    return (InputSpec((1, 3, *frames, *sides)),)


def build_timm(name: str, source: Source, *, weights: bool) -> nn.Module:
    library = require("timm", "timm")
    if ":" not in name and not library.is_model(name):
        raise LayerscopeError(
            f"timm has no model called {name}. {suggestions(name, library.list_models())}"
            "timm.list_models() has all the names."
        )
    options = {"pretrained": source.pretrained, **(source.arg or {})}
    weights = weights or bool(options["pretrained"])
    return construct(lambda: library.create_model(name, **options), f"timm:{name}", weights=weights)


def timm_inputs(module: nn.Module, arguments: Mapping[str, Any]) -> tuple[InputSpec, ...]:
    channels, *sides = module.pretrained_cfg.get("input_size", (3, 224, 224))
    size = arguments.get("img_size") or sides
    sides = (size, size) if isinstance(size, int) else size
    return (InputSpec((1, arguments.get("in_chans", channels), *sides)),)


def is_predictor(model: object) -> bool:
    """Recognise a wrapper such as ultralytics' YOLO, which has `predict` and no `forward`."""
    cls = type(model)
    has_no_forward = getattr(cls, "forward", None) is nn.Module.forward
    return has_no_forward and hasattr(cls, "predict") and hasattr(model, "model")


def network_of(predictor: nn.Module) -> nn.Module:
    if not isinstance(predictor.model, nn.Module):
        raise LayerscopeError(
            f"This {type(predictor).__name__} runs {predictor.model}, and not a PyTorch module. "
            "Give that file itself."
        )
    return predictor.model


def is_ultralytics(module: nn.Module) -> bool:
    return any(cls.__module__ == "ultralytics.nn.tasks" for cls in type(module).__mro__)


def ultralytics_inputs(module: nn.Module) -> tuple[InputSpec, ...]:
    """Return an image of the size that the model was trained at, or else ultralytics' default."""
    settings = getattr(module, "args", {})
    size = (settings if isinstance(settings, dict) else vars(settings)).get("imgsz", 640)
    sides = (size, size) if isinstance(size, int) else tuple(size)
    return (InputSpec((1, module.yaml.get("channels", 3), *sides)),)
