"""Finds the operators that Paddle Inference's kernels stand for.

It fuses operators and renames their tensors, but says which tensors each kernel reads and writes.
So a kernel is matched to the nearest operator of its type and shapes downstream of its inputs.
"""

import heapq
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from statistics import median
from typing import Any

from layerscope._analysis.adjacency import Adjacency
from layerscope._analysis.matching.by_hints import assign_kernels_to_ops
from layerscope._readers.paddle.kinds import CONSTANT
from layerscope._readers.paddle.legacy_names import OPERATORS
from layerscope._records import CONTRACTIONS, Graph, Kernel, Kind, Op
from layerscope._sessions.job import Job
from layerscope._sessions.opening import trace_job

MAX_SEARCHED = 256
"""How many operators downstream of its inputs a kernel's own is looked for."""

_INSERTED = re.compile(r"onednn_to_paddle_layout|transfer_layout|memcpy\w*|shadow_feed\w*")
_CONTRACTIONS: Mapping[str, Kind] = {
    r"\w*conv(\dd\w*)?": "convolution",
    r"fc|bmm|matmul\w*": "matmul",
    r"rnn|(fusion_|multi_)(gru|lstm)": "recurrent",
    r"self_dp_attention|multihead_matmul": "attention",
}


def _assign_predictor_calls(calls: Sequence[Mapping[str, Any]], graph: Graph) -> tuple[Kernel, ...]:
    """`calls` are the adapter's: `op`, `times_us`, and `inputs` and `outputs` as shapes by name."""
    adjacency = Adjacency(graph)
    writers: dict[str, list[int]] = {}
    taken: dict[int, int] = {}  # the kernel of each operator
    kernels: list[Kernel] = []
    hints = []
    for call in calls:
        kernel = _kernel(call)
        origins = [index for name in call["inputs"] for index in writers.get(name, ())]
        if len(origins) == 1 and _adds_bias(
            kernel, kernels[taken[origins[0]]], graph.ops[origins[0]]
        ):
            kernels[taken[origins[0]]] = _merge_bias(kernels[taken[origins[0]]], kernel)
            writers.update(dict.fromkeys(call["outputs"], origins))
            continue
        near = _downstream(origins, adjacency) if origins else range(len(graph.ops))
        found = next((p for p in near if p not in taken and _fits(kernel, graph.ops[p])), None)
        indices = [] if found is None else [found]
        taken.update(dict.fromkeys(indices, len(kernels)))
        writers.update(dict.fromkeys(call["outputs"], indices or sorted(set(origins))))
        kernels.append(kernel)
        hints.append([graph.ops[index].name for index in indices])
    return assign_kernels_to_ops(kernels, graph, hints)


def _key(op: str) -> str:
    """Today's plain name: add for onednn_op.fused_elementwise_add:7."""
    name = op.partition(":")[0].rpartition(".")[2].removeprefix("fused_").removesuffix("_")
    return OPERATORS.get(name, name) if name.startswith("elementwise") or "." not in op else name


def _kernel(call: Mapping[str, Any]) -> Kernel:
    key = _key(call["op"])
    kind, attrs = CONSTANT.get(key, ("unknown", {}))
    kind = next((k for pattern, k in _CONTRACTIONS.items() if re.fullmatch(pattern, key)), kind)
    inserted = bool(_INSERTED.fullmatch(key))
    return Kernel(
        call["op"],
        call["op"].partition(":")[0],
        "copy" if inserted else kind,
        median(call["times_us"]),
        function=attrs.get("function"),
        inserted=inserted,
        input_shapes=tuple(map(tuple, call["inputs"].values())),
        output_shapes=tuple(map(tuple, call["outputs"].values())),
    )


def _adds_bias(kernel: Kernel, product: Kernel, op: Op) -> bool:
    """The graph has a product and its bias as one operator, which Paddle may run as two."""
    unbiased = "parts" in op.attrs and len(product.input_shapes) == 2
    return unbiased and _key(kernel.op or "") == "add"


def _merge_bias(product: Kernel, add: Kernel) -> Kernel:
    return replace(
        product,
        name=f"{product.name} + {add.name}",
        time_us=(product.time_us or 0) + (add.time_us or 0),
        input_shapes=product.input_shapes + add.input_shapes[1:],
    )


def _downstream(origins: Sequence[int], adjacency: Adjacency) -> Iterator[int]:
    """In the order in which they run."""
    seen = set(origins)
    pending = sorted(seen)
    for _ in range(MAX_SEARCHED):
        if not pending:
            return
        index = heapq.heappop(pending)
        yield index
        for consumer in set(adjacency.successors(index)) - seen:
            seen.add(consumer)
            heapq.heappush(pending, consumer)


def _fits(kernel: Kernel, op: Op) -> bool:
    """A product may have taken in a transpose or a reshape, so only its sizes are compared."""
    if not op.outputs or kernel.inserted:
        return False
    if kernel.kind == "attention" and op.kind == "matmul":
        return all(tensor.role == "activation" for tensor in op.inputs)
    if kernel.kind not in CONTRACTIONS:
        same_type = _key(kernel.op or "") in (op.op.removesuffix("_"), OPERATORS.get(op.op))
        return same_type and op.outputs[0].shape in kernel.output_shapes
    read, written = (
        {prod(s or ()) for s in x} for x in (kernel.input_shapes, kernel.output_shapes)
    )
    factors = op.inputs[:1] if op.kind == "recurrent" else op.inputs[:2]
    sized = op.outputs[0].elements in written and all(t.elements in read for t in factors)
    return sized and op.kind == kernel.kind


def time_kernels(
    job: Job, graph: Graph | None, runs: int, timeout: float | None
) -> tuple[Kernel, ...]:
    assert graph is not None  # both of Paddle's formats can be read
    with trace_job(job, runs, timeout) as trace:
        return (_assign_layer_calls if job.live else _assign_predictor_calls)(trace.events, graph)


def _assign_layer_calls(calls: Sequence[Mapping[str, Any]], graph: Graph) -> tuple[Kernel, ...]:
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
            found[op.name] = _layer_kernel(op, time_us)
    return assign_kernels_to_ops(list(found.values()), graph, [[name] for name in found])


def _owner(call: Mapping[str, Any], owners: Mapping[str, Op]) -> Op | None:
    """A model that steers by its data may take another course than the one that was counted."""
    op = owners.get(call["name"])
    if op and op.name == call["name"] and call["shapes"] and op.outputs:
        return op if op.outputs[0].shape == tuple(call["shapes"][0]) else None
    return op


def _layer_kernel(op: Op, time_us: float) -> Kernel:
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
