"""Reduces a graph from any framework to the steps that a runtime would run.

Work on weights alone is left out, and a function that an exporter wrote in parts is one step.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from layerscope._records import Graph, Op, Shape, Tensor

# fmt: off
_SPELLINGS = {
    "multiply": "mul", "elementwise_mul": "mul", "subtract": "sub", "rsub": "sub", "divide": "div",
    "true_divide": "div", "elementwise_add": "add", "sum": "add", "square": "pow", "rsqrt": "sqrt",
    "reciprocal": "div", "cat": "concat", "stack": "concat", "roll": "concat",
    "constant_pad_nd": "pad", "padding": "pad", "reducemean": "mean", "permute": "transpose",
    "reducel2": "l2 norm", "linalg_vector_norm": "l2 norm", "p_norm": "l2 norm",
    **dict.fromkeys(("split", "split_with_sizes", "unsafe_split", "unbind", "select", "crop",
        "gather", "embedding", "index", "index_select", "strided_slice"), "slice"),
}
# fmt: on
_NO_WORK = ("clone", "contiguous", "dropout", "identity")
"""A copy that makes a transposed view contiguous is the work of that transposition."""

_PATTERNS: Mapping[str, Sequence[tuple[str, tuple[str, ...]]]] = {
    "sigmoid": [("silu", ("mul",))],
    "hardsigmoid": [("hardswish", ("mul",))],
    "softplus": [("mish", ("tanh", "mul"))],
    "div": [("gelu", ("erf", "add", "mul", "mul")), ("gelu", ("erf", "add", "mul"))],
    "pow": [
        ("rms norm", ("mean", "add", "sqrt", *last))
        for last in (("div", "mul", "mul"), ("div", "mul"), ("mul", "mul"))
    ],
    "mean": [("layer norm", ("sub", "pow", "mean", "add", "sqrt", "div", "mul", "add"))],
}
"""By its first part: each function, and the parts that follow. It has one input and one result."""


@dataclass(slots=True, eq=False)
class Step:
    """`name` is a function or a plain operator's name, and `operators` are places in the graph.

    `sources` make the tensors of `data`; None stands for an input of the model. A step that
    `is_view` moves no data.
    """

    name: str
    op: Op
    operators: list[int]
    data: list[Tensor]
    sources: "list[Step | None]"
    shape: Shape
    is_view: bool = False
    users: "list[Step]" = field(default_factory=list)


def list_steps(graph: Graph) -> list[Step]:
    """List the steps in running order. An operator without known shapes has none."""
    makers: dict[str, Step | None] = {}
    fixed: set[str] = set()
    steps = []
    for index, op in enumerate(graph.ops):
        data = [t for t in op.inputs if t.role == "activation" and t.name not in fixed]
        if not data or not op.outputs or op.outputs[0].role != "activation":
            fixed.update([tensor.name for tensor in op.outputs])
            continue
        sources = [makers.get(t.name) or makers.get(t.base or "") for t in data]
        name = op.attrs.get("function") or _plain_name(op.op)
        shape = op.outputs[0].shape
        if shape is None or any(tensor.shape is None for tensor in op.inputs):
            step = None
        elif _is_identity(name, op, data):
            step = sources[0]
        else:
            is_view = op.kind == "view" and name not in ("slice", "transpose")
            step = Step(name, op, [index], data, sources, shape, is_view)
            steps.append(step)
            for source in sources:
                if source:
                    source.users.append(step)
        for tensor in op.outputs:
            makers[tensor.name] = step
    merged: set[Step] = set()
    for step in steps:
        if step.name in _PATTERNS and step not in merged:
            merged.update(_merge(step))
    return [step for step in steps if step not in merged] if merged else steps


@cache
def _plain_name(op: str) -> str:
    """Name an operator alike for all frameworks: "aten.mul_" and "Mul" are "mul"."""
    name = op.lower().replace("::", ".").rpartition(".")[2].rstrip("_")
    return _SPELLINGS.get(name, name)


def _is_identity(name: str, op: Op, data: Sequence[Tensor]) -> bool:
    keeps_shape = data[0].shape == op.outputs[0].shape and "order" not in op.attrs
    return name in _NO_WORK or (keeps_shape and (op.kind == "view" or name in ("pad", "slice")))


def _merge(first: Step) -> list[Step]:
    """Merge into a step the further parts of a function that it begins, and return those."""
    for function, names in _PATTERNS[first.name]:
        parts = [first]
        for name in names:
            if not (user := next((u for u in parts[-1].users if u.name == name), None)):
                break
            parts.append(user)
        else:
            if _is_function_of_input(parts):
                return _absorb(function, parts)
    return []


def _is_function_of_input(parts: Sequence[Step]) -> bool:
    """Whether the parts read the first one's input again, nothing else, and have one result."""
    start = parts[0].sources[0]
    outside = [s for part in parts[1:] for s in part.sources if s not in parts]
    halved = [s for s in outside if s and s.name == "mul" and s.sources == [start]]  # GELU's x / 2
    is_closed = all(user in parts for part in parts[:-1] for user in part.users)
    return bool(outside) and is_closed and all(s is start or s in halved for s in outside)


def _absorb(function: str, parts: list[Step]) -> list[Step]:
    first, *rest = parts
    start, last = first.sources[0], parts[-1]
    rest += [s for part in rest for s in part.sources if s and s is not start and s not in parts]
    first.name, first.shape, first.users = function, last.shape, last.users
    first.operators += [index for part in rest for index in part.operators]
    for user in last.users:
        user.sources = [first if source is last else source for source in user.sources]
    if start:
        start.users = [user for user in start.users if user not in rest]
    return rest
