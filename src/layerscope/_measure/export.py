"""Writes a model as a runtime's file, runs that file, and checks its outputs."""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from layerscope import _readers, _runtimes
from layerscope._analysis.model import analyse
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError, RunError
from layerscope._base.files import (
    PathLike,
    atomic_file,
    check_output_file,
    protect_inputs,
    scratch_folder,
)
from layerscope._measure.accuracy_checks import judge_export, plan_accuracy
from layerscope._measure.layer_errors import add_layer_errors, check_inspectable
from layerscope._measure.output_checks import check_outputs, pair_outputs
from layerscope._readers.formats import FORMATS
from layerscope._records import ReportData, Run
from layerscope._request import Dataset, Loaded, Outputs, Schedule, Source, Target
from layerscope._request.data import DataOptions
from layerscope._sessions.job import Export, Job, Program
from layerscope._sessions.opening import create_session

RANDOM_WEIGHTS = (
    "The weights are random, so this file is good for timing only. Give --checkpoint FILE or "
    "--pretrained for one that predicts."
)


class Written(NamedTuple):
    """The model and its companions, a job that runs them, and what they gave in what precision."""

    files: tuple[Path, ...]
    job: Job
    outputs: Outputs
    precision: str | None
    warnings: tuple[str, ...] = ()


def export_model(
    loaded: Loaded,
    target: Target,
    path: Path,
    sources: Sequence[PathLike],
    dataset: Dataset | None = None,
    data: DataOptions | None = None,
    layers: bool = False,
) -> ReportData:
    """Write `path` and its companions, none of which may replace one of the `sources`."""
    if layers:
        check_inspectable(loaded, target.runtime)
    paired = _runtimes.RUNTIMES[target.runtime].paired_suffix
    protect_inputs([path, path.with_suffix(".bin")] if paired else [path], sources, "-o")
    with scratch_folder() as folder:
        target, evaluator = plan_accuracy(loaded, dataset, data, target, folder)
        job = _runtimes.prepare(loaded, target, folder)
        progress.step(f"Checking {path.name}")
        try:
            written = _write_and_run(job, Path(tempfile.mkdtemp(dir=folder), path.name))
        except RunError as error:
            raise RunError(f"{path} was not written. {error}") from error
        subject = f"{path.name} on {target.runtime}"
        expected, actual = pair_outputs(job, written.job, written.outputs, folder)
        precision = "float16" if target.fp16 else written.precision
        checks, doubts = check_outputs(subject, job.loaded, expected, actual, precision, folder)
        run = Run(path.name, target.runtime, target.device, precision=precision)
        runs, checks = judge_export(subject, run, written.job, checks, evaluator)
        report = ReportData("export", runs=runs, checks=checks, output=str(path))
        if layers:
            report = replace(report, models=(analyse(_readers.read(job.loaded)),))
            report = add_layer_errors(report, job.loaded, written.job, dataset, folder)
        finals = [path.with_name(file.name) for file in written.files]
        protect_inputs(finals, sources, "-o")
        with ExitStack() as stack:  # no file gets its name until all have been copied
            for file, final in zip(written.files, finals, strict=True):
                shutil.copyfile(file, stack.enter_context(atomic_file(final)))
    warnings = [
        *job.warnings,
        *written.warnings,
        *doubts,
        *[RANDOM_WEIGHTS] * loaded.random_weights,
    ]
    if not all(check.passed for check in checks):
        warnings.append(f"{path} does not give the model's outputs. Do not deploy it.")
    beside = [f"The weights are in {f}, which must stay beside the model." for f in finals[1:]]
    notes = (*job.loaded.notes, *job.notes, *beside)
    return replace(report, notes=(*notes, *report.notes), warnings=(*warnings, *report.warnings))


def check_export_path(output: PathLike, runtime: str) -> Path:
    """Refuse a path that can't be written, or that lacks the extension that the runtime needs."""
    path = check_output_file(output)
    if (suffix := _runtimes.RUNTIMES[runtime].paired_suffix or path.suffix) != path.suffix:
        raise LayerscopeError(
            f"{runtime} keeps a model in a {suffix} file with a .bin beside it. Use -o "
            f"{path.with_suffix(suffix)}"
        )
    return path


def check_convertible(loaded: Loaded, target: Target, cut: bool) -> None:
    """Refuse a model that is native already, unless its outputs, precision or form change."""
    runtime = _runtimes.RUNTIMES[target.runtime]
    if runtime.export_refusal:
        raise LayerscopeError(runtime.export_refusal)
    again = runtime.exports_native or (
        loaded.format == "onnx" and (cut or target.int8 or target.fp16)
    )
    if _runtimes.own_runtime(loaded) == target.runtime and not again:
        raise LayerscopeError(
            f"{loaded.name} is already {FORMATS[loaded.format].title}, so there is nothing to "
            "convert. Choose another --runtime, or give the model that it was made from."
        )


def _write_and_run(job: Job, path: Path) -> Written:
    """Write a job's model. `path` is in an empty folder, which takes any companions too."""
    files, written, warnings = (job.runtime.write or _copy_files)(job, path)
    if isinstance(written, Source):
        loaded = _readers.load(written, run=True)
        written = _runtimes.prepare(loaded, Target(job.runtime.name), path.parent)
    with closing(create_session(written.with_options(untimed=True), None)) as session:
        if isinstance(session, Program):
            precision, outputs = session.benchmark(Schedule()).precision, session.outputs() or {}
        else:
            session.open()
            outputs, precision = session.infer(), session.finish().get("precision")
    return Written(files, written, outputs, precision or job.precision, warnings)


def _copy_files(job: Job, path: Path) -> Export:
    files = (path, *(path.with_suffix(file.suffix) for file in job.files[1:]))
    for source, target in zip(job.files, files, strict=True):
        shutil.copyfile(source, target)
    return Export(files, replace(job, files=files))
