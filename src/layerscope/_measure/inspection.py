"""Opens a model so that the tensors inside it can be read, and those of a reference replaced."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, ParamSpec, TypeVar

import numpy as np

from layerscope import _readers
from layerscope._analysis.layer_errors.taps import Taps, Tensors
from layerscope._base import units as units
from layerscope._base.errors import LayerscopeError, RunError, describe
from layerscope._convert.to_onnx import as_onnx
from layerscope._readers.formats import TORCH_FORMATS
from layerscope._records import Graph
from layerscope._request import Array, Feeds, Loaded
from layerscope._sessions.job import Job
from layerscope._sessions.opening import open_session

REPLAYABLE_FORMATS = frozenset({"onnx", *TORCH_FORMATS})

P = ParamSpec("P")
T = TypeVar("T")

MAX_TENSOR_BYTES = 10**9
"""The most that the tensors of one run may take together. About five such sets are in memory."""


class Inspected(NamedTuple):
    """An open model. `run` returns its outputs, which may be followed by others, and its taps.

    If it `is_replayable`, `run` puts the given values in the place of those taps.
    """

    taps: Taps
    feeds: Feeds
    run: Callable[[Feeds, Tensors], tuple[list[Array], Tensors]]
    is_replayable: bool = True


def open_replayable(loaded: Loaded, folder: Path) -> Inspected:
    """Open an ONNX or PyTorch model in this process. A script is run as its ONNX export."""
    if loaded.format != "onnx":
        from layerscope._readers.pytorch.taps import HookedModel, has_hooks

        if has_hooks(loaded):
            _check_size(_readers.read(loaded))
            model = HookedModel(loaded)
            return Inspected(model.taps, _readers.feeds(loaded), _catch_errors(model.run))
    return _open_onnx(as_onnx(loaded, folder), Path(tempfile.mkdtemp(dir=folder), "replay.onnx"))


@contextmanager
def open_inspected(job: Job, folder: Path, timeout: float | None) -> Iterator[Inspected]:
    """Open a job on its runtime and device with all taps as outputs, or else here for replays."""
    if not job.runtime.expose_taps:
        yield open_replayable(job.context or job.loaded, folder)
        return
    exposed, taps = job.runtime.expose_taps(job, Path(tempfile.mkdtemp(dir=folder)))
    with open_session(exposed.with_options(untimed=True), timeout) as session:

        def run(feeds: Feeds, given: Tensors) -> tuple[list[Array], Tensors]:
            outputs = session.infer(feeds)
            absent = np.empty(0, np.float32)  # a runtime may give equal tensors one name
            return list(outputs.values()), {name: outputs.get(name, absent) for name in taps}

        yield Inspected(taps, job.feeds, run, is_replayable=False)


def _open_onnx(loaded: Loaded, copy: Path) -> Inspected:
    import onnx
    import onnxruntime

    from layerscope._onnx import taps as onnx_taps

    assert loaded.path
    _check_size(graph := _readers.read(loaded))
    taps = onnx_taps.read_taps(loaded.path, graph)
    tensors = (tensor for op in graph.ops for tensor in op.outputs if tensor.name in taps)
    dtypes = {tensor.name: np.dtype(tensor.dtype) for tensor in tensors}
    codes = {name: onnx.helper.np_dtype_to_tensor_dtype(dtype) for name, dtype in dtypes.items()}
    onnx_taps.write_replayable_copy(loaded.path, codes, copy)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    load = _catch_errors(onnxruntime.InferenceSession)
    session = load(copy, options, providers=["CPUExecutionProvider"])

    def run(feeds: Feeds, given: Tensors) -> tuple[list[Array], Tensors]:
        fed = dict(feeds)
        for name, dtype in dtypes.items():
            fed[onnx_taps.GIVEN + name] = np.asarray(given.get(name, 0), dtype)
            fed[onnx_taps.USE_GIVEN + name] = np.array(name in given)
        results = session.run(None, fed)
        start = len(results) - len(dtypes)
        return results[:start], dict(zip(dtypes, results[start:], strict=True))

    return Inspected(taps, _readers.feeds(loaded), _catch_errors(run))


def _check_size(graph: Graph) -> None:
    made = (tensor for op in graph.ops for tensor in op.outputs if tensor.role == "activation")
    if (size := sum(tensor.nbytes or 0 for tensor in made if not tensor.base)) > MAX_TENSOR_BYTES:
        raise LayerscopeError(
            f"the tensors inside {graph.name} take {units.size(size)} together, and the limit is "
            f"{units.size(MAX_TENSOR_BYTES)}. Give a smaller --input."
        )


def _catch_errors(function: Callable[P, T]) -> Callable[P, T]:
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            raise RunError(
                f"the model does not run with its layers read ({describe(error)})."
            ) from error

    return call
