"""The command line of benchmark_model."""

from layerscope._sessions.job import Invocation, Job


def _is_resized(job: Job) -> bool:
    """Whether the user chose input sizes for a file that declares its own."""
    source = job.loaded.source
    return not job.converted and bool(source.inputs or source.args or source.batch)


def build_flags(call: Invocation) -> list[str]:
    """Its counts are only minima, unless the times beside them are 0."""
    flags = [f"--graph={call.model}", f"--num_runs={call.runs}", "--min_secs=0"]
    flags += ["--max_secs=1000000", f"--warmup_runs={call.warmup}", "--warmup_min_secs=0"]
    flags += [f"--num_threads={call.threads}"] if call.threads else []
    if _is_resized(call.job):  # it takes inputs by their order, and only warns of other names
        feeds = call.job.feeds
        shapes = (",".join(map(str, array.shape or [1])) for array in feeds.values())
        flags.append("--input_layer=" + ",".join(name.replace(",", "_") for name in feeds))
        flags.append("--input_layer_shape=" + ":".join(shapes))
    return flags + (["--enable_op_profiling=true"] if call.profile else [])
