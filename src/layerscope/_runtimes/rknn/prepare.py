"""Rockchip's NPUs, through the user's own rknn-toolkit2 in another interpreter.

No worker runs these models. Without a board there is only the compiler's table of operators, with
its cycle estimates; with one, the toolkit's `eval_perf` does the timing.
"""

import re
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from layerscope import _logs, _readers
from layerscope._analysis.kernels import find_output_reshapes
from layerscope._analysis.matching.by_hints import assign_kernels_to_ops, map_to_source_graph
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError, RunError
from layerscope._convert import conversion
from layerscope._convert.cache import Metadata, build_cached, versions
from layerscope._convert.to_onnx import as_onnx
from layerscope._onnx.file import onnx_files
from layerscope._records import Graph, Kernel
from layerscope._request import Array, Loaded, Target
from layerscope._request.target import DEFAULT_TIMEOUT_S
from layerscope._runtimes.rknn.opset import within_limits
from layerscope._sessions.job import Job
from layerscope._sessions.local import saved_arrays

EXPORT_OPSET = 18  # torch writes this one without converting

_FILE, _OUTPUTS = "model.rknn", "outputs.npz"
_FIRST_GENERATION = ("rk1806", "rk1808", "rk3399pro", "rv1109", "rv1126")
_TOTAL = re.compile(r"Total (?:Operator Elapsed (?:Per Frame )?)?Time\(us\): ?(\d+(?:\.\d+)?)")
_ESTIMATES = (
    "No board was used, so nothing was timed: the cycles are the compiler's estimates, and it "
    "gives none for the CPU's operators. Add --device adb to measure."
)
_SIMULATED = "The outputs were checked in the toolkit's simulator, not on an NPU."
_ONE_FIGURE = "The toolkit's eval_perf gives one time, so --runs and --warmup have no effect."


class Build(NamedTuple):
    """A job's context. A user's own .rknn file has only the interpreter and the chip."""

    python: str
    chip: str
    model: Loaded | None = None
    estimates: tuple[Kernel, ...] = ()
    environment: Mapping[str, str] = {}
    simulated: list[Array] | None = None


