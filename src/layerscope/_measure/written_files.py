"""Writes a model as a runtime's file, and runs that file."""

import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from layerscope import _readers, _runtimes
from layerscope._request import Outputs, Schedule, Source, Target
from layerscope._sessions.job import Export, Job, Program
from layerscope._sessions.opening import create_session


class Written(NamedTuple):
    """The model and its companions, a job that runs them, and what they gave in what precision."""

    files: tuple[Path, ...]
    job: Job
    outputs: Outputs
    precision: str | None
    warnings: tuple[str, ...] = ()


def write(job: Job, path: Path) -> Written:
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
