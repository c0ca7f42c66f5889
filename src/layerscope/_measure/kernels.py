"""Times the kernels of a model whose latency has been measured."""

from dataclasses import replace

from layerscope._analysis.findings.context import RewriteMatch
from layerscope._base import progress
from layerscope._base.errors import RunError
from layerscope._records import Graph, Run
from layerscope._sessions.job import Job

MAX_PROFILED_RUNS = 30


def add_kernels(run: Run, job: Job, graph: Graph | None, timeout: float | None) -> Run:
    """Return the run with its kernels, assigned to `graph` if there is one."""
    progress.step(f"Timing the layers of {run.model}")
    runs = min(len(run.samples_us) or MAX_PROFILED_RUNS, MAX_PROFILED_RUNS)
    try:
        kernels = job.runtime.kernels(job, graph, runs, timeout) if job.runtime.kernels else ()
    except RunError as error:
        return replace(run, error=f"Timing the layers failed: {error}")
    if kernels:
        return replace(run, kernels=kernels)
    note = f"{run.runtime} gives no time for each layer here, so only the whole model was timed."
    return replace(run, notes=(*run.notes, note))


def find_rewrites(job: Job, run: Run) -> list[RewriteMatch]:
    """Match the rewrites to the ONNX file that the job ran, or that it was converted from."""
    path = job.loaded.path if job.loaded.format == "onnx" else None
    if path is None and "onnx" in job.runtime.native_formats:
        path = job.files[0]
    if path is None or not run.kernel_sum_us:
        return []
    from layerscope._onnx.rewrites.matches import match_rewrites

    progress.step("Looking for rewrites")
    try:
        return list(match_rewrites(path))
    except Exception:  # onnx-ir raises many kinds for odd files, and the profile is still good
        return []
