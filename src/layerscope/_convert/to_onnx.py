"""Exports a PyTorch model to ONNX, and lowers an ONNX model's precision."""

import inspect
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from layerscope import _readers
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError, RunError, describe, require
from layerscope._base.silence import silence
from layerscope._onnx.file import read_structure
from layerscope._readers.formats import FORMATS
from layerscope._request import Array, Loaded, Source, parse_inputs
from layerscope._worker.nesting import flatten

TRACED_OPSET = 17
"""The oldest with LayerNormalization, and one that the tracing exporter writes in full."""


def as_onnx(
    loaded: Loaded, folder: Path, opset: int | None = None, dynamic: bool = False
) -> Loaded:
    """Return the model if it is ONNX, or else its export in `folder`, with the same inputs.

    With `dynamic`, the export keeps free each size that the model's code does not fix.
    """
    if loaded.format == "onnx":
        return loaded
    if FORMATS[loaded.format].reader != "pytorch" or loaded.module is None:
        raise LayerscopeError(
            f"{loaded.name} is {FORMATS[loaded.format].title}, which can't be exported to ONNX "
            "here. Give an ONNX file or a PyTorch model."
        )
    progress.step(f"Exporting {loaded.name} to ONNX")
    path = Path(tempfile.mkdtemp(dir=folder), "model.onnx")
    loaded = _sort_keywords(loaded)
    feeds = _readers.feeds(loaded)
    warnings = _export(loaded, path, list(feeds), opset, dynamic)
    if dynamic:
        path = _name_free_axes(path, folder)
    kept = {port.name for port in read_structure(path).graph.input}
    arrays = {name: array for name, array in feeds.items() if name in kept}
    exported = _readers.load(Source(path, parse_inputs(arrays)), run=True)
    return replace(
        exported, name=loaded.name, random_weights=loaded.random_weights, warnings=warnings
    )


def lower_precision(
    model: Loaded, folder: Path, int8: bool, samples: Sequence[Mapping[str, Array]]
) -> Loaded:
    """Return an int8 or float16 copy of an ONNX model. With no `samples`, int8 is dynamic."""
    from layerscope._onnx.precision import convert_precision

    assert model.path
    progress.step(f"Lowering the precision of {model.name}")
    path = Path(tempfile.mkdtemp(dir=folder), "model.onnx")
    convert_precision(model.path, path, int8=int8, fp16=not int8, calibration=samples)
    return replace(model, path=path)


def _export(
    loaded: Loaded, path: Path, names: Sequence[str], opset: int | None, dynamic: bool
) -> tuple[str, ...]:
    """Export with torch.export, or else by tracing, which also takes scripts and detectors."""
    require("onnxscript", "torch")
    import torch

    from layerscope._convert import capture
    from layerscope._convert.free_sizes import exporter_keywords
    from layerscope._readers.pytorch import internals, nested
    from layerscope._readers.pytorch.live import inference, warn_of_state

    scripted = isinstance(loaded.module, torch.jit.ScriptModule)
    errors = []
    for dynamo in (False,) if scripted else (True, False):
        with inference(loaded) as (module, *call), silence(native=True):
            args, kwargs = nested.map_tensors(
                torch.clone, call
            )  # a tensor given twice is two inputs
            module = internals.uncompiled(module)  # or every path would have the wrapper's name
            if not scripted:
                module.register_forward_hook(_as_tuple)
            free = exporter_keywords(module, (args, kwargs), names, dynamo) if dynamic else {}
            try:
                torch.onnx.export(
                    module,
                    args,
                    str(path),
                    kwargs=kwargs,
                    input_names=names,
                    opset_version=opset or (None if dynamo else TRACED_OPSET),
                    dynamo=dynamo,
                    verbose=False,
                    **free,
                )
            except Exception as error:
                errors.append(error)
                continue
        if dynamo or scripted:
            return warn_of_state(loaded)
        with capture.flat_call(loaded) as call:
            frozen = capture.frozen_branches(*call)
        return frozen + warn_of_state(loaded)
    _readers.read(loaded)  # a call that the model itself rejects is bad input, and says so
    raise RunError(
        f"Can't export {loaded.name} to ONNX: {describe(root_cause(errors[0])).rstrip('.')}. "
        "Replace that operator, or use --runtime torch."
    ) from errors[0]


def _name_free_axes(path: Path, folder: Path) -> Path:
    from layerscope._onnx import interface, storage

    model, renamed = storage.load(path), Path(tempfile.mkdtemp(dir=folder), path.name)
    interface.name_free_axes(model)
    storage.save(model, renamed)
    return renamed


def _as_tuple(module: object, inputs: object, outputs: object) -> tuple[object, ...]:
    """Flatten the outputs, in a hook. Exporters reject caches, dataclasses and None."""
    import torch

    return tuple(flatten(outputs, torch.is_tensor))


def _sort_keywords(loaded: Loaded) -> Loaded:
    """Put keyword inputs in the order of the signature, as the tracing exporter does."""
    if len(loaded.kwargs) < 2 or not inspect.ismethod(loaded.module.forward):
        return loaded
    declared = [
        n for n in inspect.signature(loaded.module.forward).parameters if n in loaded.kwargs
    ]
    return replace(loaded, kwargs={**dict.fromkeys(declared), **loaded.kwargs})


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__:
        error = error.__cause__
    return error
