"""Turns the model that the user named into a module and one call of it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import torch
from torch import nn

from layerscope._base.errors import LayerscopeError
from layerscope._base.lock import model_lock
from layerscope._base.silence import silence
from layerscope._readers.pytorch import calls, hub, internals, nested, tracing, zoos
from layerscope._readers.pytorch.calls import ModelCall
from layerscope._readers.pytorch.input_types import choose_input_dtypes
from layerscope._request import Array, InputSpec, Loaded, Source
from layerscope._request.source import USUAL_INPUTS
from layerscope._worker.adapters.torch import as_array

_Model: TypeAlias = nn.Module | torch.export.ExportedProgram
_LENGTH_NAME = re.compile(r"(^|_)(lengths?|lens?)$")
_NETWORK_ONLY = "Only the network is used, without the image processing and NMS of predict()."


def load(source: Source, format: str, *, run: bool) -> Loaded:
    path = source.model if isinstance(source.model, Path) else None
    zoo = source.model.partition(":")[0] if isinstance(source.model, str) else None
    name = path.name if path else source.model if zoo else None
    _check_options(source, zoo)
    if path:
        from layerscope._readers.pytorch import files

        files.check_archive(path)
    with model_lock, silence():
        try:
            model = _open_model(source, format, weights=run or bool(source.checkpoint))
        except LayerscopeError:
            if format != "pytorch-mobile":
                raise
            return Loaded(str(name), format, source, path)  # the lite interpreter may still run it
        module = _load_module(model, source)
        if run and tracing.is_on_meta(module):
            raise LayerscopeError(
                "The model is on the meta device, so it can be counted but has no values to run "
                "with. Build it on the CPU, or give it weights with --checkpoint."
            )
        call, notes = _build_call(source, model, module)
        if source.batch:
            call = calls.with_batch(call, source.batch)
        if source.sample:
            call = calls.with_sample(module, call, source.sample)
        if notes:
            notes = (notes[0].format(calls.describe_inputs(module, call)), *notes[1:])
        if run:
            call = calls.fill_meta_inputs(module, call)
    if zoos.is_predictor(model):
        notes += (_NETWORK_ONLY,)
    return Loaded(
        name or internals.class_name(model),
        format,
        source,
        path,
        module,
        *call,
        random_weights=bool(zoo) and not (source.pretrained or source.checkpoint),
        notes=notes,
    )


def _check_options(source: Source, zoo: str | None) -> None:
    misplaced = {
        "--class is for hf: models": source.class_ and zoo != "hf",
        "--pretrained is for torchvision:, timm: and hf: models": source.pretrained and not zoo,
        "--arg goes to a constructor, and this model is already built": source.arg and not zoo,
        "--pretrained can't go with --checkpoint": source.pretrained and source.checkpoint,
    }
    for reason, found in misplaced.items():
        if found:
            raise LayerscopeError(f"{reason}. Leave it out.")


def _open_model(source: Source, format: str, *, weights: bool) -> _Model:
    if format != "torch":
        from layerscope._readers.pytorch import files, pickles

        if format == "pt2":
            return files.open_export(source.model, trust=source.trust)
        if format == "torch-pickle":
            return pickles.open_pickle(source.model, trust=source.trust)
        return files.open_script(source.model)
    if not isinstance(source.model, str):
        return source.model
    zoo, _, name = source.model.partition(":")
    build = {"torchvision": zoos.build_torchvision, "timm": zoos.build_timm, "hf": hub.build}[zoo]
    return build(name, source, weights=weights)


def _load_module(model: _Model, source: Source) -> nn.Module:
    module = model if isinstance(model, nn.Module) else internals.module_of_program(model)
    if zoos.is_predictor(module):
        module = zoos.network_of(module)
    if source.checkpoint:
        from layerscope._readers.pytorch import pickles

        if model is source.model:
            module = pickles.private_copy(module)
        convert = hub.load_old_checkpoint if hub.is_transformer(module) else None
        module = pickles.load_checkpoint(module, source.checkpoint, source.trust, convert)
    return module


def _build_call(
    source: Source, model: _Model, module: nn.Module
) -> tuple[ModelCall, tuple[str, ...]]:
    """Return the call and notes on it. The first note has a {} for the final inputs."""
    keywords = source.kwargs or {}
    if source.args is not None or (not source.inputs and nested.tensors(keywords)):
        return ModelCall(tuple(source.args or ()), dict(keywords)), ()
    if examples := not isinstance(model, nn.Module) and model.example_inputs:
        example = ModelCall(tuple(examples[0]), {**examples[1], **keywords})
        if source.inputs:
            return calls.resize_example(module, example, source.inputs), ()
        return example, ("The inputs are the example saved with the program: {}.",)
    specs = _add_default_inputs(source, module)
    specs, notes = _fill_length_inputs(specs, calls.spec_names(module, specs))
    call = choose_input_dtypes(module, specs, source.kwargs or {})
    if source.sample is None:
        _check_required_inputs(module, call)
    if len(specs) > len(source.inputs):
        return call, (USUAL_INPUTS + ": {}. Choose others with --input.", *notes)
    return call, notes


def _fill_length_inputs(
    specs: Sequence[InputSpec], names: Sequence[str]
) -> tuple[tuple[InputSpec, ...], tuple[str, ...]]:
    """Set each length input to its sequence's full length, as shorter ones would cost less."""
    filled, notes, sequences = list(specs), [], []
    for index, (spec, name) in enumerate(zip(specs, names, strict=True)):
        if len(spec.shape) > 1:
            sequences = list(spec.shape[:2])
        elif spec.shape and spec.data is None and spec.shape[0] in sequences:
            length = sum(sequences) - spec.shape[0]  # the batch is the first axis or the second
            if _LENGTH_NAME.search(name) and (dtype := spec.dtype or "int64") in ("int64", "int32"):
                data = torch.full(spec.shape, length, dtype=getattr(torch, dtype))
                filled[index] = replace(spec, dtype=dtype, data=data)
                notes.append(f"Each of {name} was taken as {length}. Give others in a .npy file.")
    return tuple(filled), tuple(notes)


def _add_default_inputs(source: Source, module: nn.Module) -> tuple[InputSpec, ...]:
    if hub.is_transformer(module):
        return hub.complete_inputs(module, source.inputs)
    zoo, _, name = source.model.partition(":") if isinstance(source.model, str) else ("", "", "")
    if zoo == "torchvision" and not source.inputs:
        return zoos.torchvision_inputs(name, module)
    if not source.inputs and zoos.is_ultralytics(module):
        return zoos.ultralytics_inputs(module)
    if not source.inputs and isinstance(getattr(module, "pretrained_cfg", None), dict):
        return zoos.timm_inputs(module, source.arg or {})
    return source.inputs


def _check_required_inputs(module: nn.Module, call: ModelCall) -> None:
    known = calls.signature(module)
    given = {*known.positional[: len(call.args)], *call.kwargs}
    missing = [name for name in known.required if name not in given]
    if missing or (not call.args and not call.kwargs and known.positional):
        names = ", ".join(missing or known.positional[:1])
        raise LayerscopeError(
            f"The model doesn't say what shape its input {names} has. Give it with --input, "
            "such as -i 1x3x224x224 (in Python, as the second argument)."
        )


def feeds(loaded: Loaded) -> dict[str, Array]:
    module = tracing.module_of(loaded)
    with model_lock:
        call = calls.fill_meta_inputs(module, ModelCall(loaded.args, loaded.kwargs))
    return {name: as_array(t.contiguous()) for name, t in calls.named_inputs(module, call)}
