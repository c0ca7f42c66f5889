"""Chooses how to run a model: by shapes alone if that is enough, and otherwise for real."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from layerscope._base import progress
from layerscope._base.errors import LayerscopeError, describe
from layerscope._base.gc import pause_gc
from layerscope._readers.pytorch import calls, hub, internals, loading, weights
from layerscope._readers.pytorch.calls import Call
from layerscope._readers.pytorch.scopes import Place, places
from layerscope._readers.pytorch.shape_only import (
    LeavesTorch,
    NeedsValues,
    ReadsValues,
    UnseenError,
)
from layerscope._readers.pytorch.shapes import RejectedError
from layerscope._readers.pytorch.tracing import ForwardError, Run, is_on_meta, is_watched, module_of
from layerscope._records import Graph, Op
from layerscope._request import Loaded

_DEPENDS = "The model looks at its tensors' values, so the counts may differ for other data."
_OUTSIDE = (
    "The model passes tensors to code that can't be followed, such as numpy, a C++ extension or "
    "a thread of its own. Any arithmetic there is not counted."
)
_RANDOM = "The model may skip layers at random in training (LayerDrop). The counts are of one draw."
_MADE_UP = "The model is on the meta device and needs values, so it ran with random weights."


def read(loaded: Loaded, *, train: bool, values: bool) -> Graph:
    module = module_of(loaded)
    layers = places(module)
    obstacle: BaseException | None = None
    if not is_watched(layers) or is_on_meta(module):
        try:
            return _annotated(_read_by_shapes(loaded, layers, train, values), module)
        except (NeedsValues, ForwardError) as error:
            if isinstance(error.__cause__, RejectedError):
                raise
            obstacle = error
    progress.step(f"Running {loaded.name} to count it")
    graph = _annotated(_read_by_running(loaded, obstacle, train, values), module)
    if obstacle and _is_unseen_work(obstacle):
        graph = replace(graph, warnings=(*graph.warnings, _OUTSIDE))
    if isinstance(obstacle, ReadsValues):
        graph = replace(graph, notes=(*graph.notes, _DEPENDS))
    return graph


def _is_unseen_work(obstacle: BaseException) -> bool:
    if isinstance(obstacle.__cause__, UnseenError):
        return obstacle.__cause__.computes
    return isinstance(obstacle, LeavesTorch) or internals.NO_MEMORY in str(obstacle)


@pause_gc()
def _read_by_shapes(loaded: Loaded, layers: Sequence[Place], train: bool, values: bool) -> Graph:
    run = Run(loaded.module, shape_only=True, train=train, layers=layers)
    return run.graph(Call(loaded.args, loaded.kwargs), values=values)


def _read_by_running(
    loaded: Loaded, obstacle: BaseException | None, train: bool, values: bool
) -> Graph:
    made_up = is_on_meta(loaded.module)
    _check_room(loaded, obstacle)
    if made_up and loaded.name.startswith(("torchvision:", "timm:", "hf:")):
        source = replace(loaded.source, model=loaded.name)
        loaded, made_up = loading.load(source, "torch", run=True), False
    call = calls.filled(loaded.module, Call(loaded.args, loaded.kwargs))
    graph = Run(loaded.module, shape_only=False, train=train).graph(call, values=values)
    return replace(graph, warnings=(*graph.warnings, _MADE_UP)) if made_up else graph


def _check_room(loaded: Loaded, obstacle: BaseException | None) -> None:
    """Refuse a real run whose weights and inputs alone would take half of the free memory."""
    import psutil

    tensors = [one.tensor for one in weights.held(places(loaded.module))]
    tensors += [t for _, t in calls.named_inputs(loaded.module, Call(loaded.args, loaded.kwargs))]
    needed = sum(tensor.nbytes for tensor in tensors if tensor.is_meta)
    if needed <= psutil.virtual_memory().available // 2:
        return
    if isinstance(obstacle, ForwardError):
        raise obstacle
    reason = f" ({describe(obstacle.__cause__, 200)})" if obstacle and obstacle.__cause__ else ""
    raise LayerscopeError(
        f"{loaded.name} can't be counted by shapes alone{reason}, and running it would take over "
        f"{needed / 1e9:,.1f} GB. Use a smaller input, or fewer layers (--arg num_hidden_layers=2)."
    )


def _annotated(graph: Graph, module: Any) -> Graph:
    notes = []
    if graph.backward and not graph.backward.ops:
        notes.append("No output of the model needs a gradient, so there is no backward pass.")
    if graph.backward and internals.has_fixed_mode(module):
        notes.append("The program keeps the mode, eval or train, in which it was captured.")
    if internals.is_frozen(module):
        notes.append("A frozen script has no layers, and its constants are counted as parameters.")
    if graph.backward and any(op.op == "aten.rand" and _is_single(op) for op in graph.ops):
        notes.append(_RANDOM)
    doubts = hub.doubts(module, graph) if hub.is_transformer(module) else ()
    return replace(graph, notes=(*graph.notes, *notes), warnings=(*graph.warnings, *doubts))


def _is_single(op: Op) -> bool:
    return op.outputs[0].shape in ((), (1,))
