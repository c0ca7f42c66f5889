import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Unpack

from layerscope import _readers, _runtimes
from layerscope._api.report import Report
from layerscope._api.sources import list_input_files
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError, RunError
from layerscope._base.files import PathLike, atomic_file, check_output_file, protect_inputs
from layerscope._measure.output_checks import check_outputs, reference_outputs
from layerscope._measure.written_files import write
from layerscope._readers.formats import FORMATS
from layerscope._request import Loaded, ModelOptions, Source, Target

_RANDOM = (
    "The weights are random, so this file is good for timing only. Give --checkpoint FILE or "
    "--pretrained for one that predicts."
)


def export(
    model: Any,
    input: Any = None,
    *,
    runtime: str,
    output: PathLike,
    int8: bool = False,
    fp16: bool = False,
    calibration: PathLike | None = None,
    chip: str | None = None,
    python: str | None = None,
    **options: Unpack[ModelOptions],
) -> Report:
    """Write the model as `runtime`'s file, and check that file's outputs against the model's.

    A file that runs but gives other outputs is still written, with a failed check. One that can't
    be made or run raises, and `output` stays as it was.
    """
    path = _checked_output(output, _runtimes.check_name(runtime))
    target = Target(
        runtime, python=python, chip=chip, int8=int8, fp16=fp16, calibration=calibration
    )
    loaded = _readers.load(Source.of(model, input, options), run=True)
    _check_convertible(loaded, target)
    sources = list_input_files(loaded, calibration, input)
    weights = [path.with_suffix(".bin")] if _runtimes.RUNTIMES[runtime].paired_suffix else []
    protect_inputs([path, *weights], sources, "-o")
    with tempfile.TemporaryDirectory(prefix="layerscope-") as name:
        folder = Path(name)
        job = _runtimes.prepare(loaded, target, folder)
        progress.step(f"Checking {path.name}")
        try:
            written = write(job, Path(tempfile.mkdtemp(dir=folder), path.name))
        except RunError as error:
            raise RunError(f"{path} was not written. {error}") from error
        expected = reference_outputs(job.loaded, folder)
        precision = "float16" if fp16 else written.precision
        checks, doubts = check_outputs(
            f"{path.name} on {runtime}",
            job.loaded,
            expected,
            list(written.outputs.values()),
            precision,
            folder,
        )
        finals = [path.with_name(file.name) for file in written.files]
        protect_inputs(finals, sources, "-o")
        _deliver(written.files, finals)
    warnings = [*job.warnings, *written.warnings, *doubts]
    warnings += [_RANDOM] if loaded.random_weights else []
    if not all(check.passed for check in checks):
        warnings.append(f"{path} does not give the model's outputs. Don't ship it.")
    beside = [
        f"The weights are in {file}, which must stay beside the model." for file in finals[1:]
    ]
    notes = (*loaded.notes, *job.notes, *beside)
    return Report("export", checks=checks, output=str(path), notes=notes, warnings=tuple(warnings))


def _checked_output(output: PathLike, runtime: str) -> Path:
    path = check_output_file(output)
    if (suffix := _runtimes.RUNTIMES[runtime].paired_suffix or path.suffix) != path.suffix:
        raise LayerscopeError(
            f"{runtime} keeps a model in a {suffix} file with a .bin beside it. Use -o "
            f"{path.with_suffix(suffix)}"
        )
    return path


def _check_convertible(loaded: Loaded, target: Target) -> None:
    """An ONNX file can still be given another precision, and PyTorch has two kinds of file."""
    runtime = _runtimes.RUNTIMES[target.runtime]
    if runtime.export_refusal:
        raise LayerscopeError(runtime.export_refusal)
    again = runtime.exports_native or (loaded.format == "onnx" and (target.int8 or target.fp16))
    if _runtimes.own_runtime(loaded) == target.runtime and not again:
        raise LayerscopeError(
            f"{loaded.name} is already {FORMATS[loaded.format].title}, so there is nothing to "
            "convert. Choose another --runtime, or give the model that it was made from."
        )


def _deliver(files: Sequence[Path], finals: Sequence[Path]) -> None:
    """No file takes its place until all have been copied."""
    with ExitStack() as stack:
        for file, final in zip(files, finals, strict=True):
            shutil.copyfile(file, stack.enter_context(atomic_file(final)))
