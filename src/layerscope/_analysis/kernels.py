"""What kernels say of themselves, beyond their times: costs, limits and split activations."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from math import prod

from layerscope._analysis.chips import as_precision
from layerscope._analysis.cost import cost
from layerscope._analysis.patterns import Links, split_activations
from layerscope._records import CONTRACTIONS, Graph, Kernel, Run

NEARLY_ALL = 0.95


def add_logged_costs(run: Run) -> Run:
    """RKNN's rows list their weights' shapes, which give MACs, and say what limits them."""
    if not run.runtime.startswith("rknn"):
        return run
    return replace(run, kernels=tuple(_with_limit(_with_macs(k)) for k in run.kernels))


def channels(kernel: Kernel) -> tuple[int, int] | None:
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
    """Each weight meets each output position once; each input position, if transposed."""
    if kernel.kind != "convolution" or len(kernel.input_shapes) < 2 or not kernel.output_shapes:
        return kernel
    weight = kernel.input_shapes[1]
    grid = (kernel.input_shapes if _is_transposed(kernel) else kernel.output_shapes)[0]
    if not (weight and grid and len(weight) == len(grid) == 4 and grid[1] in weight[:2]):
        return kernel
    macs = prod(weight) * grid[0] * prod(grid[2:]) * kernel.calls
    return replace(kernel, macs=macs, flops=2 * macs)


def _with_limit(kernel: Kernel) -> Kernel:
    ddr, npu = figure(kernel, "ddr_cycles"), figure(kernel, "npu_cycles")
    if not (ddr or npu):
        return kernel
    bound, usage = "memory" if ddr > npu else "compute", figure(kernel, "mac_usage")
    return replace(kernel, bound=bound, efficiency=min(usage / 100, 1.0) or None)


def figure(kernel: Kernel, detail: str) -> float:
    """A number among a row's further columns; 0 where there is none."""
    value = kernel.details.get(detail)
    return 0.0 if value is None or isinstance(value, str) else value


def sum_kernel_macs(run: Run) -> int | None:
    """The model's MACs, where the rows are whole and nearly all products have theirs."""
    products = [kernel for kernel in run.kernels if kernel.kind in CONTRACTIONS]
    weights = [(kernel.time_us or kernel.cycles or 0, kernel.macs or 0) for kernel in products]
    known = sum(weight for weight, macs in weights if macs)
    if run.partial or not known or known < NEARLY_ALL * sum(weight for weight, _ in weights):
        return None
    return sum(macs for _, macs in weights)


def mark_activations(kernels: Sequence[Kernel], graph: Graph | None) -> tuple[Kernel, ...]:
    """Marks the kernels that are the parts of a Mish or a SiLU, by the graph or by their order."""
    functions = dict(_in_sequence(kernels))
    if graph:
        by_operator = defaultdict(list)
        for number, kernel in enumerate(kernels):
            if kernel.operators:
                functions.pop(number, None)
                by_operator[kernel.operators[0]].append(number)
        for function, places in split_activations(Links(graph)):
            functions |= {number: function for place in places for number in by_operator[place]}
    return tuple(
        replace(kernel, kind="activation", function=functions[number])
        if number in functions and kernel.kind in ("activation", "elementwise")
        else kernel
        for number, kernel in enumerate(kernels)
    )


def _in_sequence(kernels: Sequence[Kernel]) -> Iterator[tuple[int, str]]:
    numbers = [n for n, k in enumerate(kernels) if not k.inserted and k.op != "Split"]
    steps = [_step(kernels[number]) for number in numbers]
    for end in (at + 1 for at, step in enumerate(steps) if step == "mul"):
        for function, chain in _CHAINS:
            parts = numbers[max(end - len(chain), 0) : end]
            if steps[max(end - len(chain), 0) : end] == chain and (
                function == "mish" or _gates_itself(*(kernels[number] for number in parts))
            ):
                yield from ((number, function) for number in parts)


_CHAINS = (
    ("mish", ["softplus", "tanh", "mul"]),
    ("mish", ["exp", "add", "log", "tanh", "mul"]),
    ("silu", ["sigmoid", "mul"]),
)


def _step(kernel: Kernel) -> str:
    """ncnn and MNN call every product BinaryOp."""
    op = kernel.name if kernel.op in (None, "unknown") else kernel.op or ""
    op = op.lower().removeprefix("aten::").removeprefix("aten.")
    if kernel.function or kernel.kind != "elementwise":
        return kernel.function or ""
    return "mul" if "mul" in op or op == "binaryop" else op


def _gates_itself(sigmoid: Kernel, product: Kernel) -> bool:
    """A squeeze-and-excitation gate is a sigmoid and a product too, but of a smaller shape."""
    shapes = {*sigmoid.output_shapes, *product.input_shapes, *product.output_shapes}
    return bool(sigmoid.output_shapes) and len(product.input_shapes) == 2 and len(shapes) == 1


def kernels_from_graph(graph: Graph) -> tuple[Kernel, ...]:
    """A kernel for each operator, with no time: what is known of a model before it runs."""
    return tuple(
        Kernel(
            op.name,
            op.op,
            op.kind,
            None,
            layers=(op.path,),
            function=op.attrs.get("function"),
            operators=(place,),
            macs=found.macs if (found := cost(op)) else None,
        )
        for place, op in enumerate(graph.ops)
    )


def weights_precision(graph: Graph) -> str:
    """That of most of the parameters."""
    elements: Counter[str] = Counter()
    for weight in graph.weights:
        elements[as_precision(weight.dtype) or "float32"] += prod(weight.shape)
    return max(elements, key=elements.__getitem__, default="float32")


def find_output_reshapes(kernels: Sequence[Kernel]) -> set[int]:
    """RKNN 2 gives each output its shape back on the CPU, which is no fall-back."""
    pairs = enumerate(pairwise(kernel.op for kernel in kernels))
    return {number for number, ops in pairs if ops == ("Reshape", "OutputOperator")}
