"""Paddle: eager for a layer, and Paddle Inference for a saved model."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from statistics import median
from typing import Any

from layerscope import _readers
from layerscope._analysis.matching.by_hints import assign_kernels_to_ops
from layerscope._base.errors import LayerscopeError
from layerscope._measure.latency import profiling
from layerscope._records import Graph, Kernel, Op
from layerscope._request import Loaded, Target
from layerscope._runtimes.paddle.kernels import matched
from layerscope._sessions.job import Job


def prepare(loaded: Loaded, target: Target, folder: Path) -> Job:
    if target.int8 or target.fp16:
        raise LayerscopeError(
            "paddle runs a model in the precision that it has. Leave out --int8 and --fp16, "
            "and convert the model with Paddle's own tools."
        )
    return _saved_job(loaded, target) if loaded.path else _layer_job(loaded, target)


def _saved_job(loaded: Loaded, target: Target) -> Job:
    from layerscope._readers.paddle import parameters, saved

    assert loaded.path
    _readers.read(loaded)  # a shape that doesn't fit is bad input, and not Paddle's failure
    weights = parameters.weights_file(loaded.path)
    files = (loaded.path, weights) if weights.exists() else (loaded.path,)
    return Job(loaded, target, files, _readers.feeds(loaded), precision=saved.precision(loaded))


def _layer_job(loaded: Loaded, target: Target) -> Job:
    from layerscope._readers.paddle.calls import dtype_name, tensors_in

    if target.is_remote or target.runner:
        raise LayerscopeError(
            f"{loaded.name} is Python code, which can't be sent to a device. "
            "Save it with paddle.jit.save and give the saved file."
        )
    elements: Counter[str] = Counter()
    for parameter in loaded.module.parameters():
        if not parameter.place.is_cpu_place():
            raise LayerscopeError(
                f"{loaded.name} is on {parameter.place}, and Paddle is timed on the CPU only. "
                "Build it after paddle.set_device('cpu')."
            )
        elements[dtype_name(parameter.dtype)] += prod(parameter.shape)
    inputs = tensors_in([loaded.args, dict(loaded.kwargs)])
    return Job(
        loaded,
        target,
        live=partial(_inference, loaded),
        precision=max(elements, key=elements.__getitem__, default="float32"),
        batch=next((tensor.shape[0] for tensor in inputs if tensor.shape), None),
    )


@contextmanager
def _inference(loaded: Loaded, _copy_values: bool) -> Iterator[tuple[Any, Any, Any]]:
    """The inputs are copies, since a layer may write to them."""
    from layerscope._readers.paddle.calls import map_tensors
    from layerscope._readers.paddle.state import evaluating

    with evaluating(loaded.module):
        args, kwargs = map_tensors(
            lambda tensor: tensor.clone(), (loaded.args, dict(loaded.kwargs))
        )
        yield loaded.module, args, kwargs


def kernels(job: Job, graph: Graph | None, runs: int, timeout: float | None) -> tuple[Kernel, ...]:
    assert graph is not None  # both of Paddle's formats can be read
    with profiling(job, timeout) as subject:
        calls = subject.kernels(runs)
    return _of_layer(calls, graph) if job.live else matched(calls, graph)


def _of_layer(calls: Sequence[Mapping[str, Any]], graph: Graph) -> tuple[Kernel, ...]:
    """A convolution and the calls that add its bias are one operator, and so one kernel."""
    owners = {name: op for op in graph.ops for name in (op.name, *op.attrs.get("parts", ()))}
    found: dict[str, Kernel] = {}
    for call in calls:
        time_us, op = median(call["times_us"]), _owner(call, owners)
        if op is None:
            found[f"{call['name']}?"] = Kernel(call["name"], call["op"], "unknown", time_us)
        elif earlier := found.get(op.name):
            found[op.name] = replace(earlier, time_us=(earlier.time_us or 0) + time_us)
        else:
            found[op.name] = _kernel(op, time_us)
    return assign_kernels_to_ops(list(found.values()), graph, [[name] for name in found])


def _owner(call: Mapping[str, Any], owners: Mapping[str, Op]) -> Op | None:
    """A model that steers by its data may take another course than the one that was counted."""
    op = owners.get(call["name"])
    if op and op.name == call["name"] and call["shapes"] and op.outputs:
        return op if op.outputs[0].shape == tuple(call["shapes"][0]) else None
    return op


def _kernel(op: Op, time_us: float) -> Kernel:
    return Kernel(
        op.name,
        op.op,
        op.kind,
        time_us,
        function=op.attrs.get("function"),
        dtype=op.outputs[0].dtype if op.outputs else None,
        input_shapes=tuple(tensor.shape for tensor in op.inputs),
        output_shapes=tuple(tensor.shape for tensor in op.outputs),
    )
