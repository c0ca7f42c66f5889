"""Profiles a built-in model, follows the advice, and measures the model again."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from layerscope._api.profile import profile
from layerscope._api.report import Report
from layerscope._base.errors import LayerscopeError
from layerscope._base.files import atomic_file
from layerscope._onnx.demo_network import demo_images, demo_network
from layerscope._optimizer.options import OptimizeOptions
from layerscope._optimizer.run import optimize_model
from layerscope._readers import samples
from layerscope._records import ReportData
from layerscope._request import Schedule, Source, Target
from layerscope._request.data import DataOptions

FOLDER = "layerscope-demo"
_THREADS = 1  # steadier than all the cores on a machine that is doing other things
_SIDE, _SAMPLES = 128, 100
_NOTE = (
    "The demo's network is not trained and its pictures are generated, so its accuracy is the "
    "agreement with the original network."
)


def demo() -> Report:
    """Run the demo, and leave both models, the samples and the HTML report in a folder."""
    folder = _make_folder()
    model, data, page = folder / "yolo.onnx", folder / "samples.npz", folder / "report.html"
    with atomic_file(model) as partial:
        partial.write_bytes(demo_network(_SIDE).SerializeToString())
    with atomic_file(data) as partial:
        np.savez_compressed(partial, image=demo_images(_SAMPLES, _SIDE))
    before = profile(model, threads=_THREADS, runs=20, depth=1)
    if before.runs[0].error:
        return before
    data_options = DataOptions.parse(data, "cosine")
    loaded, dataset = samples.load_with_data(Source(model), data_options)
    after = optimize_model(
        loaded,
        folder / "yolo.opt.onnx",
        OptimizeOptions.parse("layerscope", data=data_options),
        Target("onnxruntime", threads=_THREADS),
        Schedule(seconds=0.4),
        dataset,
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
        notes=(_NOTE, *after.notes),
        view=before.view,
    )
