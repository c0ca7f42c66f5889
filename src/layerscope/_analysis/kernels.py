"""What a run's kernels show besides their times: costs, bounds and split activations."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from math import prod

from layerscope._analysis.adjacency import Adjacency
from layerscope._analysis.cost import cost
from layerscope._analysis.patterns import find_split_activations
from layerscope._records import CONTRACTIONS, Graph, Kernel, Run, Traits, main_precision

NEARLY_ALL = 0.95


def add_logged_costs(run: Run, traits: Traits) -> Run:
    """Add the MACs and the bounds that the shapes and cycles in RKNN's rows give."""
    if not traits.rockchip_npu:
        return run
    return replace(run, kernels=tuple(_with_bound(_with_macs(k)) for k in run.kernels))


def dense_channels(kernel: Kernel) -> tuple[int, int] | None:
    """Input and output channels of a dense convolution that lists its weight."""
    if kernel.kind != "convolution" or _is_transposed(kernel) or len(kernel.input_shapes) < 2:
        return None
    data, weight = kernel.input_shapes[:2]
    result = kernel.output_shapes[0] if kernel.output_shapes else None
    if not (data and weight and result and len(data) == len(weight) == len(result) == 4):
        return None
    return (data[1], result[1]) if weight[:2] == (result[1], data[1]) else None


def _is_transposed(kernel: Kernel) -> bool:
    return any(word in (kernel.op or "").lower() for word in ("transpose", "deconv"))


def _with_macs(kernel: Kernel) -> Kernel:
    """Count a MAC for each weight and output position (input position, if transposed)."""
    if kernel.kind != "convolution" or len(kernel.input_shapes) < 2 or not kernel.output_shapes:
        return kernel
    weight = kernel.input_shapes[1]
    grid = (kernel.input_shapes if _is_transposed(kernel) else kernel.output_shapes)[0]
    if not (weight and grid and len(weight) == len(grid) == 4 and grid[1] in weight[:2]):
        return kernel
    macs = prod(weight) * grid[0] * prod(grid[2:]) * kernel.calls
    return replace(kernel, macs=macs, flops=2 * macs)


def _with_bound(kernel: Kernel) -> Kernel:
    ddr, npu = numeric_detail(kernel, "ddr_cycles"), numeric_detail(kernel, "npu_cycles")
    if not (ddr or npu):
        return kernel
    bound, usage = "memory" if ddr > npu else "compute", numeric_detail(kernel, "mac_usage")
    return replace(kernel, bound=bound, efficiency=min(usage / 100, 1.0) or None)


def numeric_detail(kernel: Kernel, detail: str) -> float:
    """A number from a row's extra columns, or 0 if there is none."""
    value = kernel.details.get(detail)
    return 0.0 if value is None or isinstance(value, str) else value


def sum_kernel_macs(run: Run) -> int | None:
    """The model's MACs, if no row is missing and nearly all contractions have theirs."""
    contractions = [kernel for kernel in run.kernels if kernel.kind in CONTRACTIONS]
    weights = [(kernel.time_us or kernel.cycles or 0, kernel.macs or 0) for kernel in contractions]
    known = sum(weight for weight, macs in weights if macs)
    if run.partial or not known or known < NEARLY_ALL * sum(weight for weight, _ in weights):
        return None
    return sum(macs for _, macs in weights)


def mark_activations(kernels: Sequence[Kernel], graph: Graph | None) -> tuple[Kernel, ...]:
    """Mark the kernels that are parts of a Mish or a SiLU, by the graph or by their order."""
    functions = dict(_find_activation_chains(kernels))
    if graph:
        by_operator = defaultdict(list)
        for index, kernel in enumerate(kernels):
            if kernel.operators:
                functions.pop(index, None)
                by_operator[kernel.operators[0]].append(index)
        kernels = _mark_expanded_nodes(kernels, by_operator, graph)
        for function, parts in find_split_activations(Adjacency(graph)):
            functions |= {index: function for part in parts for index in by_operator[part]}
    return tuple(
        replace(kernel, kind="activation", function=functions[index])
        if index in functions and kernel.kind in ("activation", "elementwise")
        else kernel
        for index, kernel in enumerate(kernels)
    )


