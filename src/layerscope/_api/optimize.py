from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from layerscope import _runtimes
from layerscope._api.report import Report
from layerscope._api.sources import list_input_files
from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike, check_output_file, protect_inputs
from layerscope._convert.generative import CacheExportError
from layerscope._measure.accuracy_checks import is_same_data
from layerscope._measure.export_generative import find_generator
from layerscope._measure.export_options import adapt_model
from layerscope._measure.trial_load import try_load_in_subprocess
from layerscope._optimizer.options import OptimizeOptions
from layerscope._optimizer.run import optimize_model
from layerscope._readers import samples
from layerscope._request import Loaded, ModelOptions, Schedule, Source, Target
from layerscope._request.data.options import Classes, Data, DataOptions, MetricChoice

# Samples may be inputs, --save may write a report, and ONNX Runtime reads .ort as its own format.
_OTHER_FILES = {".npy", ".npz", ".json", ".csv", ".md", ".html", ".htm", ".ort"}


def optimize(
    model: object,
    input: object = None,
    *,
    output: PathLike,
    runtime: str | None = None,
    device: str = "cpu",
    threads: int | None = None,
    provider: str | None = None,
    fix_shapes: bool = False,
    dynamic: bool = False,
    outputs: str | Sequence[str] | None = None,
    only: str | Sequence[str] | None = None,
    apply: str | Sequence[str] | None = None,
    runtime_ops: bool = False,
    int8: bool = False,
    fp16: bool = False,
    int4: bool = False,
    calibration: Data | None = None,
    data: Data | None = None,
    metric: MetricChoice | None = None,
    classes: Classes | None = None,
    max_drop: str | float | None = None,
    keep_float: str | Sequence[str] | None = None,
    time_limit: float | None = None,
    replace: str | Sequence[str] | dict[str, str] | None = None,
    warmup: int | None = None,
    runs: int | None = None,
    timeout: float | None = None,
    runner: PathLike | None = None,
    python: str | None = None,
    cores: str | None = None,
    chip: str | None = None,
    **options: Unpack[ModelOptions],
) -> Report:
    """Write to `output` the fastest ONNX form of the model that passes the checks.

    `report.candidates` lists all that was tried, the original first, which wins where nothing
    else does. `apply` names rewrites to make even where they are no faster here. Only `int8`,
    `int4`, `fp16` and `replace` change the outputs beyond rounding. `outputs` cuts the model
    first, and `dynamic` keeps the sizes of a PyTorch model free.

    With `int8` and `data`, the result is the fastest mix of int8 and float layers whose metric
    falls by at most `max_drop`. `report.layer_precisions` says which stayed in float, and why.
    With `int4`, only a given `max_drop` is a limit, and the worst layers then get more bits.

    Without an `input`, a model that generates keeps its cache and is timed by one decoding step.
    """
    if dynamic and fix_shapes:
        raise LayerscopeError("--dynamic and --fix-shapes exclude each other. Choose one.")
    schedule = Schedule(warmup, runs, timeout)
    target = Target(
        _onnx_runtime(runtime), device, threads, runner, python, cores, chip, provider=provider
    )
    flags = OptimizeOptions.parse(
        only,
        apply,
        replace,
        int8=int8,
        fp16=fp16,
        int4=int4,
        calibration=calibration,
        fix_shapes=fix_shapes,
        runtime_ops=runtime_ops,
        data=DataOptions.parse(data, metric, max_drop, classes),
        keep_float=keep_float,
        time_limit=time_limit,
    )
    file = check_output_file(output)
    source = Source.of(model, input, options)
    try_load_in_subprocess(source, timeout)
    first = flags.data or DataOptions.parse(calibration)  # its first sample is the one timed
    loaded = samples.load_for_data(source, first)
    is_whole = _runtimes.RUNTIMES[target.runtime].generator and not (outputs or fix_shapes)
    failures: tuple[str, ...] = ()
    if is_whole and (generator := find_generator(loaded, dynamic)):
        sources = list_input_files(loaded, calibration, input)
        _refuse_overwriting(loaded, file, sources)
        from layerscope._optimizer.generative.run import optimize_generator

        try:
            report = optimize_generator(generator, file, flags, target, schedule, sources)
            return Report(**vars(report))
        except CacheExportError as error:
            failures = (str(error),)
    loaded, found = samples.attach_data(loaded, first.data) if first else (loaded, None)
    dataset, ranges = (found, None) if flags.data else (None, found)
    if dataset and calibration and not is_same_data(data, calibration):
        ranges = samples.open_dataset(loaded, calibration)
    _refuse_overwriting(loaded, file, list_input_files(loaded, calibration, input, dataset))
    with adapt_model(loaded, "onnxruntime", outputs, dynamic) as adapted:
        report = optimize_model(adapted.loaded, file, flags, target, schedule, dataset, ranges)
    return Report(**vars(adapted.add_to(report, failures)))


def _onnx_runtime(runtime: str | None) -> str:
    able = [name for name, known in _runtimes.RUNTIMES.items() if "onnx" in known.formats]
    if runtime and _runtimes.check_name(runtime) not in able:
        raise LayerscopeError(
            f"optimize writes ONNX, which {runtime} can't run. Use --runtime {' or '.join(able)}."
        )
    return runtime or "onnxruntime"


def _refuse_overwriting(loaded: Loaded, output: Path, inputs: Sequence[PathLike]) -> None:
    data = [output.with_name(f"{output.name}.data")] if loaded.format == "onnx" else []
    protect_inputs([output, *data], inputs, "-o")
    if {output.suffix.lower(), output.resolve().suffix.lower()} & _OTHER_FILES:
        raise LayerscopeError(
            f"-o is for the ONNX model, but {output} is named like another kind of file. End it in "
            ".onnx; --save writes the report."
        )