def prepare(loaded: Loaded, target: Target, folder: Path) -> Job:
    _check_target(loaded, target)
    chip, python = _chip(target), conversion.find_interpreter(target.python)
    if not (install := conversion.identify_install(python, "rknn", folder)):
        raise LayerscopeError(
            f"{python} has no rknn-toolkit2. Install Rockchip's wheel in an environment of its own "
            "and give that one's interpreter with --python; docs/rockchip.md says how."
        )
    target = replace(target, threads=None)
    if loaded.format == "rknn":
        assert loaded.path
        conversion.refuse_precision_flags_for_native_file(loaded, target)
        return Job(loaded, target, (loaded.path,), context=Build(python, chip))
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
            parts, folder, partial(_build, python, chip, model.path, feeds, samples)
        )
    estimates, environment = _table(facts["log"])
    return Job(
        loaded,
        target,
        (made / _FILE,),
        feeds,
        converted=True,
        precision="int8" if target.int8 else "float16",
        notes=() if target.is_remote else (_SIMULATED,),
        warnings=(*model.warnings, *warnings, *_fallback_warnings(estimates, chip)),
        context=Build(python, chip, model, estimates, environment, saved_arrays(made / _OUTPUTS)),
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


def _build(
    python: str,
    chip: str,
    model: Path,
    feeds: Mapping[str, Array],
    samples: Sequence[Mapping[str, Array]],
    made: Path,
) -> Metadata:
    with tempfile.TemporaryDirectory(dir=made.parent) as name:
        work = Path(name)
        onnx.save(within_limits(onnx.load(model)), work / "model.onnx")
        np.savez(work / "inputs.npz", *feeds.values())
        request = {
            "task": "build",
            "chip": chip,
            "model": "model.onnx",
            "shapes": {name: array.shape for name, array in feeds.items()},
            "dataset": _dataset(samples, work),
            "inputs": "inputs.npz",
            "output": made / _FILE,
            "outputs": made / _OUTPUTS,
        }
        try:
            return {"log": conversion.run_script("rknn_toolkit", request, work, python)}
        except conversion.ConverterError as error:
            if "target_platform" not in str(error):
                raise
            raise LayerscopeError(
                f"This rknn-toolkit2 does not know the {chip}. Check --chip, or upgrade it."
            ) from error


def _dataset(samples: Sequence[Mapping[str, Array]], work: Path) -> str | None:
    """A line for each batch, with a file for each input."""
    lines = []
    for number, sample in enumerate(samples):
        names = [f"sample_{number}_{place}.npy" for place in range(len(sample))]
        for name, array in zip(names, sample.values(), strict=True):
            np.save(work / name, array)
        lines.append(" ".join(names) + "\n")
    (work / "dataset.txt").write_text("".join(lines))
    return "dataset.txt" if lines else None


def _table(log: str) -> tuple[tuple[Kernel, ...], Mapping[str, str]]:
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


class ToolkitProgram:
    """Gives no samples: a board's time is the toolkit's own, and without one there is none."""

    def __init__(self, job: Job, timeout: float) -> None:
        self._job, self._timeout = job, timeout
        self._build: Build = job.context
        self._outputs: list[Array] | None = None

    def open(self) -> Mapping[str, Any]:
        build = self._build
        facts = {"environment": {**build.environment, "chip": build.chip}}
        if not self._job.target.is_remote:
            self._outputs = build.simulated
            return {
                **facts,
                "device": "simulator",
                "kernels": build.estimates,
                "notes": [_ESTIMATES],
            }
        said = self._on_board(layers=False)
        if not (total := _TOTAL.search(said)):
            raise RunError(f"eval_perf printed no time: {conversion.error_tail(said)}")
        return {**facts, "reported_total_us": float(total[1]), "notes": [_ONE_FIGURE]}

    def _on_board(self, layers: bool) -> str:
        job, build = self._job, self._build
        checked = job.converted and not layers
        with tempfile.TemporaryDirectory(prefix="layerscope-") as name:
            work = Path(name)
            np.savez(work / "inputs.npz", *job.feeds.values())
            request = {
                "task": "board",
                "chip": build.chip,
                "serial": job.target.device.partition(":")[2] or None,
                "model": job.files[0],
                "layers": layers,
                "inputs": "inputs.npz" if checked else None,
                "outputs": _OUTPUTS,
            }
            try:
                said = conversion.run_script(
                    "rknn_toolkit", request, work, build.python, self._timeout
                )
            except conversion.ConverterError as error:
                raise RunError(
                    f"The model did not run on the board ({error}). Check that adb devices lists "
                    f"it, that it is a {build.chip} and that rknn_server is running there."
                ) from error
            self._outputs = saved_arrays(work / _OUTPUTS) if checked else self._outputs
        return said

    def warm_up(self, count: int | None) -> float:
        return 0.0

    def sample(self, count: int, settle: bool) -> Sequence[float]:
        return ()

    def outputs(self) -> list[Array] | None:
        return self._outputs

    def kernels(self, runs: int) -> tuple[Kernel, ...]:
        if self._job.target.is_remote:
            return _table(self._on_board(layers=True))[0]
        return self._build.estimates

    def finish(self) -> Mapping[str, Any]:
        return {}

    def close(self) -> None:
        pass


def kernels(job: Job, graph: Graph | None, runs: int, timeout: float | None) -> tuple[Kernel, ...]:
    found = ToolkitProgram(job, timeout or DEFAULT_TIMEOUT_S).kernels(runs)
    model = job.context.model
    if graph is None or model is None:
        return found
    ran = graph if model is job.loaded else _readers.read(model)
    known = {op.name for op in ran.ops}
    placed = assign_kernels_to_ops(
        found, ran, [_node_named(kernel.name, known) for kernel in found]
    )
    return placed if ran is graph else map_to_source_graph(placed, ran, graph)


def _node_named(full_name: str, known: set[str]) -> list[str]:
    """A row is "Type:node", with words added to the node's name as it is fused or rewritten."""
    name = full_name.partition(":")[2]
    ends = [
        len(name),
        *reversed([cut.start() for cut in re.finditer(r"#|[_-](?!\d+(_|#|$))", name)]),
    ]
    return [name[:end] for end in ends if name[:end] in known][:1]
