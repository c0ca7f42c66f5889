"""The command line of executor_runner."""

from layerscope._base.errors import LayerscopeError
from layerscope._sessions.job import Invocation


def build_flags(call: Invocation) -> list[str]:
    if call.job.loaded.source.batch and not call.job.converted:
        raise LayerscopeError(
            "executor_runner runs the sizes that the file declares. Leave --batch out."
        )
    threads = [f"--cpu_threads={call.threads}"] if call.threads else []
    return [f"--model_path={call.model}", f"--num_executions={call.warmup + call.runs}", *threads]
