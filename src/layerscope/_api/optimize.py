from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from layerscope import _readers, _runtimes
from layerscope._api.report import Report
from layerscope._api.sources import list_input_files
from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike, check_output_file, protect_inputs
from layerscope._measure.trial_load import try_load_in_subprocess
from layerscope._optimizer.options import OptimizeOptions
from layerscope._optimizer.run import optimize_model
from layerscope._request import Loaded, ModelOptions, Schedule, Source, Target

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
    fix_shapes: bool = False,
    only: str | Sequence[str] | None = None,
    apply: str | Sequence[str] | None = None,
    runtime_ops: bool = False,
    int8: bool = False,
    fp16: bool = False,
    calibration: PathLike | None = None,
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
    `fp16` and `replace` change the outputs beyond rounding.
    """
    schedule = Schedule(warmup, runs, timeout)
    target = Target(_onnx_runtime(runtime), device, threads, runner, python, cores, chip)
    flags = OptimizeOptions.parse(
        only,
        apply,
        replace,
        int8=int8,
        fp16=fp16,
        calibration=calibration,
        fix_shapes=fix_shapes,
        runtime_ops=runtime_ops,
    )
    file = check_output_file(output)
    source = Source.of(model, input, options)
    try_load_in_subprocess(source, timeout)
    loaded = _readers.load(source, run=True)
    _refuse_overwriting(loaded, flags, file)
    return Report(**vars(optimize_model(loaded, file, flags, target, schedule)))


def _onnx_runtime(runtime: str | None) -> str:
    able = [name for name, known in _runtimes.RUNTIMES.items() if "onnx" in known.formats]
    if runtime and _runtimes.check_name(runtime) not in able:
        raise LayerscopeError(
            f"optimize writes ONNX, which {runtime} can't run. Use --runtime {' or '.join(able)}."
        )
    return runtime or "onnxruntime"


def _refuse_overwriting(loaded: Loaded, flags: OptimizeOptions, output: Path) -> None:
    data = [output.with_name(f"{output.name}.data")] if loaded.format == "onnx" else []
    protect_inputs([output, *data], list_input_files(loaded, flags.calibration), "-o")
    if {output.suffix.lower(), output.resolve().suffix.lower()} & _OTHER_FILES:
        raise LayerscopeError(
            f"-o is for the ONNX model, but {output} is named like another kind of file. End it in "
            ".onnx; --save writes the report."
        )
