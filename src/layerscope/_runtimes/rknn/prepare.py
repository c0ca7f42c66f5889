"""Builds a model for a Rockchip NPU with rknn-toolkit2."""

import re
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from layerscope import _logs, _readers
from layerscope._analysis.kernels import find_output_reshapes
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError
from layerscope._convert import conversion
from layerscope._convert.cache import Metadata, build_cached, versions
from layerscope._convert.to_onnx import as_onnx
from layerscope._onnx.file import onnx_files
from layerscope._records import Kernel
from layerscope._request import Array, Loaded, Outputs, Target
from layerscope._runtimes.rknn.opset import within_limits
from layerscope._sessions.job import Job

EXPORT_OPSET = 18  # torch writes this one without converting

_FILE, OUTPUTS = "model.rknn", "outputs.npz"
_FIRST_GENERATION = ("rk1806", "rk1808", "rk3399pro", "rv1109", "rv1126")
_SIMULATED = "The outputs were checked in the toolkit's simulator, not on an NPU."


class Build(NamedTuple):
    """A job's context. A user's own .rknn file has only the interpreter and the chip."""

    python: str
    chip: str
    model: Loaded | None = None
    estimates: tuple[Kernel, ...] = ()
    environment: Mapping[str, str] = {}
    simulated: Outputs | None = None


def prepare(job: Job, folder: Path) -> Job:
    loaded, target = job.loaded, job.target
    _check_target(loaded, target)
    chip, python = _chip(target), conversion.find_interpreter(target.python)
    if not (install := conversion.identify_install(python, "rknn", folder)):
        raise LayerscopeError(
            f"{python} has no rknn-toolkit2. Install Rockchip's wheel in an environment of its own "
            "and give that one's interpreter with --python; docs/rockchip.md says how."
        )
    job = replace(job, target=replace(target, threads=None))
    if loaded.format == "rknn":
        assert loaded.path
        conversion.refuse_precision_flags_for_native_file(loaded, target)
        return replace(job, files=(loaded.path,), context=Build(python, chip))
    model = as_onnx(loaded, folder, EXPORT_OPSET)
    assert model.path
    feeds = _readers.feeds(model)
    samples, warnings = conversion.calibration_samples(target, feeds)
    progress.step(f"Building {loaded.name} for the {chip}")
    parts = [
        *sorted(Path(__file__).parent.glob("*.py")),
        conversion.SCRIPTS / "rknn_toolkit.py",
        versions("onnx"),
        install,
        chip,
        onnx_files(model.path),
        feeds,
        samples,
    ]
    with conversion.converting(loaded, f"the {chip}"):
        made, facts = build_cached(
            parts, folder, partial(run_build, python, chip, model.path, feeds, samples)
        )
    estimates, environment = parse_table(facts["log"])
    return replace(
        job,
        files=(made / _FILE,),
        feeds=feeds,
        converted=True,
        precision="int8" if target.int8 else "float16",
        notes=() if target.is_remote else (_SIMULATED,),
        warnings=(*model.warnings, *warnings, *_fallback_warnings(estimates, chip)),
        context=Build(python, chip, model, estimates, environment, read_outputs(made / OUTPUTS)),
    )


def _check_target(loaded: Loaded, target: Target) -> None:
    if target.device.startswith("ssh") or target.runner or target.cores:
        raise LayerscopeError(
            "rknn-toolkit2 reaches a board by itself, over adb. Use --device adb[:SERIAL], with no "
            "--runner or --cores."
        )
    if loaded.format == "rknn" and not target.is_remote:
        raise LayerscopeError(
            f"{loaded.name} is already built, and only a board can run it. Add --device adb, or "
            "give the ONNX or PyTorch model for the compiler's estimates."
        )


def _chip(target: Target) -> str:
    chip = re.sub(r"[\s_-]", "", str(target.chip or "").lower())
    if chip in _FIRST_GENERATION:
        raise LayerscopeError(
            f"rknn-toolkit2 does not build for the {chip}. Run eval_perf in the first RKNN "
            "toolkit, and give what it prints to layerscope explain."
        )
    if not re.fullmatch(r"r[kv]\d{4}[a-z]?", chip):
        raise LayerscopeError("--runtime rknn needs the Rockchip chip, such as --chip rk3588.")
    return "rk3588" if chip == "rk3588s" else chip


def run_build(
    python: str,
    chip: str,
    model: Path,
    feeds: Mapping[str, Array],
    samples: Sequence[Mapping[str, Array]],
    made: Path,
    task: str = "build",
) -> Metadata:
    """Build into the folder `made`. The task "analyse" also writes analysis.json there."""
    with tempfile.TemporaryDirectory(dir=made.parent) as name:
        work = Path(name)
        onnx.save(within_limits(onnx.load(model)), work / "model.onnx")
        np.savez(work / "inputs.npz", *feeds.values())
        request = {
            "task": task,
            "chip": chip,
            "model": "model.onnx",
            "shapes": {name: array.shape for name, array in feeds.items()},
            "dataset": _dataset(samples, work),
            "inputs": "inputs.npz",
            "output": made / _FILE,
            "outputs": made / OUTPUTS,
        }
        try:
            return {"log": conversion.run_script("rknn_toolkit", request, work, python)}
        except conversion.ConverterError as error:
            if "do_quantization" in str(error):
                raise LayerscopeError(
                    f"The {chip} runs only quantised models. Add --int8, with --calibration."
                ) from error
            if "Invalid target_platform" not in str(error):
                raise
            raise LayerscopeError(
                f"This rknn-toolkit2 does not know the {chip}. Check --chip, or upgrade it."
            ) from error


def _dataset(samples: Sequence[Mapping[str, Array]], work: Path) -> str | None:
    """A line for each batch, with a file for each input."""
    lines = []
    for number, sample in enumerate(samples):
        names = [f"sample_{number}_{index}.npy" for index in range(len(sample))]
        for name, array in zip(names, sample.values(), strict=True):
            np.save(work / name, array)
        lines.append(" ".join(names) + "\n")
    (work / "dataset.txt").write_text("".join(lines))
    return "dataset.txt" if lines else None


def parse_table(log: str) -> tuple[tuple[Kernel, ...], Mapping[str, str]]:
    try:
        run = _logs.parse_text(log, "rknn-toolkit2's output")[-1]
    except LayerscopeError:
        return (), {}
    return run.kernels, run.environment


def _fallback_warnings(kernels: Sequence[Kernel], chip: str) -> tuple[str, ...]:
    if not kernels:
        return ("This toolkit printed no table of operators, so their units are unknown.",)
    harmless = find_output_reshapes(kernels)
    working = (one for n, one in enumerate(kernels) if not one.inserted and n not in harmless)
    fallen = Counter(one.op for one in working if one.unit == "CPU")
    listed = ", ".join(f"{op} x{count}" if count > 1 else str(op) for op, count in fallen.items())
    return (f"On the {chip} these operators fall to the CPU: {listed}.",) if fallen else ()


def read_outputs(path: Path) -> Outputs:
    with np.load(path) as arrays:
        return {f"output_{index}": arrays[f"arr_{index}"] for index in range(len(arrays))}
