"""The public function `export`."""

from collections.abc import Sequence
from typing import Unpack

from layerscope import _runtimes
from layerscope._api.report import Report
from layerscope._api.sources import list_input_files
from layerscope._base.files import PathLike
from layerscope._convert.generative import CacheExportError
from layerscope._measure.export import check_convertible, check_export_path, export_model
from layerscope._measure.export_generative import export_generator, find_generator
from layerscope._measure.export_options import adapt_model
from layerscope._readers.samples import load_with_data
from layerscope._request import ModelOptions, Source, Target
from layerscope._request.data.options import Classes, Data, DataOptions, MetricChoice


def export(
    model: object,
    input: object = None,
    *,
    runtime: str,
    output: PathLike,
    dynamic: bool = False,
    outputs: str | Sequence[str] | None = None,
    int8: bool = False,
    fp16: bool = False,
    calibration: Data | None = None,
    chip: str | None = None,
    python: str | None = None,
    data: Data | None = None,
    metric: MetricChoice | None = None,
    classes: Classes | None = None,
    max_drop: str | float | None = None,
    layers: bool = False,
    **options: Unpack[ModelOptions],
) -> Report:
    """Write the model as `runtime`'s file, and check that file's outputs against the model's.

    A file that runs but gives other outputs is still written, with a failed check. One that can't
    be made or run raises, and `output` stays as it was. With `data`, the file's accuracy is in
    `report.runs[0]`, and its drop decides the check of a lossy file or of one with a `max_drop`.
    `layers` finds the layers where the file begins to differ, as in `compare`.
    `outputs` cuts the model first, and `dynamic` keeps the sizes of a PyTorch model free.

    Without an `input`, a Hugging Face model that generates is written to ONNX with its cache. Any
    encoder is a second file beside `output`.
    """
    path = check_export_path(output, _runtimes.check_name(runtime))
    target = Target(
        runtime, python=python, chip=chip, int8=int8, fp16=fp16, calibration=calibration
    )
    samples = DataOptions.parse(data, metric, max_drop, classes)
    loaded, dataset = load_with_data(Source.of(model, input, options), samples)
    sources = list_input_files(loaded, calibration, input, dataset)
    check_convertible(loaded, target, cut=bool(outputs))
    is_onnx = "onnx" in _runtimes.RUNTIMES[runtime].native_formats
    is_whole = is_onnx and loaded.format != "onnx" and not (outputs or layers or calibration)
    failures: tuple[str, ...] = ()
    if is_whole and (generator := find_generator(loaded, dynamic)):
        try:
            return Report(**vars(export_generator(generator, target, path, sources, samples)))
        except CacheExportError as error:
            failures = (str(error),)
    with adapt_model(loaded, runtime, outputs, dynamic) as adapted:
        report = export_model(adapted.loaded, target, path, sources, dataset, samples, layers)
    return Report(**vars(adapted.add_to(report, failures)))
