"""Gets a model ready for PyTorch. A board gets it as TorchScript."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from layerscope import _readers
from layerscope._base.errors import LayerscopeError
from layerscope._convert import capture, conversion
from layerscope._readers.pytorch.live import find_precision, inference, warn_of_state, with_values
from layerscope._request import Source, parse_inputs
from layerscope._sessions.job import Export, Job, LiveModel


def prepare(job: Job, folder: Path) -> Job:
    loaded, target = job.loaded, job.target
    if target.int8 or target.fp16:
        raise LayerscopeError(
            "torch runs a model in the precision that it has. Convert the model in your own "
            "code, or use --runtime onnxruntime or executorch with --int8 or --fp16."
        )
    job = replace(job, precision=find_precision(loaded))
    return (
        _script_for_device(job, folder)
        if target.is_remote
        else replace(job, live=LiveModel(inference, with_values))
    )


def _script_for_device(job: Job, folder: Path) -> Job:
    path = Path(tempfile.mkdtemp(dir=folder), "model.pt")
    with conversion.converting(job.loaded, "torch"), capture.flat_call(job.loaded) as call:
        module, warnings = capture.script_module(*call)
        module.save(str(path))
    notes = ("The model ran on the device as TorchScript.",)
    feeds = _readers.feeds(job.loaded)
    return replace(job, files=(path,), feeds=feeds, converted=True, notes=notes, warnings=warnings)


def write(job: Job, path: Path) -> Export:
    state = warn_of_state(job.loaded)
    with conversion.converting(job.loaded, "torch"), capture.flat_call(job.loaded) as call:
        if path.suffix == ".pt2":
            _save_program(*call, path)
            return Export((path,), Source(path, trust=True), state)
        module, warnings = capture.script_module(*call)
        module.save(str(path))
    return Export((path,), Source(path, parse_inputs(list(call[1]))), warnings + state)


def _save_program(flat: capture.Flat, inputs: Sequence[torch.Tensor], path: Path) -> None:
    """Save with the model's own signature, unless that holds objects that can't be saved."""
    with suppress(Exception):
        torch.export.save(torch.export.export(flat.model, *flat.call, strict=False), path)
        return
    torch.export.save(capture.export_program(flat, inputs), path)
