"""Builds a Hugging Face model from its config, with inputs that suit it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from layerscope._base.errors import LayerscopeError, describe, require
from layerscope._readers.pytorch import calls, zoos
from layerscope._readers.pytorch.pickles import TRUST, StateDict
from layerscope._records import Graph
from layerscope._request import InputSpec, Source, make_array
from layerscope._request.inputs import dtype_name

if TYPE_CHECKING:
    from transformers import PretrainedConfig as Config

_Values = Mapping[str, object]
_TOKENS = 128
_SAMPLES = 16_000
_MEDIA = ("pixel_values", "input_features")
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")


def build(name: str, source: Source, *, weights: bool) -> nn.Module:
    library = require("transformers", "hf")
    name = os.path.expanduser(name)
    config, stored = _read_config(library, name, source)
    cls = _model_class(library, name, config, source)
    is_auto = not issubclass(cls, nn.Module)

    def make() -> nn.Module:
        torch.set_default_dtype(config.dtype)
        model = cls.from_config(config, trust_remote_code=source.trust) if is_auto else cls(config)
        if {**stored, **(source.arg or {})}.get("tie_word_embeddings") is False:
            _untie_head(model)
        return model

    def fetch() -> nn.Module:
        with _no_progress_bars(library):
            return cls.from_pretrained(
                name, config=config, dtype=config.dtype, trust_remote_code=source.trust
            )

    model = zoos.construct(make, f"hf:{name}", weights=False)
    if not (weights or source.pretrained):
        return model
    _check_free_memory(name, sum(weight.nbytes for weight in model.parameters()))
    return zoos.construct(fetch if source.pretrained else make, f"hf:{name}", weights=True)


def _untie_head(model: nn.Module) -> None:
    """Untie FLAN-T5's head. transformers 5 does that only when it loads weights."""
    head, shared = getattr(model, "lm_head", None), getattr(model, "shared", None)
    if head is not None and shared is not None and head.weight is shared.weight:
        head.weight = nn.Parameter(shared.weight.detach().clone())


def load_old_checkpoint(module: nn.Module, state: StateDict) -> nn.Module | None:
    """Load weights that an older transformers saved. Return None if they don't fit."""
    try:
        with _no_progress_bars(require("transformers", "hf")):
            model, mismatches = type(module).from_pretrained(
                None,
                config=module.config,
                state_dict=dict(state),
                dtype=module.dtype,
                output_loading_info=True,
            )
    except Exception:  # the caller says what doesn't fit
        return None
    return None if any(mismatches.values()) else model


def _check_free_memory(name: str, needed: int) -> None:
    import psutil

    if needed > (free := psutil.virtual_memory().available):
        raise LayerscopeError(
            f"The weights of hf:{name} take {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of "
            "memory is free. A plain summary needs none of them; to run the model, give it fewer "
            "layers with --arg num_hidden_layers=2."
        )


@contextmanager
def _no_progress_bars(library: ModuleType) -> Iterator[None]:
    logging = library.utils.logging
    was_on = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_on:
            logging.enable_progress_bar()


def _read_config(library: ModuleType, name: str, source: Source) -> tuple["Config", _Values]:
    """Return the config to build from, and the content of its file."""
    if not name or (name.startswith((".", "/")) and not os.path.exists(name)):
        raise LayerscopeError(
            f"hf:{name} does not exist. Give a folder with a config.json, or a name on the hub "
            "such as hf:openai-community/gpt2."
        )
    try:
        with _no_progress_bars(library):
            stored = library.PretrainedConfig.get_config_dict(name)[0]
            _check_remote_code(library, name, stored, source.trust)
            default = library.AutoConfig.from_pretrained(name, trust_remote_code=source.trust)
        return _override_config(default, stored, source.arg or {}), stored
    except LayerscopeError:
        raise
    except Exception as error:
        local = os.path.exists(name)
        remedy = (
            "its config.json and any --arg" if local else "the name, your access and the network"
        )
        raise LayerscopeError(
            f"Can't read the config of hf:{name} ({describe(error, 240)}). Check {remedy}."
        ) from error


def _check_remote_code(library: ModuleType, name: str, stored: _Values, trust: bool) -> None:
    is_built_in = stored.get("model_type") in library.CONFIG_MAPPING
    if "auto_map" in stored and not (is_built_in or trust):
        raise LayerscopeError(f"hf:{name} brings its own Python code, which would run. {TRUST}")


def _override_config(default: "Config", stored: _Values, changes: _Values) -> "Config":
    """Build the config again with the changes, so that derived values follow them."""
    # An implementation can name a kernel on the hub, so only the user chooses one.
    values = {k: v for k, v in stored.items() if "_implementation" not in k}
    if "use_pretrained_backbone" in values:
        values["use_pretrained_backbone"] = False
    for key, value in changes.items():
        if key not in (*_IMPLEMENTATIONS, "dtype", "torch_dtype"):
            _override_key(default, values, key, value)
    chosen = {key: changes[key] for key in _IMPLEMENTATIONS if key in changes}
    config = type(default).from_dict(values, name_or_path=default.name_or_path, **chosen)
    dtype = changes.get("dtype") or changes.get("torch_dtype") or config.dtype or "float32"
    config.dtype = getattr(torch, dtype_name(str(dtype).removeprefix("torch.")))
    # The cache is reported apart from the activations, and most exporters can't return one.
    for part in (config, config.get_text_config()):
        if hasattr(part, "use_cache"):
            part.use_cache = bool(changes.get("use_cache", False))
    _disable_layerdrop(config, changes)
    return config