def _mark_expanded_nodes(
    kernels: Sequence[Kernel], by_operator: Mapping[int, Sequence[int]], graph: Graph
) -> list[Kernel]:
    """Give an operator's meaning to the small kernels into which a runtime expanded it."""
    marked = list(kernels)
    for op_index, indices in by_operator.items():
        op = graph.ops[op_index]
        if len(indices) > 1 and op.kind in ("activation", "normalization", "softmax"):
            for index in indices:
                if kernels[index].kind in ("activation", "elementwise", "reduction"):
                    function = op.attrs.get("function")
                    marked[index] = replace(kernels[index], kind=op.kind, function=function)
    return marked


def _find_activation_chains(kernels: Sequence[Kernel]) -> Iterator[tuple[int, str]]:
    indices = [n for n, k in enumerate(kernels) if not k.inserted and k.op != "Split"]
    steps = [_step_name(kernels[index]) for index in indices]
    for end in (position + 1 for position, step in enumerate(steps) if step == "mul"):
        for function, chain in _CHAINS:
            parts = indices[max(end - len(chain), 0) : end]
            if steps[max(end - len(chain), 0) : end] == chain and (
                function == "mish" or _is_self_gated(*(kernels[index] for index in parts))
            ):
                yield from ((index, function) for index in parts)


_CHAINS = (
    ("mish", ["softplus", "tanh", "mul"]),
    ("mish", ["exp", "add", "log", "tanh", "mul"]),
    ("silu", ["sigmoid", "mul"]),
)


def _step_name(kernel: Kernel) -> str:
    """The kernel's name in `_CHAINS`. ncnn and MNN call every multiplication BinaryOp."""
    op = kernel.name if kernel.op in (None, "unknown") else kernel.op or ""
    op = op.lower().removeprefix("aten::").removeprefix("aten.")
    if kernel.function or kernel.kind != "elementwise":
        return kernel.function or ""
    return "mul" if "mul" in op or op == "binaryop" else op


def _is_self_gated(sigmoid: Kernel, product: Kernel) -> bool:
    """Tell a SiLU from a squeeze-and-excitation gate, whose sigmoid has a smaller shape."""
    shapes = {*sigmoid.output_shapes, *product.input_shapes, *product.output_shapes}
    return bool(sigmoid.output_shapes) and len(product.input_shapes) == 2 and len(shapes) == 1


def kernels_from_graph(graph: Graph) -> tuple[Kernel, ...]:
    """Make an untimed kernel for each operator, for a model that has not run."""
    return tuple(
        Kernel(
            op.name,
            op.op,
            op.kind,
            None,
            layers=(op.path,),
            function=op.attrs.get("function"),
            operators=(index,),
            macs=found.macs if (found := cost(op)) else None,
        )
        for index, op in enumerate(graph.ops)
    )


def weights_precision(graph: Graph) -> str:
    """Return the precision in which most of the weights are computed with.

    A file may store them narrower and widen them on loading. That changes nothing here, unless
    the activations are quantised too, as then a runtime computes with the stored integers.
    """
    stored = main_precision((weight.dtype, prod(weight.shape)) for weight in graph.weights)
    factors = (t for op in graph.ops if op.kind in CONTRACTIONS for t in op.inputs[1:2])
    used = [(tensor.dtype, tensor.elements or 0) for tensor in factors if tensor.role == "weight"]
    is_quantized = "int" in stored and any(op.kind == "quantize" for op in graph.ops)
    computed = main_precision(used) if used and not is_quantized else stored
    return computed if "float" in computed else stored


def find_output_reshapes(kernels: Sequence[Kernel]) -> set[int]:
    """Find the CPU kernels with which RKNN 2 reshapes each output. They are no fall-back."""
    pairs = enumerate(pairwise(kernel.op for kernel in kernels))
    return {index for index, ops in pairs if ops == ("Reshape", "OutputOperator")}
