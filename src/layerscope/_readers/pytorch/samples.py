"""What a PyTorch model needs of a sample, and the preprocessing that a zoo model brings with it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from layerscope._base.errors import require
from layerscope._readers.processors import load_processor
from layerscope._readers.pytorch import calls, hub
from layerscope._readers.pytorch.calls import ModelCall
from layerscope._request import Feeds, Loaded
from layerscope._request.data.layout import InputLayout, Presets


def describe_inputs(loaded: Loaded) -> InputLayout:
    call = ModelCall(loaded.args, loaded.kwargs)
    tensors = dict(calls.named_inputs(loaded.module, call))
    signature = calls.signature(loaded.module)
    given = {*signature.positional[: len(call.args)], *call.kwargs}
    missing = [name for name in signature.required if name not in given]
    layout = InputLayout.of_call(tensors, loaded.source, missing)
    return replace(layout, parameters=signature.positional, presets=_find_presets(loaded))


def use_sample(loaded: Loaded, sample: Feeds) -> Loaded:
    """Put a sample into the call, and into the source from which a child builds the model."""
    args, kwargs = calls.with_sample(loaded.module, ModelCall(loaded.args, loaded.kwargs), sample)
    source = replace(loaded.source, sample={**(loaded.source.sample or {}), **sample})
    return replace(loaded, args=args, kwargs=kwargs, source=source, notes=())


def _find_presets(loaded: Loaded) -> Presets:
    module, model = loaded.module, loaded.source.model
    if hub.is_transformer(module):
        return _hf_presets(module, loaded.source.trust)
    if isinstance(getattr(module, "pretrained_cfg", None), dict):
        return _timm_presets(module)
    if isinstance(model, str) and model.startswith("torchvision:"):
        return _torchvision_presets(model.partition(":")[2], loaded)
    return Presets()


def _steps(geometry: str, filter: str, mean: Sequence[float], std: Sequence[float]) -> str:
    values = ("/".join(map(str, numbers)) for numbers in (mean, std))
    return "{},{},mean={},std={}".format(geometry, filter, *values)


def _timm_presets(module: Any) -> Presets:
    data = require("timm.data", "timm")
    config = data.resolve_model_data_config(module)
    fraction = min(config["crop_pct"] or 0.875, 1.0)
    geometry = f"crop={float(fraction)}"
    if config["crop_mode"] == "squash":
        height, width = config["input_size"][1:]
        resize = f"{math.floor(height / fraction)}x{math.floor(width / fraction)}"
        geometry = f"resize={resize},crop={height}x{width}"
    steps = _steps(geometry, config["interpolation"], config["mean"], config["std"])
    names = getattr(module, "pretrained_cfg", {}).get("label_names") or ()
    if not names and (subset := data.infer_imagenet_subset(module)):
        info = data.ImageNetInfo(subset)
        describe_class = partial(info.label_name_to_description, detailed=True)
        synsets = info.label_names()
        names = [f"{name} {describe_class(name).partition(':')[0]}" for name in synsets]
    return Presets(steps, class_names=list(names))


def _torchvision_presets(name: str, loaded: Loaded) -> Presets:
    """Use the preprocessing of the weights that were loaded, or else of the first published."""
    all_weights = require("torchvision", "torchvision").models.get_model_weights(name)
    chosen = (loaded.source.arg or {}).get("weights") or (loaded.source.pretrained and "DEFAULT")
    weights = all_weights.verify(chosen) if chosen else next(iter(all_weights))
    transform = weights.transforms()
    names = weights.meta.get("categories", ()) if chosen else ()
    if not hasattr(transform, "mean"):  # a detector normalises its images itself
        return Presets(class_names=names)
    geometry = "rgb"
    if hasattr(transform, "crop_size"):
        # Half a pixel more, so that rounding down gives the published size.
        geometry = f"crop={min(transform.crop_size[0] / (transform.resize_size[0] + 0.5), 1.0)}"
    steps = _steps(geometry, transform.interpolation.value, transform.mean, transform.std)
    return Presets(steps, class_names=names)


def _hf_presets(module: Any, trust: bool) -> Presets:
    config = module.config
    labels = getattr(config, "id2label", None) or {}
    names = [str(labels[number]) for number in sorted(labels)]
    is_named = names != [f"LABEL_{number}" for number in range(len(names))]
    location = str(config.name_or_path)
    processor = partial(load_processor, location, module.main_input_name, trust)
    return Presets(
        None, location or None, names if is_named else (), processor if location else None
    )
