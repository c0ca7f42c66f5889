"""Times OpenVINO's kernels, which say which nodes they came from."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from layerscope import _readers
from layerscope._analysis.matching.by_hints import map_to_source_graph
from layerscope._analysis.matching.by_order import assign_paired_kernels
from layerscope._logs.kinds import classify, is_inserted
from layerscope._onnx.file import onnx_files
from layerscope._onnx.stamps import STAMP, remove_stamps, write_stamped_copy
from layerscope._readers.openvino.network import dtype_name
from layerscope._records import Graph, Kernel
from layerscope._request import Loaded
from layerscope._sessions.job import Job
from layerscope._sessions.opening import trace_job


def time_kernels(
    job: Job, graph: Graph | None, runs: int, timeout: float | None
) -> tuple[Kernel, ...]:
    model: Loaded | None = job.context
    originals: Mapping[str, str] = {}
    with tempfile.TemporaryDirectory(prefix="layerscope-") as folder:
        if model:
            path, originals = write_stamped_copy(job.files[0], Path(folder))
            job = replace(job, files=onnx_files(path))
        with trace_job(job, runs, timeout) as trace:
            rows = trace.events
    timed = tuple(_kernel(row, originals) for row in rows)
    if graph is None:
        return timed
    if model is None:  # an IR file, whose layers keep their names
        return _assign_to_ops(timed, graph, [row["origins"] for row in rows])
    hints = [_hints(row["origins"], originals) for row in rows]
    ran = graph if model is job.loaded else _readers.read(model)
    found = _assign_to_ops(timed, ran, hints)
    return found if ran is graph else map_to_source_graph(found, ran, graph)


def _assign_to_ops(
    timed: Sequence[Kernel], graph: Graph, hints: list[list[str]]
) -> tuple[Kernel, ...]:
    """A layer norm's kernel (MVN) has lost its name, and attention is called only a Subgraph."""
    norms = [op for op in graph.ops if op.kind == "normalization" and "Batch" not in op.op]
    places = [place for place, kernel in enumerate(timed) if kernel.op == "MVN"]
    if len(places) == len(norms):
        for place, op in zip(places, norms, strict=True):
            hints[place].insert(0, op.name)
    products = {op.name for op in graph.ops if op.kind == "matmul"}
    timed = [
        replace(kernel, kind="attention")
        if kernel.op == "Subgraph" and len(products.intersection(names)) > 1
        else kernel
        for kernel, names in zip(timed, hints, strict=True)
    ]
    return assign_paired_kernels(timed, graph, hints)


def _kernel(row: Mapping[str, Any], originals: Mapping[str, str]) -> Kernel:
    name = remove_stamps(row["name"], originals)
    kind, function = classify(row["op"], name)
    return Kernel(
        name,
        row["op"],
        kind,
        row["time_us"],
        function=function,
        unit=row["unit"],
        inserted=is_inserted(row["op"], name) or not any(row["origins"]),
        dtype=dtype_name(row["precision"]),
        details={"implementation": row["implementation"]},
    )


def _hints(origins: list[str], originals: Mapping[str, str]) -> list[str]:
    """A node that gives one of the model's outputs is named after that, which has no stamp."""
    found = (stamp for name in origins for stamp in STAMP.findall(name) or [name.split("/With")[0]])
    return [originals.get(stamp, stamp) for stamp in found]
