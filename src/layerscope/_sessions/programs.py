"""The vendors' benchmark programs and their flags. `_logs` reads what they print."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from onnx.numpy_helper import from_array

from layerscope._base.errors import LayerscopeError
from layerscope._devices.uploads import name_uploads
from layerscope._onnx.file import read_structure
from layerscope._sessions.job import Job

RESULTS = "results.csv"
TRACE, OPTIMIZED = "trace", "optimized.onnx"


class Invocation(NamedTuple):
    """One start of a program. `model` is the path on the device."""

    job: Job
    model: str
    warmup: int
    runs: int
    threads: int | None
    cores: int
    profile: bool = False


class Tool(NamedTuple):
    """`files` names what to upload, the model first; it may write files into the folder.

    A program that has no warm-up (`warms_up` is false) times those runs along with the others.
    `silent` is the remedy for one that prints no time.
    """

    name: str
    files: Callable[[Job, Path], dict[str, Path]]
    flags: Callable[[Invocation], list[str]]
    warms_up: bool = True
    sets_threads: bool = True
    times_layers: bool = False
    prefers_float16: bool = False
    note: str = ""
    silent: str = "Check that it is the right program."


def _model_as(name: str) -> Callable[[Job, Path], dict[str, Path]]:
    return lambda job, folder: {name: job.files[0]}


def _speed_benchmark_torch(call: Invocation) -> list[str]:
    spelling = {"float32": "float", "uint8": "uint8_t", "int64": "int64"}
    arrays = list(call.job.feeds.values())
    flags = [f"--model={call.model}", f"--warmup={call.warmup}", f"--iter={call.runs}"]
    flags.append("--report_pep=true")
    if not all(array.dtype.name in spelling and array.ndim for array in arrays):
        raise LayerscopeError(
            "speed_benchmark_torch makes only float32, uint8 and int64 inputs, and no scalars. "
            "Give the model such inputs, or use another runtime."
        )
    if not arrays:
        return [*flags, "--no_inputs=true"]
    flags.append("--input_dims=" + ";".join(",".join(map(str, one.shape)) for one in arrays))
    flags.append("--input_type=" + ";".join(spelling[one.dtype.name] for one in arrays))
    if len(arrays) > 1:  # its default suits one input, and old builds lack the flag
        flags.append("--input_memory_format=" + ";".join(["contiguous_format"] * len(arrays)))
    return flags


def _is_resized(job: Job) -> bool:
    """Whether the user chose input sizes for a file that declares its own."""
    source = job.loaded.source
    return not job.converted and bool(source.inputs or source.args or source.batch)


def _executor_runner(call: Invocation) -> list[str]:
    if call.job.loaded.source.batch and not call.job.converted:
        raise LayerscopeError(
            "executor_runner runs the sizes that the file declares. Leave --batch out."
        )
    threads = [f"--cpu_threads={call.threads}"] if call.threads else []
    return [f"--model_path={call.model}", f"--num_executions={call.warmup + call.runs}", *threads]


def _benchmark_model(call: Invocation) -> list[str]:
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


def _benchncnn(call: Invocation) -> list[str]:
    """After the counts: all cores, no GPU, no pause to cool. Sizes run w, h, d, c: no batch."""
    shapes = []
    batch_axes = call.job.options["inputs"].values()
    for array, axis in zip(call.job.feeds.values(), batch_axes, strict=False):
        sizes = list(array.shape)
        if axis is not None and sizes.pop(axis) != 1:
            raise LayerscopeError("benchncnn runs no batches. Use a batch of 1.")
        shapes.append(f"[{','.join(map(str, reversed(sizes or [1])))}]")
    counts = [str(call.runs), str(call.threads or call.cores)]
    return [*counts, "0", "-1", "0", f"param={call.model}", f"shape={','.join(shapes)}"]


def _can_make_inputs(job: Job) -> bool:
    """onnxruntime_perf_test takes free sizes as 1, and its integers are no valid indices."""
    ports = [port for port in read_structure(job.files[0]).graph.input if port.name in job.feeds]
    declared = {port.name: port.type.tensor_type.shape.dim for port in ports}
    return all(
        array.dtype == "float32" and array.shape == tuple(d.dim_value for d in declared[name])
        for name, array in job.feeds.items()
    )


def _perf_test_files(job: Job, folder: Path) -> dict[str, Path]:
    """Without -I it reads the inputs from a folder beside the model."""
    files = {"model.onnx": job.files[0], **dict(list(name_uploads(job.files).items())[1:])}
    feeds = {} if _can_make_inputs(job) else job.feeds
    for place, (name, array) in enumerate(feeds.items()):
        files[f"test_data_set_0/input_{place}.pb"] = file = folder / f"input_{place}.pb"
        file.write_bytes(from_array(array, name).SerializeToString())
    return files


def _onnxruntime_perf_test(call: Invocation) -> list[str]:
    """It writes each run's time to the file that is named last."""
    flags = ["-e", "cpu", "-m", "times", "-r", str(call.warmup + call.runs), "-s"]
    flags += ["-x", str(call.threads)] if call.threads else []
    flags += ["-I", "-S", "1"] if _can_make_inputs(call.job) else []
    flags += ["-p", TRACE, "-u", OPTIMIZED] if call.profile else []
    return [*flags, call.model, RESULTS]


TOOLS: Mapping[str, Tool] = {
    "onnxruntime": Tool(
        "onnxruntime_perf_test",
        _perf_test_files,
        _onnxruntime_perf_test,
        warms_up=False,
        times_layers=True,
    ),
    "executorch": Tool(
        "executor_runner",
        _model_as("model.pte"),
        _executor_runner,
        warms_up=False,
        note="executor_runner runs the sizes that the file declares, on inputs of ones.",
        silent="Build a recent one, with -DEXECUTORCH_ENABLE_LOGGING=ON.",
    ),
    "pytorch-mobile": Tool(
        "speed_benchmark_torch",
        _model_as("model.ptl"),
        _speed_benchmark_torch,
        sets_threads=False,
        note="speed_benchmark_torch fills the inputs with ones.",
    ),
    "ncnn": Tool(
        "benchncnn",
        _model_as("model.param"),
        _benchncnn,
        prefers_float16=True,
        times_layers=True,
        note="benchncnn runs on zero weights, always after 8 warm-up runs.",
        silent="Check that it is recent enough to take param= and shape=.",
    ),
    "litert": Tool(
        "benchmark_model",
        _model_as("model.tflite"),
        _benchmark_model,
        times_layers=True,
        note="benchmark_model makes its own random inputs, and counts memory from its own start.",
    ),
}
