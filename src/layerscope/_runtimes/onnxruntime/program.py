"""The command line of onnxruntime_perf_test."""

from pathlib import Path

from onnx.numpy_helper import from_array

from layerscope._devices.uploads import name_uploads
from layerscope._onnx.file import read_structure
from layerscope._sessions.job import Invocation, Job
from layerscope._sessions.vendor import OPTIMIZED, RESULTS, TRACE


def _can_make_inputs(job: Job) -> bool:
    """onnxruntime_perf_test takes free sizes as 1, and its integers are no valid indices."""
    ports = [port for port in read_structure(job.files[0]).graph.input if port.name in job.feeds]
    declared = {port.name: port.type.tensor_type.shape.dim for port in ports}
    return all(
        array.dtype == "float32" and array.shape == tuple(d.dim_value for d in declared[name])
        for name, array in job.feeds.items()
    )


def list_files(job: Job, folder: Path) -> dict[str, Path]:
    """Without -I it reads the inputs from a folder beside the model."""
    files = {"model.onnx": job.files[0], **dict(list(name_uploads(job.files).items())[1:])}
    feeds = {} if _can_make_inputs(job) else job.feeds
    for index, (name, array) in enumerate(feeds.items()):
        files[f"test_data_set_0/input_{index}.pb"] = file = folder / f"input_{index}.pb"
        file.write_bytes(from_array(array, name).SerializeToString())
    return files


def build_flags(call: Invocation) -> list[str]:
    """It writes each run's time to the file that is named last."""
    provider, options = call.job.options.get("provider"), call.job.options.get("provider_options")
    flags = [
        "-e",
        (provider or "cpu").lower(),
        "-m",
        "times",
        "-r",
        str(call.warmup + call.runs),
        "-s",
    ]
    flags += ["-x", str(call.threads)]
    flags += ["-I", "-S", "1"] if _can_make_inputs(call.job) else []
    flags += ["-i", " ".join(map("|".join, options.items()))] if options else []
    flags += ["-p", TRACE] if call.profile else []
    flags += ["-u", OPTIMIZED] if call.profile and not provider else []
    return [*flags, call.model, RESULTS]
