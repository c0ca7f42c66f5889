"""Times LiteRT's kernels."""

from layerscope._records import Graph, Kernel
from layerscope._sessions.job import Job
from layerscope._sessions.opening import trace_job


def time_kernels(
    job: Job, graph: Graph | None, runs: int, timeout: float | None
) -> tuple[Kernel, ...]:
    """Return benchmark_model's rows. The Python interpreter can't time layers."""
    if not job.target.runner:
        return ()
    with trace_job(job, runs, timeout) as trace:
        return trace.kernels
