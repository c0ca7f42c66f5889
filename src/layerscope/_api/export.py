"""The public function `export`."""

from typing import Unpack

from layerscope import _readers, _runtimes
from layerscope._api.report import Report
from layerscope._api.sources import list_input_files
from layerscope._base.files import PathLike
from layerscope._measure.export import check_export_path, export_model
from layerscope._request import ModelOptions, Source, Target


def export(
    model: object,
    input: object = None,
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
    path = check_export_path(output, _runtimes.check_name(runtime))
    target = Target(
        runtime, python=python, chip=chip, int8=int8, fp16=fp16, calibration=calibration
    )
    loaded = _readers.load(Source.of(model, input, options), run=True)
    sources = list_input_files(loaded, calibration, input)
    return Report(**vars(export_model(loaded, target, path, sources)))
