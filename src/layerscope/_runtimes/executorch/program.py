"""The command line of executor_runner."""

from layerscope._base.errors import LayerscopeError
from layerscope._sessions.job import Invocation


def build_flags(call: Invocation) -> list[str]:
    if call.job.is_resized:
        raise LayerscopeError(
            "executor_runner runs only the sizes that the file declares. Leave --batch out, and "
            "--input too, or export the model again at the size that you want."
        )
    runs = call.warmup + call.runs
    return [
        f"--model_path={call.model}",
        f"--num_executions={runs}",
        f"--cpu_threads={call.threads}",
    ]
