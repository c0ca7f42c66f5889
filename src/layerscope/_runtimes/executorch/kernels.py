"""Kernels from ExecuTorch's events, which name an operator's type but not its layer.

The program is asked, when it is made, which modules each of its calls came from. XNNPACK runs
the operators of one call in their order, less those that it fuses.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from statistics import median
from typing import Any, NamedTuple

from layerscope._analysis.matching.by_order import (
    MatchKey,
    assign_paired_kernels,
    pair_by_mark,
    pair_by_order,
)
from layerscope._logs.kinds import classify, xnnpack_dtype
from layerscope._records import CONTRACTIONS, Graph, Kernel, Kind, Op
from layerscope._sessions.job import Job
from layerscope._sessions.opening import trace_job

_DELEGATE, _NATIVE = "DELEGATE_CALL", "native_call_"
_CLAMPS = ("relu", "relu6", "clip")


class Step(NamedTuple):
    """An operator of the program, and the module that it came from."""

    op: str
    path: str


Calls = Mapping[str, Sequence[Sequence[Sequence[str]]]]
"""For the name of an event, the steps of each call that gives one, in order."""


def calls_of(module: Any) -> Calls:
    calls = defaultdict(list)
    for node in module.graph.nodes:
        if str(node.target) == "executorch_call_delegate":
            inner = getattr(module, node.args[0].target).original_module.graph.nodes
            calls[_DELEGATE].append([_step(one) for one in inner if _is_operator(one)])
        elif _is_operator(node):
            calls[_NATIVE + node.target.__name__].append([_step(node)])
    return calls


def _is_operator(node: Any) -> bool:
    return node.op == "call_function" and hasattr(node.target, "_schema")


def _step(node: Any) -> Step:
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    path = str(stack[-1][0]) if stack else ""
    if any(str(owner).endswith("capture.Flat") for _, owner in stack):
        path = path.partition(".")[2]
    return Step(node.target._schema.name.partition("::")[2], path)


def _build_kernels(
    runs: Sequence[Sequence[Sequence[Any]]], calls: Calls, graph: Graph | None
) -> tuple[Kernel, ...]:
    """`runs` holds each run's events as [instruction, name, microseconds]."""
    instructions = list(_instructions(runs))
    counts, seen = Counter(name for name, _ in instructions), Counter[str]()
    kernels: list[Kernel] = []
    steps: list[Step] = []
    origins: dict[int, int] = {}
    for name, timed in instructions:
        known = len(calls.get(name, ())) == counts[name]
        own = [Step(*step) for step in calls[name][seen[name]]] if known else []
        seen[name] += 1
        timed = [_mark_inserted(kernel, own) for kernel in timed] if own else timed
        pairs = (
            _pair_within_delegate(timed, own)
            if name == _DELEGATE
            else dict.fromkeys(range(len(own)), 0)
        )
        origins |= {len(kernels) + kernel: len(steps) + step for kernel, step in pairs.items()}
        kernels += timed
        steps += own
    return tuple(kernels) if graph is None else _assign_to_layers(kernels, origins, steps, graph)


def _instructions(runs: Sequence[Sequence[Sequence[Any]]]) -> Iterator[tuple[str, list[Kernel]]]:
    """A delegate that timed nothing inside itself is one kernel."""
    order = [event[:2] for event in runs[-1]]
    alike = [run for run in runs if [event[:2] for event in run] == order]
    events = [
        (instruction, name, median(run[place][2] for run in alike))
        for place, (instruction, name) in enumerate(order)
        if name not in ("OPERATOR_CALL", "Method::execute")
    ]
    for _, group in groupby(events, key=lambda event: event[0]):
        *inner, call = ((name, time) for _, name, time in group)
        yield call[0], [_kernel(*event) for event in inner or [call]]


def _kernel(name: str, time_us: float) -> Kernel:
    op = name.removeprefix(_NATIVE).partition(" #")[0]
    kind, function = classify(op.partition(" (")[0])
    unit = None if name == _DELEGATE else "CPU"
    return Kernel(name, op, kind, time_us, function=function, unit=unit, dtype=xnnpack_dtype(op))


def _mark_inserted(kernel: Kernel, steps: Sequence[Step]) -> Kernel:
    """A change of layout or of type that the model did not ask for is the runtime's own."""
    asked = {"Transpose": "permute_copy", "Convert": "_to_copy"}.get(kernel.name.split()[0])
    inserted = asked is not None and all(step.op != asked for step in steps)
    return replace(kernel, inserted=inserted or kernel.kind == "quantize")


def _pair_within_delegate(kernels: Sequence[Kernel], steps: Sequence[Step]) -> dict[int, int]:
    def match_key(kind: Kind, function: str | None) -> MatchKey:
        return MatchKey(kind, "clip" if function in _CLAMPS else function)

    ours = [None if one.inserted else match_key(one.kind, one.function) for one in kernels]
    theirs = [match_key(*classify(step.op)) for step in steps]
    pairs = pair_by_order(ours, theirs)
    # Two clamps may run as one: that is no doubt while they are of one layer.
    for (first, start), (last, end) in pairwise(sorted(pairs.items())):
        for number in range(first + 1, last):
            alike = [place for place in range(start + 1, end) if theirs[place] == ours[number]]
            if len({steps[place].path for place in alike}) == 1:
                pairs[number] = alike[0]
    return pairs


def _assign_to_layers(
    kernels: Sequence[Kernel], origins: Mapping[int, int], steps: Sequence[Step], graph: Graph
) -> tuple[Kernel, ...]:
    twins = pair_by_mark(list(map(_step_match_key, steps)), list(map(_op_match_key, graph.ops)))
    by_path = defaultdict(list)
    for op in graph.ops:
        if op.path and op.kind != "view":
            by_path[op.path].append(op)
    hints: list[list[str]] = [[] for _ in kernels]
    for number, place in origins.items():
        if place in twins:
            hints[number] = [graph.ops[twins[place]].name]
        else:
            hints[number] = [op.name for op in _decomposed(by_path[steps[place].path])]
    results = list(assign_paired_kernels(kernels, graph, hints))
    for number, place in origins.items():  # the layer is known even where the operator is not
        path = steps[place].path
        if not (results[number].layers or results[number].inserted) and by_path[path]:
            results[number] = replace(results[number], layers=(path,))
    return tuple(results)


def _decomposed(ops: Sequence[Op]) -> Sequence[Op]:
    """The one operator of a layer that a step with no twin can have been a part of."""
    candidates = [op for op in ops if op.kind in ("attention", "recurrent")] or ops
    return candidates if len(candidates) == 1 else []


def _step_match_key(step: Step) -> MatchKey:
    kind = classify(step.op)[0]
    return MatchKey(kind, (step.path, kind in CONTRACTIONS and step.op != "bmm"))


def _op_match_key(op: Op) -> MatchKey:
    weighted = op.kind in CONTRACTIONS and any(one.role != "activation" for one in op.inputs)
    return MatchKey(op.kind, (op.path, weighted))


def time_kernels(
    job: Job, graph: Graph | None, runs: int, timeout: float | None
) -> tuple[Kernel, ...]:
    with trace_job(job, runs, timeout) as trace:
        events = [run["events"] for run in trace.events]
    return _build_kernels(events, job.context or {}, graph) if events else trace.kernels