def _disable_layerdrop(config: "Config", changes: _Values, prefix: str = "") -> None:
    """Turn off LayerDrop, which would leave random layers out of a training step."""
    for key, value in list(vars(config).items()):
        if key.endswith("layerdrop") and prefix + key not in changes:
            setattr(config, key, 0.0)
        elif hasattr(value, "model_type"):
            _disable_layerdrop(value, changes, f"{prefix}{key}.")


def _override_key(config: "Config", values: dict[str, Any], key: str, value: Any) -> None:
    head, _, rest = key.partition(".")
    if not hasattr(config, head):
        raise LayerscopeError(
            f"The config has no {head}. {zoos.suggestions(head, config.to_dict())}"
            "--arg takes the keys of config.json."
        )
    head = config.attribute_map.get(head, head)
    if rest:
        values[head] = dict(values.get(head) or {})
        return _override_key(getattr(config, head), values[head], rest, value)
    values[head] = value
    if head == "num_labels":
        values.pop("id2label", None)
        values.pop("label2id", None)
    if head == "num_hidden_layers" and (kinds := values.get("layer_types")):
        values["layer_types"] = [kinds[index % len(kinds)] for index in range(value)]
    return None


def _model_class(library: ModuleType, name: str, config: "Config", source: Source) -> Any:
    wanted = source.class_ or next(iter(config.architectures or ()), "AutoModel")
    remote = getattr(config, "auto_map", None) or {}
    for auto, reference in remote.items() if source.trust else ():
        if str(reference).endswith(f".{wanted}") and hasattr(library, auto):
            return getattr(library, auto)
    cls = getattr(library, wanted, None)
    if isinstance(cls, type) and (issubclass(cls, nn.Module) or "AutoModel" in wanted):
        return cls
    if remote and not source.trust and not source.class_:
        raise LayerscopeError(f"hf:{name} brings its own Python code, which would run. {TRUST}")
    raise LayerscopeError(
        f"transformers has no model class called {wanted}. {zoos.suggestions(wanted, dir(library))}"
        "Choose one with --class, such as --class AutoModel."
    )


def is_transformer(module: nn.Module) -> bool:
    return hasattr(module, "main_input_name") and hasattr(module, "config")


def complete_inputs(module: nn.Module, given: Sequence[InputSpec]) -> tuple[InputSpec, ...]:
    """Return the `given` inputs, and the other required ones at their default sizes."""
    config, names = module.config, calls.signature(module).positional
    needed = [module.main_input_name]
    needs_both = needed == ["pixel_values"] or not module.can_generate()
    if {"input_ids", "pixel_values"} <= set(names) and needs_both:
        needed = ["input_ids", "pixel_values"]  # as CLIP and BLIP do
    specs = list(given) or [spec for name in needed if (spec := _default_input(config, name))]
    present = {spec.name or name for spec, name in zip(specs, names, strict=False)}
    has_decoder = "decoder_input_ids" in names and getattr(config, "is_encoder_decoder", False)
    decoder_inputs = {"decoder_input_ids", "decoder_inputs_embeds", "labels"}
    if specs and has_decoder and not present & decoder_inputs:
        first = specs[0].shape
        is_text = module.main_input_name == "input_ids" and len(first) == 2
        length = first[1] if is_text else _default_length(getattr(config, "decoder", config))
        specs.append(InputSpec((*first[:1], length), "decoder_input_ids", "int64"))
    if has_decoder and type(module).__name__.endswith("ForSequenceClassification"):
        return tuple(
            _add_end_token(spec, config.eos_token_id, index) for index, spec in enumerate(specs)
        )
    return tuple(specs)


def _add_end_token(spec: InputSpec, end: int, index: int) -> InputSpec:
    """End each row with one end token, which BART's and T5's classifiers need."""
    is_text = spec.name == "input_ids" or (not spec.name and not index)
    if not is_text or spec.data is not None or len(spec.shape) != 2:
        return spec
    ids = make_array(spec, "int64")
    ids[:, :-1], ids[:, -1:] = int(end == 0), end
    return replace(spec, dtype=ids.dtype.name, data=ids)


def count_warnings(module: nn.Module, graph: Graph) -> Iterator[str]:
    """Yield warnings where the counts differ from what the model's card suggests."""
    config = module.config
    if getattr(config, "quantization_config", None) and not hasattr(module, "hf_quantizer"):
        yield (
            "The config describes quantised weights, but the model was built without quantising "
            "them. The weight bytes are those of the unquantised model."
        )
    offered = [name for name in calls.signature(module).positional if name in _MEDIA]
    if offered and all(
        tensor.name.endswith(("_ids", "_mask", "labels")) for tensor in graph.inputs
    ):
        yield (
            f"The model was given no {offered[0]}, so the layers that read them did not run: they "
            "are in the parameters and not in the MACs."
        )


def _default_length(config: "Config") -> int:
    limits = [getattr(config, k, None) for k in ("max_position_embeddings", "max_target_positions")]
    return min([_TOKENS, *(limit for limit in limits if limit and limit > 0)])


def _default_input(config: "Config", name: str) -> InputSpec | None:
    if name == "input_ids":
        return InputSpec(
            (1, _default_length(getattr(config, "text_config", config))), name, "int64"
        )
    if name == "input_values" and hasattr(config, "num_mel_bins"):
        return InputSpec((1, config.max_length, config.num_mel_bins), name)
    if name == "input_values":
        return InputSpec((1, _SAMPLES), name)
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        return InputSpec(
            (1, config.num_mel_bins, 2 * getattr(config, "max_source_positions", 1500)), name
        )
    if name != "pixel_values":
        return None
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    size = getattr(vision, "image_size", None) or 224
    sides = (size, size) if isinstance(size, int) else tuple(size)
    frames = (vision.num_frames,) if hasattr(vision, "num_frames") else ()
    return InputSpec((1, *frames, getattr(vision, "num_channels", 3), *sides), name)
