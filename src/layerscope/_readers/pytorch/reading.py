"""Counts a model by shapes alone if that is enough, and otherwise by running it."""

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from layerscope._base import progress
from layerscope._base.errors import LayerscopeError, describe
from layerscope._base.gc import pause_gc
from layerscope._base.lock import model_lock
from layerscope._readers.pytorch import calls, hub, internals, loading, tracing, weights
from layerscope._readers.pytorch.calls import ModelCall
from layerscope._readers.pytorch.failures import ForwardError
from layerscope._readers.pytorch.outside import OUTSIDE_TORCH, outside_op
from layerscope._readers.pytorch.scopes import NamedModule, list_modules
from layerscope._readers.pytorch.shape_only import (
    LeavesTorch,
    NeedsValues,
    ReadsValues,
    UntracedOperatorError,
)
from layerscope._readers.pytorch.shapes import RejectedError
from layerscope._readers.pytorch.tracing import Tracer, is_on_meta
from layerscope._records import Graph
from layerscope._request import Loaded

_DATA_DEPENDENT = (
    "The model reads the values of its tensors, so the counts may differ for other data."
)
_WORK_OUTSIDE_TORCH = (
    "The model passes tensors to code that can't be followed, such as numpy, a C++ extension or "
    "a thread of its own. Any arithmetic there is not counted, so the totals are lower bounds."
)
_RANDOM_LAYERS = (
    "The model may skip layers at random in training (LayerDrop). The counts are for one run."
)
_RANDOM_WEIGHTS = "The model is on the meta device and needs values, so it ran with random weights."


def read(loaded: Loaded, *, train: bool, values: bool) -> Graph:
    with model_lock:
        return _read(loaded, train, values)


def _read(loaded: Loaded, train: bool, values: bool) -> Graph:
    module = tracing.module_of(loaded)
    layers = list_modules(module)
    failure: BaseException | None = None
    if not tracing.has_untraceable_readers(layers) or is_on_meta(module):
        try:
            return _add_notes(_read_by_shapes(loaded, layers, train, values), module)
        except (NeedsValues, ForwardError) as error:
            if isinstance(error.__cause__, RejectedError):
                raise
            failure = error
    progress.step(f"Running {loaded.name} to count it")
    graph = _add_notes(_read_by_running(loaded, failure, train, values), module)
    is_found = any(op.op == OUTSIDE_TORCH for op in graph.ops)
    if failure and not is_found and _is_work_outside_torch(failure):
        is_found, path = True, failure.path if isinstance(failure, ForwardError) else ""
        graph = replace(graph, ops=(*graph.ops, outside_op(len(graph.ops), path)))
    if is_found:
        graph = replace(graph, warnings=(*graph.warnings, _WORK_OUTSIDE_TORCH))
    if isinstance(failure, ReadsValues):
        graph = replace(graph, notes=(*graph.notes, _DATA_DEPENDENT))
    return graph


def _is_work_outside_torch(failure: BaseException) -> bool:
    if isinstance(failure.__cause__, UntracedOperatorError):
        return failure.__cause__.computes
    return isinstance(failure, LeavesTorch) or internals.NO_MEMORY in str(failure)


@pause_gc()
def _read_by_shapes(
    loaded: Loaded, layers: Sequence[NamedModule], train: bool, values: bool
) -> Graph:
    run = Tracer(loaded.module, shape_only=True, train=train, layers=layers)
    return run.graph(ModelCall(loaded.args, loaded.kwargs), values=values)


def _read_by_running(
    loaded: Loaded, failure: BaseException | None, train: bool, values: bool
) -> Graph:
    random_weights = is_on_meta(loaded.module)
    _check_free_memory(loaded, failure)
    if random_weights and loaded.name.startswith(("torchvision:", "timm:", "hf:")):
        source = replace(loaded.source, model=loaded.name)
        loaded, random_weights = loading.load(source, "torch", run=True), False
    call = calls.fill_meta_inputs(loaded.module, ModelCall(loaded.args, loaded.kwargs))
    try:
        graph = Tracer(loaded.module, shape_only=False, train=train).graph(call, values=values)
    except ForwardError:
        if train:
            raise
        # The model may take a gradient in its forward pass, as force fields do.
        graph = Tracer(loaded.module, shape_only=False, gradients=True).graph(call, values=values)
    return replace(graph, warnings=(*graph.warnings, _RANDOM_WEIGHTS)) if random_weights else graph


def _check_free_memory(loaded: Loaded, failure: BaseException | None) -> None:
    """Refuse a real run whose weights and inputs would take half of the free memory."""
    import psutil

    tensors = [weight.tensor for weight in weights.module_tensors(list_modules(loaded.module))]
    tensors += [
        t for _, t in calls.named_inputs(loaded.module, ModelCall(loaded.args, loaded.kwargs))
    ]
    needed = sum(tensor.nbytes for tensor in tensors if tensor.is_meta)
    if needed <= psutil.virtual_memory().available // 2:
        return
    if isinstance(failure, ForwardError):
        raise failure
    reason = f" ({describe(failure.__cause__, 200)})" if failure and failure.__cause__ else ""
    raise LayerscopeError(
        f"{loaded.name} can't be counted by shapes alone{reason}, and running it would take over "
        f"{needed / 1e9:,.1f} GB. Use a smaller input, or fewer layers (--arg num_hidden_layers=2)."
    )


def _add_notes(graph: Graph, module: nn.Module) -> Graph:
    notes = []
    if graph.backward and not graph.backward.ops:
        notes.append("No output of the model needs a gradient, so there is no backward pass.")
    if graph.backward and internals.has_fixed_mode(module):
        notes.append("The program keeps the mode, eval or train, in which it was captured.")
    if internals.is_frozen(module):
        notes.append("A frozen script has no layers, and its constants are counted as parameters.")
    draws = (op.outputs[0].shape for op in graph.ops if op.op == "aten.rand")
    if graph.backward and any(shape in ((), (1,)) for shape in draws):
        notes.append(_RANDOM_LAYERS)
    warnings = hub.count_warnings(module, graph) if hub.is_transformer(module) else ()
    return replace(graph, notes=(*graph.notes, *notes), warnings=(*graph.warnings, *warnings))
