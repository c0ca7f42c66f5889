"""Times ncnn's layers. A conversion loses their names, so those are paired by order and size."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from statistics import median

from layerscope._analysis.matching.by_hints import assign_kernels_to_ops
from layerscope._analysis.matching.by_order import MatchKey, assign_paired_kernels, pair_by_order
from layerscope._logs.kinds import classify
from layerscope._readers.ncnn.param import Layer, read_layers
from layerscope._records import Graph, Kernel, Op
from layerscope._sessions.job import Job
from layerscope._sessions.opening import trace_job


def time_kernels(
    job: Job, graph: Graph | None, runs: int, timeout: float | None
) -> tuple[Kernel, ...]:
    layers = {layer.tops[0]: layer for layer in read_layers(job.files[0])}
    with trace_job(job, runs, timeout) as trace:
        rows = [(layers[row["blob"]], row) for row in trace.events]
    timed = [_kernel(layer, row["times"], row.get("delegated")) for layer, row in rows] or list(
        trace.kernels
    )
    if graph and not job.converted:
        return assign_kernels_to_ops(timed, graph, [[kernel.name] for kernel in timed])
    if graph is None:
        return tuple(timed)
    logged = [prod(k.output_shapes[0] or ()) if k.output_shapes else None for k in trace.kernels]
    sizes = [row["elements"] for _, row in rows] or logged  # benchncnn prints shapes
    weights = {layer.name: _weight_count(layer) for layer in layers.values()}
    keys = [
        MatchKey(kernel.kind, (size, weights.get(kernel.name)))
        for kernel, size in zip(timed, sizes, strict=True)
    ]
    pairs = pair_by_order(keys, [_match_key(op) for op in graph.ops])
    hints = [[graph.ops[pairs[n]].name] if n in pairs else [] for n in range(len(timed))]
    return assign_paired_kernels(timed, graph, hints)


def _kernel(layer: Layer, times: Sequence[float], delegated: bool | None) -> Kernel:
    kind, function = classify(layer.type, layer.name)
    kernel = Kernel(layer.name, layer.type, kind, median(times), function=function)
    if delegated is not None:
        unit = "GPU" if delegated else "CPU"
        kernel = replace(kernel, unit=unit, details={"delegated": float(delegated)})
    # Split only hands one blob to several readers.
    return replace(kernel, kind="view", inserted=True) if layer.type == "Split" else kernel


def _weight_count(layer: Layer) -> int | None:
    """pnnx may write a 1x1 convolution as a product, so both go by their weights."""
    keys = [6] if "onvolution" in layer.type else [2] if layer.type == "InnerProduct" else []
    if layer.type == "Gemm" and layer.integer(5):  # B is a constant, of N by K
        keys = [8, 9]
    return prod(map(layer.integer, keys)) if keys else None


def _match_key(op: Op) -> MatchKey | None:
    if not op.outputs or op.outputs[0].role != "activation":
        return None
    stored = [one.elements or 0 for one in op.inputs if one.role != "activation"]
    weights = max(stored, default=None) if op.kind in ("convolution", "matmul") else None
    return MatchKey(op.kind, (op.outputs[0].elements, weights))
