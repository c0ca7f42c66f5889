"""Counts a graph, and builds the Model that a report holds."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import repeat
from math import prod
from typing import NamedTuple

from layerscope._analysis.cost import cost, total_bytes, traffic
from layerscope._analysis.layers import build_layers
from layerscope._analysis.memory import live_bytes
from layerscope._base.gc import pause_gc
from layerscope._records import (
    Backward,
    DecodeStep,
    Decoding,
    Graph,
    Model,
    Op,
    Operator,
    Port,
    Prediction,
    Totals,
    Training,
    Uncounted,
    Weight,
)

OPTIMIZER_STATES = {"sgd": 0, "sgd_momentum": 1, "adam": 2}
"""Tensors that each optimiser keeps for a trainable parameter, in that parameter's dtype."""


class Predicted(NamedTuple):
    """A prediction, and each operator's part. A fused operator's is with the one before it."""

    prediction: Prediction
    operators_us: Sequence[float]


@pause_gc()
def analyse(
    graph: Graph, *, list_weights: bool = False, predicted: Predicted | None = None
) -> Model:
    live = live_bytes(graph)
    sources: dict[str, str] = {}
    times = predicted.operators_us if predicted else repeat(None)
    operators = tuple(map(_operator, graph.ops, live, repeat(sources), times))
    layers = build_layers(graph, operators)
    peak = None if None in live else max(operators, key=lambda o: o.live_bytes or 0, default=None)
    params = [weight for weight in graph.weights if not weight.buffer]
    trainable = [weight for weight in params if weight.trainable]
    by_dtype: Counter[str] = Counter()
    for weight in graph.weights:
        by_dtype[weight.dtype] += weight.bytes
    return Model(
        name=graph.name,
        framework=graph.framework,
        inputs=tuple(Port(t.name, t.shape, t.dtype) for t in graph.inputs),
        outputs=tuple(Port(sources.get(t.name, t.name), t.shape, t.dtype) for t in graph.outputs),
        totals=Totals(
            params=layers[0].params,
            trainable_params=_elements(trainable),
            buffers=_elements(weight for weight in graph.weights if weight.buffer),
            macs=layers[0].macs or 0,
            flops=layers[0].flops or 0,
            weight_bytes=by_dtype.total(),
            peak_activation_bytes=_peak_bytes(graph, peak),
            bytes_read=layers[0].bytes_read,
            bytes_written=layers[0].bytes_written,
        ),
        uncounted=_uncounted(graph, operators),
        layers=layers,
        operators=operators,
        weights=graph.weights if list_weights else (),
        weight_bytes_by_dtype=dict(by_dtype.most_common()),
        peak_layer=peak.path if peak else None,
        training=_training(graph.backward, trainable) if graph.backward else None,
        decoding=_decoding(graph.decode) if graph.decode else None,
        notes=graph.notes,
        warnings=graph.warnings
        + _nonfinite_warnings(graph.weights)
        + _denormal_warnings(graph.weights),
        prediction=predicted.prediction if predicted else None,
    )


def _operator(op: Op, live: int | None, sources: dict[str, str], time: float | None) -> Operator:
    """Cost an operator, and add its outputs to `sources`.

    `sources` maps a tensor to the output that holds its latest values. That is the tensor itself,
    until an in-place operator writes to it. A view that no operator made leads to its owner.
    """
    inputs = tuple([sources.get(t.name) or t.base or t.name for t in op.inputs])
    for tensor in op.outputs:
        sources[tensor.name] = tensor.name
        if tensor.base and op.kind != "view":
            sources[tensor.base] = tensor.name
    macs, flops = cost(op) or (None, None)
    read, written = traffic(op)
    return Operator(
        name=op.name,
        op=op.op,
        kind=op.kind,
        path=op.path,
        settings=_settings(op) if op.attrs or op.repeat != 1 else "",
        input_shapes=tuple([tensor.shape for tensor in op.inputs]),
        output_shapes=tuple([tensor.shape for tensor in op.outputs]),
        macs=macs,
        flops=flops,
        bytes_read=read,
        bytes_written=written,
        live_bytes=live,
        function=op.attrs.get("function"),
        inputs=inputs,
        outputs=tuple([tensor.name for tensor in op.outputs]),
        dtype=op.outputs[0].dtype if op.outputs else None,
        predicted_us=None if macs is None else time,
    )


def _settings(op: Op) -> str:
    """Such as "k3x3 s2 g32": kernel, and stride, dilation and groups where they are not 1."""
    attrs, parts = op.attrs, []
    if "kernel" in attrs:
        parts.append("k" + "x".join(map(str, attrs["kernel"])))
        for name in ("stride", "dilation"):
            steps = attrs.get(name) or (1,)
            if max(steps) > 1:
                shown = steps if len(set(steps)) > 1 else steps[:1]
                parts.append(name[0] + "x".join(map(str, shown)))
    if attrs.get("groups", 1) > 1:
        parts.append(f"g{attrs['groups']}")
    if "heads" in attrs:
        parts.append(f"h{attrs['heads']}")
    if op.repeat != 1:
        parts.append(f"x{op.repeat}")
    return " ".join(parts)


def _peak_bytes(graph: Graph, peak: Operator | None) -> int | None:
    if not graph.ops:
        return total_bytes(graph.inputs)
    return peak.live_bytes if peak else None


def _elements(weights: Iterable[Weight]) -> int:
    return sum(prod(weight.shape) for weight in weights)


def _uncounted(graph: Graph, operators: Sequence[Operator]) -> tuple[Uncounted, ...]:
    names = Counter(operator.op for operator in operators if operator.macs is None)
    for phase in (graph.backward, graph.decode):
        if phase:
            more = [op.op for op in phase.ops if op.op not in names and cost(op) is None]
            names.update(more)
    return tuple(Uncounted(*entry) for entry in names.most_common())


def _training(backward: Backward, trainable: Sequence[Weight]) -> Training:
    gradients = sum(weight.bytes for weight in trainable)
    return Training(
        backward_macs=sum(part.macs for part in map(cost, backward.ops) if part),
        saved_activation_bytes=total_bytes(backward.saved),
        gradient_bytes=gradients,
        optimizer_bytes={name: states * gradients for name, states in OPTIMIZER_STATES.items()},
    )


def _decoding(step: DecodeStep) -> Decoding:
    costs = [part for part in map(cost, step.ops) if part]
    return Decoding(
        context=step.context,
        kv_cache_bytes=total_bytes(step.cache),
        step_macs=sum(part.macs for part in costs),
        step_flops=sum(part.flops for part in costs),
    )


def _nonfinite_warnings(weights: Sequence[Weight]) -> tuple[str, ...]:
    return tuple(
        f"{weight.name} holds {values.nans:,} NaN and {values.infinities:,} infinite values."
        for weight in weights
        if (values := weight.values) and (values.nans or values.infinities)
    )


def _denormal_warnings(weights: Sequence[Weight]) -> tuple[str, ...]:
    counts = Counter(
        {w.name: w.values.denormals for w in weights if w.values and w.values.denormals}
    )
    if not counts:
        return ()
    worst = ", ".join(f"{count:,} in {name}" for name, count in counts.most_common(3))
    return (
        f"The weights hold {counts.total():,} denormal values ({worst}). Many CPUs compute with "
        "these tiny numbers far more slowly. Set them to 0.",
    )
