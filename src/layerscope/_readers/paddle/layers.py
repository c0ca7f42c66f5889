"""A paddle.nn.Layer or paddle.Model: loading it, and reading it by running it once."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

import paddle

from layerscope._base import units as units
from layerscope._base.errors import LayerscopeError
from layerscope._base.lock import model_lock
from layerscope._readers import blame
from layerscope._readers.paddle import calls
from layerscope._readers.paddle.backward import backward_of
from layerscope._readers.paddle.calls import Call, dtype_name
from layerscope._readers.paddle.graph import build_ops
from layerscope._readers.paddle.ports import bind
from layerscope._readers.paddle.state import evaluating, has_values, is_statistic
from layerscope._readers.paddle.tracer import Observer, Sublayer, Tracer, list_sublayers
from layerscope._records import Graph, Weight, storage_bytes
from layerscope._request import Array, Loaded, Port, Source
from layerscope._request.binding import require_sizes
from layerscope._worker.paddle_errors import describe_paddle_error


class _LayerTensor(NamedTuple):
    name: str
    path: str
    tensor: paddle.Tensor
    buffer: bool


def load(source: Source, *, run: bool) -> Loaded:
    layer = source.model.network if isinstance(source.model, paddle.Model) else source.model
    _check_layer(layer, source)
    if source.checkpoint:
        from layerscope._readers.paddle.checkpoint import with_checkpoint

        layer = with_checkpoint(layer, source.checkpoint, source.trust)
    with evaluating(layer):
        (args, kwargs), notes = _build_call(layer, source)
        if source.batch:
            args, kwargs = calls.with_batch((args, kwargs), source.batch)
    return Loaded(type(layer).__name__, "paddle", source, None, layer, args, kwargs, notes=notes)


def _check_layer(layer: paddle.nn.Layer, source: Source) -> None:
    for flag in ("arg", "pretrained", "class_"):
        if getattr(source, flag):
            raise LayerscopeError(
                f"--{flag.rstrip('_')} does not apply to a Paddle layer that is already built. "
                "Name its class (net.py:Name) and give the constructor's arguments with --arg."
            )
    if type(layer).__name__.endswith("TranslatedLayer"):
        raise LayerscopeError(
            "A layer from paddle.jit.load runs as one opaque program. "
            "Give the path of its .json or .pdmodel file instead."
        )
    if paddle.in_dynamic_mode() and not all(
        parameter._is_initialized() or 0 in parameter.shape for parameter in layer.parameters()
    ):
        raise LayerscopeError(
            f"{type(layer).__name__} has parameters with no values, and a Paddle layer is counted "
            "by running it. Build it outside paddle.LazyGuard."
        )


def _build_call(layer: paddle.nn.Layer, source: Source) -> tuple[Call, tuple[str, ...]]:
    extra = dict(source.kwargs or {})
    if source.args is not None or (extra and not source.inputs):
        return (tuple(source.args or ()), extra), ()
    specs = source.inputs
    notes: tuple[str, ...] = ()
    if not specs:
        require_sizes(binding := bind(_declared_inputs(layer, source.model), Source(None)))
        specs = tuple(replace(spec, name=None) for spec in binding.specs.values())
        notes = tuple(binding.notes)
    args, kwargs = calls.from_specs(layer, specs)
    untyped = any(spec.dtype is None for spec in specs)
    if untyped and _has_embedding(layer) and not _accepts(layer, args, {**kwargs, **extra}):
        tokens = calls.from_specs(layer, specs, "int64")
        if _accepts(layer, tokens[0], {**tokens[1], **extra}):
            args, kwargs = tokens
            notes += ("Inputs with no data type were taken as int64, for the model's embedding.",)
    return (args, {**kwargs, **extra}), notes


def _declared_inputs(layer: paddle.nn.Layer, model: paddle.Model) -> list[Port]:
    """The InputSpecs of a paddle.Model or of a forward under to_static."""
    specs = model._inputs if model is not layer else getattr(layer.forward, "_input_spec", None)
    if not specs or not all(getattr(spec, "shape", None) for spec in specs):
        raise LayerscopeError(
            f"{type(layer).__name__} does not say what input it takes. Give its shape with the "
            "batch, such as --input 1x3x224x224, or (1, 3, 224, 224) in Python."
        )
    return [
        Port.of(spec.name or f"input_{index}", spec.shape, dtype_name(spec.dtype))
        for index, spec in enumerate(specs)
    ]


def _has_embedding(layer: paddle.nn.Layer) -> bool:
    return any(isinstance(sub, paddle.nn.Embedding) for sub in layer.sublayers(include_self=True))


def _accepts(layer: paddle.nn.Layer, args: Sequence[object], kwargs: dict[str, object]) -> bool:
    try:
        Tracer(list_sublayers(layer)).run(args, kwargs)
    except Exception:  # the run that is counted says what is wrong
        return False
    return True


def read(
    loaded: Loaded, *, train: bool = False, values: bool = False, observer: Observer | None = None
) -> Graph:
    with model_lock:
        try:
            return _read(loaded, train, values, observer, gradients=False)
        except LayerscopeError:  # the model may take a gradient in its forward pass
            return _read(loaded, train, values, observer, gradients=True)


def _read(
    loaded: Loaded, train: bool, values: bool, observer: Observer | None, gradients: bool
) -> Graph:
    layer, layers = loaded.module, list_sublayers(loaded.module)
    tracer, held = Tracer(layers, observer), list(_layer_tensors(layers))
    for entry in held:
        tracer.given(entry.tensor, entry.name, "weight")
    named = calls.named_inputs(layer, (loaded.args, dict(loaded.kwargs)))
    inputs = [tracer.given(tensor, name, "activation") for name, tensor in named]
    with evaluating(layer, train=train, gradients=gradients):
        try:
            outputs = tracer.run(loaded.args, loaded.kwargs)
        except LayerscopeError:
            raise
        except (Exception, SystemExit) as error:
            raise LayerscopeError(_failure_message(loaded.name, named, tracer, error)) from error
    ops, ins, outs = build_ops(tracer.nodes, inputs, outputs)
    weights = tuple(_weight(entry, values) for entry in held)
    backward = backward_of(ops, [w.name for w in weights if w.trainable]) if train else None
    return Graph(loaded.name, "paddle", ops, ins, outs, weights, tuple(tracer.modules()), backward)


def _failure_message(
    name: str, named: Sequence[tuple[str, paddle.Tensor]], tracer: Tracer, error: BaseException
) -> str:
    given = ", ".join(f"{key}={units.shape(tensor.shape)}" for key, tensor in named) or "none"
    where = ""
    if (failure := tracer.failure) and failure.sublayer.path:
        path, _, layer = failure.sublayer
        where = f" in {path} ({type(layer).__name__}, given {units.shapes(failure.input_shapes)})"
    advice = "Check the shape and data type of --input, which includes the batch."
    if not blame.is_input_error(error):
        advice = blame.advise_on_model_error(error)
    return f"{name} failed on the input {given}{where}: {describe_paddle_error(error)}. {advice}"


def _layer_tensors(layers: Sequence[Sublayer]) -> Iterator[_LayerTensor]:
    """Each parameter and buffer once, under the first layer that has it."""
    seen: set[int] = set()
    for path, _, layer in layers:
        for table in (layer._parameters, layer._buffers):
            for name, tensor in table.items():
                buffer = table is layer._buffers
                if id(tensor) not in seen and (
                    has_values(tensor) if buffer else tensor is not None
                ):
                    seen.add(id(tensor))
                    buffer = buffer or is_statistic(layer, tensor)
                    yield _LayerTensor(f"{path}.{name}" if path else name, path, tensor, buffer)


def _weight(entry: _LayerTensor, values: bool) -> Weight:
    name, path, tensor, buffer = entry
    shape, dtype, statistics = tuple(tensor.shape), dtype_name(tensor.dtype), None
    if values and has_values(tensor):
        from layerscope._analysis.weights import weight_values

        statistics = weight_values(_array(tensor))
    trainable = not buffer and not tensor.stop_gradient
    nbytes = storage_bytes(prod(shape), dtype) or 0
    return Weight(name, path, shape, dtype, nbytes, buffer, trainable, statistics)


def _array(tensor: paddle.Tensor) -> Array:
    """Convert to numpy. bfloat16 and float8, which numpy lacks, become float32."""
    narrow = dtype_name(tensor.dtype) in ("bfloat16", "float8")
    array: Array = (tensor.detach().astype("float32") if narrow else tensor).numpy()
    return array


def feeds(loaded: Loaded) -> dict[str, Array]:
    named = calls.named_inputs(loaded.module, (loaded.args, dict(loaded.kwargs)))
    return {name: _array(tensor) for name, tensor in named}
