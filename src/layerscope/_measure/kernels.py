"""Times the kernels of a model whose latency has been measured."""

from dataclasses import replace

from layerscope import _readers
from layerscope._analysis.findings.context import RewriteMatch
from layerscope._analysis.matching.by_hints import assign_kernels_to_ops
from layerscope._base import progress
from layerscope._base.errors import RunError
from layerscope._records import Graph, Run
from layerscope._request import Loaded
from layerscope._sessions.job import Job

MAX_PROFILED_RUNS = 30
_LAUNCH_TIMES = (
    "On a GPU, a layer's time can include the launch of its kernels, so small layers look slower "
    "than they are. If the runtime records no GPU events, it is only the time of that launch."
)


def add_kernels(run: Run, job: Job, graph: Graph | None, timeout: float | None) -> Run:
    """Return the run with its kernels, assigned to `graph` if there is one."""
    progress.step(f"Timing the layers of {run.model}")
    runs = min(len(run.samples_us) or MAX_PROFILED_RUNS, MAX_PROFILED_RUNS)
    try:
        kernels = job.runtime.kernels(job, graph, runs, timeout) if job.runtime.kernels else ()
    except RunError as error:
        return replace(run, error=f"Timing the layers failed: {error}")
    if kernels:
        notes = () if job.target.runner else filter(None, [job.runtime.kernels_note])
        launches = [_LAUNCH_TIMES] * job.target.device.startswith("cuda")
        return replace(run, kernels=kernels, notes=(*run.notes, *notes, *launches))
    note = f"{run.runtime} gives no time for each layer here, so only the whole model was timed."
    return replace(run, notes=(*run.notes, note))


def recount_profiled_run(run: Run, loaded: Loaded, graph: Graph) -> tuple[Run, Graph]:
    """Count the model again if the profiled run had other shapes, as with random lengths."""
    pairs = [
        (tensor, shape)
        for kernel in run.kernels
        for op in (graph.ops[index] for index in kernel.operators[:1])
        if "observed" in op.attrs and op.op == kernel.op
        for tensor, shape in zip(op.outputs, kernel.output_shapes, strict=False)
        if shape is not None
    ]
    if all(tensor.shape == shape for tensor, shape in pairs):
        return run, graph
    shapes = {tensor.name: shape for tensor, shape in pairs}
    recounted = _readers.read(replace(loaded, observed_shapes=shapes))
    names = [[graph.ops[index].name for index in kernel.operators] for kernel in run.kernels]
    return replace(run, kernels=assign_kernels_to_ops(run.kernels, recounted, names)), recounted


def find_rewrites(job: Job, run: Run) -> list[RewriteMatch]:
    """Match the rewrites to the ONNX file that the job ran, or that it was converted from."""
    path = job.loaded.path if job.loaded.format == "onnx" else None
    if path is None and "onnx" in job.runtime.native_formats:
        path = job.files[0]
    if path is None or not run.kernel_sum_us:
        return []
    from layerscope._onnx.rewrite_matches import match_rewrites

    progress.step("Looking for rewrites")
    try:
        return list(match_rewrites(path))
    except Exception:  # onnx-ir raises many kinds for odd files, and the profile is still good
        return []
