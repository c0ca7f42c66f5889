"""Profiles a built-in model, follows the advice, and measures the model again."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

from layerscope import _readers
from layerscope._api.profile import profile
from layerscope._api.report import Report
from layerscope._base.errors import LayerscopeError
from layerscope._base.files import atomic_file
from layerscope._onnx.demo_network import demo_network
from layerscope._optimizer.options import OptimizeOptions
from layerscope._optimizer.run import optimize_model
from layerscope._records import ReportData
from layerscope._request import Schedule, Source, Target

FOLDER = "layerscope-demo"
_THREADS = 1  # steadier than all the cores on a machine that is doing other things


def demo() -> Report:
    """Run the demo, and leave both models and the HTML report in a folder."""
    folder = _make_folder()
    model, page = folder / "yolo.onnx", folder / "report.html"
    with atomic_file(model) as partial:
        partial.write_bytes(demo_network().SerializeToString())
    before = profile(model, threads=_THREADS, runs=20, depth=1)
    if before.runs[0].error:
        return before
    after = optimize_model(
        _readers.load(Source(model), run=True),
        folder / "yolo.opt.onnx",
        OptimizeOptions.parse("layerscope"),
        Target("onnxruntime", threads=_THREADS),
        Schedule(seconds=0.8),
        max_passes=1,
    )
    report = _merge_reports(before, after)
    report.save(page)
    return replace(report, output=f"{model}, {after.output} and {page}: open that in a browser")


def _make_folder() -> Path:
    if not os.access(".", os.W_OK):
        return Path(tempfile.mkdtemp(prefix=f"{FOLDER}-"))
    try:
        Path(FOLDER).mkdir(exist_ok=True)
    except OSError as error:
        raise LayerscopeError(
            f"Can't create the folder {FOLDER}: {error.strerror}. Run the demo somewhere else."
        ) from error
    return Path(FOLDER)


def _merge_reports(before: Report, after: ReportData) -> Report:
    shift = len(before.runs)
    return replace(
        Report(**vars(after)),
        command="demo",
        models=(*before.models, after.models[1]),
        runs=before.runs + after.runs,
        findings=before.findings,
        candidates=tuple(
            row if row.run is None else replace(row, run=row.run + shift)
            for row in after.candidates
        ),
        view=before.view,
    )
