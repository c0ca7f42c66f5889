"""PyTorch's eager runtime. A board gets a TorchScript trace of the model."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from layerscope import _readers
from layerscope._base.errors import LayerscopeError, RunError, describe
from layerscope._readers.pytorch import nested
from layerscope._readers.pytorch.state import preserve_state, quiet
from layerscope._records import Graph, Kernel
from layerscope._request import Array, Loaded, Target
from layerscope._runtimes.torch.kernels import timed_kernels
from layerscope._sessions.job import Job
from layerscope._worker.adapters import flatten
from layerscope._worker.adapters.torch import place_on_device


def prepare(loaded: Loaded, target: Target, folder: Path) -> Job:
    if target.int8 or target.fp16:
        raise LayerscopeError(
            "torch runs a model in the precision that it has. Convert the model in your own "
            "code, or use --runtime onnxruntime or executorch with --int8 or --fp16."
        )
    job = Job(loaded, target, precision=precision(loaded))
    return (
        _scripted(job, folder)
        if target.is_remote
        else replace(job, live=partial(inference, loaded))
    )


def batch(loaded: Loaded) -> int | None:
    """A detector's batch is a list of images, each of which starts with its channels."""
    inputs = flatten([loaded.args, dict(loaded.kwargs)], torch.is_tensor)
    first = next(iter((*loaded.args, *loaded.kwargs.values())), None)
    if isinstance(first, list) and all(torch.is_tensor(one) and one.dim() < 4 for one in first):
        return len(first)
    return next((len(one) for one in inputs if one.dim()), None)


def _scripted(job: Job, folder: Path) -> Job:
    from layerscope._convert import capture, conversion

    path = Path(tempfile.mkdtemp(dir=folder), "model.pt")
    with conversion.converting(job.loaded, "torch"), capture.flat_call(job.loaded) as call:
        module, warnings = capture.script_module(*call)
        module.save(str(path))
    notes = ("The model ran on the device as TorchScript.",)
    feeds = _readers.feeds(job.loaded)
    return replace(job, files=(path,), feeds=feeds, converted=True, notes=notes, warnings=warnings)


def with_inputs(loaded: Loaded, arrays: Sequence[Array]) -> Loaded:
    """The same call with other values in its tensors, which are given in the order of `feeds`."""
    given = iter(arrays)
    args, kwargs = nested.map_tensors(
        lambda like: torch.tensor(next(given)).to(like), (loaded.args, dict(loaded.kwargs))
    )
    return replace(loaded, args=args, kwargs=kwargs)


def kernels(job: Job, graph: Graph | None, runs: int, timeout: float | None) -> tuple[Kernel, ...]:
    if job.target.is_remote or graph is None:
        return ()
    device = torch.device("cuda:0" if job.target.device == "cuda" else job.target.device)
    with inference(job.loaded) as live:
        torch.set_num_threads(job.target.threads or torch.get_num_threads())
        try:
            return timed_kernels(place_on_device(live, device), device, graph, runs)
        except Exception as error:
            raise RunError(describe(error)) from error


@contextmanager
def inference(
    loaded: Loaded, copy_values: bool = True
) -> Iterator[tuple[Any, tuple[Any, ...], dict[str, Any]]]:
    """The model's call in eval mode. The model, its inputs and torch are left as they were."""
    copies: dict[int, Any] = {}  # one tensor given twice stays one, which attention looks for

    def copied(tensor: Any) -> Any:
        return copies.setdefault(id(tensor), tensor.detach().clone()) if copy_values else tensor

    args, kwargs = nested.map_tensors(copied, (loaded.args, dict(loaded.kwargs)))
    with quiet(), preserve_state(loaded.module, copy_values=copy_values):
        yield loaded.module, args, kwargs


def precision(loaded: Loaded) -> str:
    """The dtype of most of the weights."""
    names = (getattr(one, "original_name", type(one).__name__) for one in loaded.module.modules())
    if any("PackedParams" in name for name in names):
        return "int8"
    elements: Counter[str] = Counter()
    for value in loaded.module.state_dict().values():
        if torch.is_tensor(value) and not torch.nn.parameter.is_lazy(value):
            name = "int8" if value.is_quantized else str(value.dtype).removeprefix("torch.")
            elements[name] += value.numel() * (value.is_floating_point() or "int8" in name)
    return next(iter((+elements).most_common(1)), ("float32",))[0]
