"""Traces ONNX Runtime's fused and renamed kernels back to the operators that they came from.

The runtime builds a kernel's name from those of nodes or tensors, and keeps the names of most
tensors. Stamps in place of the names can be found again in whatever it makes of them.
"""

import tempfile
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from onnx import NodeProto, defs

from layerscope import _readers
from layerscope._analysis.adjacency import Adjacency
from layerscope._analysis.matching.by_hints import assign_kernels_to_ops, map_to_source_graph
from layerscope._analysis.matching.partitions import fill_partitions
from layerscope._logs.arrays import JsonObject
from layerscope._logs.onnxruntime import trace_kernels
from layerscope._onnx.file import onnx_files, read_structure
from layerscope._onnx.stamps import STAMP, remove_stamps, write_stamped_copy
from layerscope._records import CONTRACTIONS, Graph, Kernel, Kind
from layerscope._request import Loaded
from layerscope._sessions.job import Job
from layerscope._sessions.opening import trace_job

_MOVES = ("view", "copy")
_MAX_HOPS = 8


def _assign_by_stamps(
    kernels: Sequence[Kernel],
    nodes: Sequence[NodeProto],
    originals: Mapping[str, str],
    graph: Graph,
) -> tuple[Kernel, ...]:
    """`nodes` are the graph as the runtime rewrote it; `originals` gives each stamp's name."""
    names = {op.name for op in graph.ops} | {port.name for port in (*graph.inputs, *graph.outputs)}
    plain = names.difference(originals.values())  # the ports, and nodes in branches and loops
    known = {name: name for name in plain} | dict(originals)
    user = {name: node for node in reversed(nodes) for name in node.input}
    maker = {name: node for node in nodes for name in node.output}
    adjacency = Adjacency(graph)
    hints = [
        _find_nameless_activation(kernel, node, maker, known, adjacency)
        or _names(kernel, node, user, known)
        for kernel, node in zip(kernels, _nodes_of(kernels, nodes), strict=True)
    ]
    if partitions := [index for index, kernel in enumerate(kernels) if "part" in kernel.details]:
        hints = fill_partitions(hints, partitions, graph)
    edges = {known[name] for node in nodes for name in node.output if name in known}
    return tuple(
        replace(
            kernel,
            name=remove_stamps(kernel.name, originals),
            kind=_true_kind(kernel, graph),
            inserted=kernel.inserted or (kernel.kind in _MOVES and not kernel.layers),
        )
        for kernel in assign_kernels_to_ops(kernels, graph, hints, edges)
    )


def _true_kind(kernel: Kernel, graph: Graph) -> Kind:
    """On x86 a lone BatchNorm or channel scale is run as a depthwise Conv."""
    main = graph.ops[kernel.operators[0]].kind if kernel.operators else kernel.kind
    disguised = kernel.kind == "convolution" and main in ("normalization", "elementwise")
    return main if disguised else kernel.kind


def _nodes_of(kernels: Sequence[Kernel], nodes: Sequence[NodeProto]) -> Iterator[NodeProto | None]:
    """The body of an inlined function has no names, so its nodes go by type and order."""
    named = {node.name: node for node in nodes}
    nameless: dict[str | None, deque[NodeProto]] = defaultdict(deque)
    for node in nodes:
        if not node.name:
            nameless[node.op_type].append(node)
    for kernel in kernels:
        waiting = nameless[kernel.op]
        yield named.get(kernel.name) or (waiting.popleft() if waiting else None)


def _names(
    kernel: Kernel, node: NodeProto | None, user: Mapping[str, NodeProto], known: Mapping[str, str]
) -> list[str]:
    """The names in the kernel's own, then its results; failing those, what they go on to make."""
    texts = [kernel.name.removesuffix("_nchwc"), *(node.output if node else ())]
    for _ in range(_MAX_HOPS):
        found = [known[s] for text in texts for s in STAMP.findall(text) or [text] if s in known]
        node = user.get(node.output[0]) if node and node.output else None
        if found or node is None or kernel.kind in _MOVES:
            break
        texts = [node.name, *node.output]
    return found


def _find_nameless_activation(
    kernel: Kernel,
    node: NodeProto | None,
    maker: Mapping[str, NodeProto],
    known: Mapping[str, str],
    adjacency: Adjacency,
) -> list[str]:
    """Name the first activation after the kernel's producer, if the kernel keeps no name.

    That is so for a GELU that was fused from its parts and then moved into the blocked layout.
    """
    if kernel.kind != "activation" or node is None or node.input[0] not in maker:
        return []
    if any(STAMP.search(text) or text in known for text in (kernel.name, *node.output)):
        return []
    tensors = [known[stamp] for stamp in STAMP.findall(maker[node.input[0]].name)]
    for _ in range(_MAX_HOPS):
        ops = [adjacency.ops[n] for name in tensors for n in adjacency.consumers.get(name, ())]
        if found := [op.name for op in ops if op.kind == "activation"]:
            return found[:1]
        tensors = [t.name for op in ops if op.kind not in CONTRACTIONS for t in op.outputs]
    return []


def _select_runs(events: Sequence[JsonObject], count: int) -> list[JsonObject]:
    """Keep the last `count` runs. If their shapes differ, keep those like the median one.

    A model with random lengths does other work in each run, and times of those can't be merged.
    """
    ends = [index + 1 for index, event in enumerate(events) if event.get("name") == "model_run"]
    runs = [events[start:end] for start, end in pairwise([0, *ends])][-count:] or [events]
    typical = _output_shapes(sorted(runs, key=lambda run: run[-1].get("dur", 0))[len(runs) // 2])
    return [event for run in runs if _output_shapes(run) == typical for event in run]


def _output_shapes(run: Sequence[JsonObject]) -> list[object]:
    return list(filter(None, (event.get("args", {}).get("output_type_shape") for event in run)))


def time_kernels(
    job: Job, graph: Graph | None, runs: int, timeout: float | None
) -> tuple[Kernel, ...]:
    model: Loaded = job.context
    with tempfile.TemporaryDirectory(prefix="layerscope-") as folder:
        path, originals = write_stamped_copy(job.files[0], Path(folder))
        with trace_job(replace(job, files=onnx_files(path)), runs, timeout) as trace:
            if not trace.events:
                return trace.kernels
            nodes = list(read_structure(trace.optimized).graph.node) if trace.optimized else []
    timed = trace_kernels(_select_runs(trace.events, runs))
    if provider := job.options.get("provider"):
        timed = _mark_delegated(timed, trace.events, f"{provider}ExecutionProvider")
    ran = graph if graph and model is job.loaded else _readers.read(model)
    kernels = _assign_by_stamps(timed, nodes, originals, ran)
    return kernels if graph is None or ran is graph else map_to_source_graph(kernels, ran, graph)


def _mark_delegated(
    kernels: Sequence[Kernel], events: Sequence[Mapping[str, Any]], provider: str
) -> tuple[Kernel, ...]:
    """Mark what the provider ran. A kernel of no standard type is a part that it compiled."""
    taken = {
        event["name"].removesuffix("_kernel_time")
        for event in events
        if event.get("args", {}).get("provider") == provider
    }

    def mark(index: int, kernel: Kernel) -> Kernel:
        details = {**kernel.details, "delegated": float(kernel.name in taken)}
        if kernel.name in taken and not (defs.has(kernel.op or "") or STAMP.search(kernel.name)):
            return replace(
                kernel, kind="unknown", function=None, details={**details, "part": index}
            )
        return replace(kernel, details=details)

    return tuple(mark(index, kernel) for index, kernel in enumerate(kernels))
