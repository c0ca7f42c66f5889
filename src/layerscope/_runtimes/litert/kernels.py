"""Times LiteRT's operators: with benchmark_model if it is the runner, or else each one alone."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from layerscope import _readers
from layerscope._analysis.cost import cost
from layerscope._analysis.matching.by_hints import assign_kernels_to_ops, map_to_source_graph
from layerscope._analysis.matching.log_rows import match_log_rows
from layerscope._records import CONTRACTIONS, Graph, Kernel, Op
from layerscope._request import Source
from layerscope._sessions.job import Job, plan_run
from layerscope._sessions.opening import trace_job


def time_kernels(
    job: Job, graph: Graph | None, runs: int, timeout: float | None
) -> tuple[Kernel, ...]:
    is_native = graph is not None and not job.converted
    ran = (
        graph
        if graph and is_native
        else _readers.read(_readers.load(Source(job.files[0]), run=True))
    )
    parts = defaultdict(list)  # a loop or a composite operator has several
    for op in ran.ops:
        parts[op.attrs["index"]].append(op)
    with trace_job(job.with_options(operators=list(parts)), runs, timeout) as trace:
        rows, logged = trace.events, replace(plan_run(job), kernels=trace.kernels)
    if logged.kernels:
        kernels = match_log_rows(logged, ran, job.runtime.traits).kernels
    else:
        timed = [_kernel(parts[row["index"]], row) for row in rows]
        hints = [[op.name for op in parts[row["index"]]] for row in rows]
        kernels = assign_kernels_to_ops(timed, ran, hints)
    if is_native or graph is None:
        return kernels
    return map_to_source_graph(kernels, _restore_paths(ran, graph), graph)


def _restore_paths(ran: Graph, source: Graph) -> Graph:
    """Find the module of a contraction that was renamed as an output, if only one has its MACs."""
    kept, known = {op.path for op in ran.ops}, {op.path for op in source.ops}
    lost = defaultdict(list)
    for op in source.ops:
        if op.kind in CONTRACTIONS and op.path not in kept and (found := cost(op)):
            lost[found.macs].append(op.path)

    def restore(op: Op) -> Op:
        counted = None if op.path in known else cost(op)
        paths = lost[counted.macs] if counted else []
        return replace(op, path=paths[0]) if len(paths) == 1 else op

    return replace(ran, ops=tuple(map(restore, ran.ops)))


def _kernel(ops: list[Op], row: Mapping[str, Any]) -> Kernel:
    main, last = max(ops, key=lambda op: cost(op) or (0, 0)), ops[-1]
    details = {"delegated": float(row["part"] is not None)} if "part" in row else {}
    details |= {"part": row["part"]} if details.get("delegated") else {}
    return Kernel(
        last.name,
        last.op,
        main.kind,
        row["time_us"],
        details=details,
        function=main.attrs.get("function"),
        input_shapes=tuple(tensor.shape for tensor in main.inputs),
        output_shapes=tuple(tensor.shape for tensor in last.outputs),
    )
