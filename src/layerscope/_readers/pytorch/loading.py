"""From a model as the user named it to a module and one call of it."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from layerscope._base.errors import LayerscopeError
from layerscope._readers.pytorch import calls, hub, internals, nested, tracing, zoos
from layerscope._readers.pytorch.calls import Call
from layerscope._readers.pytorch.scopes import places
from layerscope._readers.pytorch.state import quiet
from layerscope._request import Array, InputSpec, Loaded, Source
from layerscope._request.source import USUAL_INPUTS

_INDEX_NAME = re.compile(r"(^|_)(ids|labels|lengths?)$|^(attention|decoder_attention)_mask$")
_LENGTH_NAME = re.compile(r"(^|_)(lengths?|lens?)$")
_FLOAT_NAMES = ("pixel_values", "input_values", "input_features", "inputs_embeds")
_MAX_GUESSED = 4


def load(source: Source, format: str, *, run: bool) -> Loaded:
    path = source.model if isinstance(source.model, Path) else None
    zoo = source.model.partition(":")[0] if isinstance(source.model, str) else None
    name = path.name if path else source.model if zoo else None
    _check_options(source, zoo)
    with quiet():
        try:
            model = _open(source, format, weights=run or bool(source.checkpoint))
        except LayerscopeError:
            if format != "pytorch-mobile":
                raise
            return Loaded(str(name), format, source, path)  # the lite interpreter may still run it
        module = _module(model, source)
        if run and tracing.is_on_meta(module):
            raise LayerscopeError(
                "The model is on the meta device, so it can be counted but has no values to run "
                "with. Build it on the CPU, or give it weights with --checkpoint."
            )
        call, notes = _call(source, model, module)
    if source.batch:
        call = calls.with_batch(call, source.batch)
    if notes:
        notes = (notes[0].format(calls.described(module, call)), *notes[1:])
    return Loaded(
        name or internals.class_name(model),
        format,
        source,
        path,
        module,
        *(calls.filled(module, call) if run else call),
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


def _open(source: Source, format: str, *, weights: bool) -> Any:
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
    build = {"torchvision": zoos.torchvision, "timm": zoos.timm, "hf": hub.build}[zoo]
    return build(name, source, weights=weights)


def _module(model: Any, source: Source) -> Any:
    module = model if isinstance(model, torch.nn.Module) else internals.exported_module(model)
    if source.checkpoint:
        from layerscope._readers.pytorch import pickles

        if model is source.model:
            module = pickles.private_copy(module)
        convert = hub.converted if hub.is_transformer(module) else None
        module = pickles.load_checkpoint(module, source.checkpoint, source.trust, convert)
    return module


def _call(source: Source, model: Any, module: Any) -> tuple[Call, tuple[str, ...]]:
    """The call, and notes on it. The first has a place for the inputs as they finally are."""
    keywords = source.kwargs or {}
    if source.args is not None or (not source.inputs and nested.tensors(keywords)):
        return Call(tuple(source.args or ()), dict(keywords)), ()
    if examples := getattr(model, "example_inputs", None) if model is not module else None:
        example = Call(tuple(examples[0]), {**examples[1], **keywords})
        if source.inputs:
            return calls.like_example(module, example, source.inputs), ()
        return example, ("The inputs are the example saved with the program: {}.",)
    specs = _with_usual_inputs(source, module)
    specs, notes = _with_full_lengths(specs, _names(module, specs))
    call = _with_suitable_types(module, specs, source)
    _check_complete(module, call)
    if len(specs) > len(source.inputs):
        return call, (USUAL_INPUTS + ": {}. Choose others with --input.", *notes)
    return call, notes


def _names(module: Any, specs: Sequence[InputSpec]) -> list[str]:
    positional = iter(calls.signature(module).positional)
    return [spec.name or next(positional, "") for spec in specs]


def _with_full_lengths(
    specs: Sequence[InputSpec], names: Sequence[str]
) -> tuple[tuple[InputSpec, ...], tuple[str, ...]]:
    """Lengths are those of the sequences given before them, as shorter ones would cost less."""
    filled, notes, sequences = list(specs), [], []
    for place, (spec, name) in enumerate(zip(specs, names, strict=True)):
        if len(spec.shape) > 1:
            sequences = list(spec.shape[:2])
        elif spec.shape and spec.data is None and spec.shape[0] in sequences:
            length = sum(sequences) - spec.shape[0]  # the batch is the first axis or the second
            if _LENGTH_NAME.search(name) and (dtype := spec.dtype or "int64") in ("int64", "int32"):
                data = torch.full(spec.shape, length, dtype=getattr(torch, dtype))
                filled[place] = replace(spec, dtype=dtype, data=data)
                notes.append(f"Each of {name} was taken as {length}. Give others in a .npy file.")
    return tuple(filled), tuple(notes)


def _with_usual_inputs(source: Source, module: Any) -> tuple[InputSpec, ...]:
    if hub.is_transformer(module):
        return hub.inputs(module, source.inputs)
    zoo, _, name = source.model.partition(":") if isinstance(source.model, str) else ("", "", "")
    if zoo == "torchvision" and not source.inputs:
        return zoos.torchvision_inputs(name, module)
    if not source.inputs and isinstance(getattr(module, "pretrained_cfg", None), dict):
        return zoos.timm_inputs(module, source.arg or {})
    return source.inputs


def _check_complete(module: Any, call: Call) -> None:
    known = calls.signature(module)
    given = {*known.positional[: len(call.args)], *call.kwargs}
    missing = [name for name in known.required if name not in given]
    if missing or (not call.args and not call.kwargs and known.positional):
        names = ", ".join(missing or known.positional[:1])
        raise LayerscopeError(
            f"The model doesn't say what shape its input {names} has. Give it with --input, "
            "such as -i 1x3x224x224 (in Python, as the second argument)."
        )


def _with_suitable_types(module: Any, specs: Sequence[InputSpec], source: Source) -> Call:
    """An input with no dtype is of the weights' type, unless the model takes indices there."""
    names = _names(module, specs)
    specs = [_typed_by_name(spec, name) for spec, name in zip(specs, names, strict=True)]
    free = [
        place
        for place, spec in enumerate(specs)
        if not (spec.dtype or spec.items or names[place] in _FLOAT_NAMES)
    ]

    def call_with(types: Sequence[str | None]) -> Call:
        chosen = dict(zip(free, types, strict=False))
        typed = [replace(s, dtype=chosen.get(place, s.dtype)) for place, s in enumerate(specs)]
        return calls.from_specs(module, typed, source.kwargs or {})

    flat = [len(specs[place].shape) <= 2 for place in free]  # as token ids usually are
    looks_up = bool(free) and _looks_up(module)
    if len(free) > _MAX_GUESSED or not (looks_up or any(flat)):
        return call_with(())
    orders = [("int64", None) if looks_up and is_flat else (None, "int64") for is_flat in flat]
    tried = []
    for types in itertools.product(*orders):
        call = call_with(types)
        if (reached := tracing.progress(module, call)) == math.inf:
            return call
        tried.append((reached, call))
    return max(tried, key=lambda attempt: attempt[0])[1]


def _typed_by_name(spec: InputSpec, name: str) -> InputSpec:
    if spec.dtype or spec.items:
        return spec
    if name.endswith("padding_mask"):
        return replace(spec, dtype="bool")
    if _INDEX_NAME.search(name) and len(spec.shape) <= 2:
        return replace(spec, dtype="int64")
    return spec


def _looks_up(module: Any) -> bool:
    return any(
        "Embedding" in internals.class_name(inner)
        or isinstance(inner, torch.nn.Embedding | torch.nn.EmbeddingBag)
        for _, _, inner in places(module)
    )


def feeds(loaded: Loaded) -> dict[str, Array]:
    module = tracing.module_of(loaded)
    call = calls.filled(module, Call(loaded.args, loaded.kwargs))
    return {name: _array(tensor) for name, tensor in calls.named_inputs(module, call)}


def _array(tensor: Any) -> Any:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).contiguous().numpy()
