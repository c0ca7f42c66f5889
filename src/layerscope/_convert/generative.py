"""Exports a Hugging Face model that generates to ONNX, with its cache and with free lengths."""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from layerscope._base import progress
from layerscope._base.errors import RunError, describe, require
from layerscope._base.silence import silence
from layerscope._convert import cache
from layerscope._convert.to_onnx import TRACED_OPSET, root_cause
from layerscope._onnx.decoder_files import encoder_path
from layerscope._request import Loaded

if TYPE_CHECKING:
    import onnx_ir as ir

    from layerscope._convert.cache_modules import Part

_LAYOUT = 2  # of the files, so that a change here does not find older ones in the cache
_LENGTHS = ("max_target_positions", "max_position_embeddings")
_WIDENED = "The model's weights are {}. They were exported as float32, which every CPU can run."


class CacheExportError(RunError):
    """The model may still be exported as a single pass."""


class GenerativeFiles(NamedTuple):
    decoder: Path
    encoder: Path | None = None
    notes: tuple[str, ...] = ()


def export_generative(loaded: Loaded, folder: Path) -> GenerativeFiles:
    """Write the decoder, and any encoder, into a new folder in `folder`. The result is cached."""
    require("onnxscript", "torch")
    from layerscope._convert.capture import tensor_contents

    progress.step(f"Exporting {loaded.name} to ONNX, with its cache")
    module = loaded.module
    is_library = all(
        type(part).__module__.startswith(("torch.", "transformers.")) for part in module.modules()
    )
    key = [
        "generative",
        _LAYOUT,
        cache.versions("torch", "transformers", "onnx", "onnx-ir"),
        repr(module) if is_library else module,  # other code may change, so it is never a hit
        module.config.to_json_string(use_diff=False),
        _describe_model(module),
        tensor_contents(dict([*module.named_parameters(), *module.named_buffers()])),
    ]
    result, _ = cache.build_cached(key, folder, partial(_write_parts, loaded))
    decoder, dtype = result / "model.onnx", str(module.dtype).removeprefix("torch.")
    encoder = encoder_path(decoder) if module.config.is_encoder_decoder else None
    return GenerativeFiles(
        decoder, encoder, () if dtype == "float32" else (_WIDENED.format(dtype),)
    )


def as_float32(module: Any) -> Any:
    """Return the model as it is exported: in float32 on the CPU. That may be a copy."""
    import torch

    if all(p.dtype == torch.float32 and p.device.type == "cpu" for p in module.parameters()):
        return module
    return copy.deepcopy(module).to("cpu", torch.float32)


def _describe_model(module: Any) -> dict[str, str]:
    """Return what a program needs to know in order to generate with the files."""
    config = module.config
    text = config.get_text_config(decoder=True)
    lengths = (getattr(part, key, None) for part in (config, text) for key in _LENGTHS)
    settings = (module.generation_config, config)
    facts = {
        "model_type": config.model_type,
        "source_model": config.name_or_path or None,
        "context_length": next((length for length in lengths if length and length > 0), None),
    }
    for key in ("decoder_start_token_id", "eos_token_id"):
        tokens = (getattr(part, key, None) for part in settings)
        facts[key] = next((token for token in tokens if isinstance(token, int)), None)
    return {name: str(value) for name, value in facts.items() if value is not None}


def _write_parts(loaded: Loaded, folder: Path) -> cache.Metadata:
    from layerscope._convert.cache_modules import CrossDecoder, Decoder, Encoder

    decoder = folder / "model.onnx"
    try:
        with _exportable(loaded.module) as model:
            if model.config.is_encoder_decoder:
                encoder = Encoder(model, loaded.kwargs.get(model.main_input_name, *loaded.args[:1]))
                _write_part(encoder, encoder_path(decoder))
                _write_part(CrossDecoder(model, encoder), decoder)
            else:
                _write_part(Decoder(model), decoder)
    except Exception as error:  # the model's own code may raise anything
        raise CacheExportError(
            f"Can't export {loaded.name} with a key-value cache: "
            f"{describe(root_cause(error)).rstrip('.')}."
        ) from error
    return {}


@contextmanager
def _exportable(module: Any) -> Iterator[Any]:
    """Yield the model with plain operators, and restore the user's afterwards."""
    import torch

    from layerscope._readers.pytorch.state import preserve_state

    model = as_float32(module)
    before = model.config._attn_implementation
    experts = getattr(model.config, "_experts_implementation", None)
    has_experts = any("Experts" in type(part).__name__ for part in model.modules())
    with silence(native=True), preserve_state(model, copy_values=False), torch.no_grad():
        model.set_attn_implementation("eager")
        try:
            if experts and has_experts:  # the other forms loop over the chosen experts
                model.set_experts_implementation("batched_mm")
            yield model
        finally:
            if experts and has_experts:
                model.set_experts_implementation(experts)
            model.set_attn_implementation(before)


def _write_part(part: "Part", path: Path) -> None:
    """Export by tracing, which is about ten times as fast, or else with torch.export."""
    import torch

    from layerscope._onnx import cleanup, storage

    examples = tuple(port.example for port in part.inputs.values())
    axes = {name: dict(port.axes) for name, port in part.inputs.items()}
    with tempfile.TemporaryDirectory(dir=path.parent.parent) as folder:
        raw = Path(folder, path.name)
        names = {"input_names": list(part.inputs), "output_names": list(part.outputs)}
        export = partial(torch.onnx.export, part, examples, str(raw), verbose=False, **names)
        try:
            export(
                dynamo=False,
                dynamic_axes={**axes, **part.outputs},
                opset_version=TRACED_OPSET,
                do_constant_folding=False,  # which would copy a tied table, and drop the names
            )
        except Exception:
            export(dynamo=True, dynamic_shapes=(tuple(axes.values()),))
        model = storage.load(raw)
        cleanup.tidy(model)
        _remove_wrapper_names(model)
        _declare_outputs(model, part, part(*examples))
        model.metadata_props.update(_describe_model(part.wrapped))
        storage.save(model, path)


def _remove_wrapper_names(model: "ir.Model") -> None:
    """Make the names of nodes and weights start at the user's model, as its layers' do."""
    from layerscope._convert.cache_modules import WRAPPED

    for node in model.graph:
        node.name = node.name and node.name.removeprefix(f"/{WRAPPED}")
    for value in list(model.graph.initializers.values()):
        value.name = value.name and value.name.removeprefix(f"{WRAPPED}.")


def _declare_outputs(model: "ir.Model", part: "Part", examples: tuple[Any, ...]) -> None:
    """The exporters give free names to some sizes that are fixed."""
    import onnx_ir as ir

    for port, axes, example in zip(
        model.graph.outputs, part.outputs.values(), examples, strict=True
    ):
        port.shape = ir.Shape(axes.get(axis, size) for axis, size in enumerate(example.shape))
