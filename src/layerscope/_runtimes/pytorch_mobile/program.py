"""The command line of speed_benchmark_torch."""

from layerscope._base.errors import LayerscopeError
from layerscope._sessions.job import Invocation


def build_flags(call: Invocation) -> list[str]:
    spelling = {"float32": "float", "uint8": "uint8_t", "int64": "int64"}
    arrays = list(call.job.feeds.values())
    flags = [f"--model={call.model}", f"--warmup={call.warmup}", f"--iter={call.runs}"]
    flags += ["--report_pep=true", f"--pthreadpool_size={call.threads}"]
    if not all(array.dtype.name in spelling and array.ndim for array in arrays):
        raise LayerscopeError(
            "speed_benchmark_torch makes only float32, uint8 and int64 inputs, and no scalars. "
            "Give the model such inputs, or use another runtime."
        )
    if not arrays:
        return [*flags, "--no_inputs=true"]
    flags.append("--input_dims=" + ";".join(",".join(map(str, array.shape)) for array in arrays))
    flags.append("--input_type=" + ";".join(spelling[array.dtype.name] for array in arrays))
    if len(arrays) > 1:  # its default suits one input, and old builds lack the flag
        flags.append("--input_memory_format=" + ";".join(["contiguous_format"] * len(arrays)))
    return flags
