"""Gets a Paddle layer or a saved Paddle model ready to run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from pathlib import Path

from layerscope import _readers
from layerscope._base.errors import LayerscopeError
from layerscope._records import main_precision
from layerscope._request import Array, Loaded
from layerscope._sessions.job import Job, LiveModel


def prepare(job: Job, folder: Path) -> Job:
    loaded, target = job.loaded, job.target
    if target.int8 or target.fp16:
        raise LayerscopeError(
            "paddle runs a model in the precision that it has. Leave out --int8 and --fp16, "
            "and convert the model with Paddle's own tools."
        )
    return _prepare_saved(job) if loaded.path else _prepare_layer(job)


def _prepare_saved(job: Job) -> Job:
    from layerscope._readers.paddle import parameters, saved

    loaded = job.loaded
    assert loaded.path
    _readers.read(loaded)  # a shape that doesn't fit is bad input, and not Paddle's failure
    weights = parameters.weights_file(loaded.path)
    files = (loaded.path, weights) if weights.exists() else (loaded.path,)
    return replace(
        job, files=files, feeds=_readers.feeds(loaded), precision=saved.precision(loaded)
    )


def _prepare_layer(job: Job) -> Job:
    from layerscope._readers.paddle.calls import dtype_name, tensors_in

    loaded = job.loaded
    if job.target.is_remote or job.target.runner:
        raise LayerscopeError(
            f"{loaded.name} is Python code, which can't be sent to a device. "
            "Save it with paddle.jit.save and give the saved file."
        )
    weights = []
    for parameter in loaded.module.parameters():
        if not parameter.place.is_cpu_place():
            raise LayerscopeError(
                f"{loaded.name} is on {parameter.place}, and Paddle is timed on the CPU only. "
                "Build it after paddle.set_device('cpu')."
            )
        weights.append((dtype_name(parameter.dtype), prod(parameter.shape)))
    inputs = tensors_in([loaded.args, dict(loaded.kwargs)])
    return replace(
        job,
        live=LiveModel(_inference, _with_values),
        precision=main_precision(weights),
        batch=next((tensor.shape[0] for tensor in inputs if tensor.shape), None),
    )


@contextmanager
def _inference(loaded: Loaded, _copy_values: bool) -> Iterator[object]:
    """Yield the call in eval mode. The inputs are copies, since a layer may write to them."""
    from layerscope._readers.paddle.calls import map_tensors
    from layerscope._readers.paddle.state import evaluating

    with evaluating(loaded.module):
        args, kwargs = map_tensors(
            lambda tensor: tensor.clone(), (loaded.args, dict(loaded.kwargs))
        )
        yield loaded.module, args, kwargs


def _with_values(call: object, arrays: Sequence[Array]) -> object:
    import paddle

    from layerscope._readers.paddle.calls import map_tensors

    given = iter(arrays)
    return map_tensors(lambda like: paddle.to_tensor(next(given)).astype(like.dtype), call)
