"""Times a built model. On a board the toolkit's `eval_perf` does that.

Without a board there is only the compiler's table of operators, with its cycle estimates.
"""

import re
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from layerscope import _readers
from layerscope._analysis.matching.by_hints import assign_kernels_to_ops, map_to_source_graph
from layerscope._base.errors import RunError
from layerscope._convert import conversion
from layerscope._records import Graph, Kernel, Run
from layerscope._request import Outputs, Schedule
from layerscope._runtimes.rknn.prepare import OUTPUTS, Build, parse_table, read_outputs
from layerscope._sessions.job import Job, Program, Trace, plan_run, update_run
from layerscope._sessions.opening import trace_job

_TOTAL = re.compile(r"Total (?:Operator Elapsed (?:Per Frame )?)?Time\(us\): ?(\d+(?:\.\d+)?)")
_ESTIMATES = (
    "No board was used, so nothing was timed: the cycles are the compiler's estimates, and it "
    "gives none for the CPU's operators. Add --device adb to measure."
)
_WITHOUT_LAYER_TIMES = ("rv1103", "rv1103b", "rv1106", "rv1106b")  # they have no perf_debug
_NO_LAYER_TIMES = (
    "This chip can't time single layers, so only the compiler's estimates exist for them."
)
_ONE_FIGURE = "The toolkit's eval_perf gives one time, so --runs and --warmup have no effect."


class ToolkitProgram(Program):
    def __init__(self, job: Job, timeout: float) -> None:
        self._job, self._timeout = job, timeout
        self._build: Build = job.context
        self._outputs = None if job.target.is_remote else self._build.simulated

    def benchmark(self, schedule: Schedule) -> Run:
        build = self._build
        environment = {**build.environment, "chip": build.chip}
        run = update_run(plan_run(self._job), {"environment": environment})
        if not self._job.target.is_remote:
            run = replace(run, device="simulator", kernels=build.estimates)
            return update_run(run, {"notes": [_ESTIMATES]})
        printed = self._run_on_board(layers=False)
        if not (total := _TOTAL.search(printed)):
            raise RunError(f"eval_perf printed no time: {conversion.error_tail(printed)}")
        notes = [_ONE_FIGURE, *[_NO_LAYER_TIMES] * (build.chip in _WITHOUT_LAYER_TIMES)]
        return update_run(run, {"reported_total_us": float(total[1]), "notes": notes})

    def trace(self, runs: int) -> Trace:
        if self._job.target.is_remote and self._build.chip not in _WITHOUT_LAYER_TIMES:
            return Trace(1, parse_table(self._run_on_board(layers=True))[0])
        return Trace(0, self._build.estimates)

    def outputs(self) -> Outputs | None:
        return self._outputs

    def _run_on_board(self, layers: bool) -> str:
        job, build = self._job, self._build
        is_checked = job.converted and not layers
        with tempfile.TemporaryDirectory(prefix="layerscope-") as name:
            work = Path(name)
            np.savez(work / "inputs.npz", *job.feeds.values())
            request = {
                "task": "board",
                "chip": build.chip,
                "serial": job.target.device.partition(":")[2] or None,
                "model": job.files[0],
                "layers": layers,
                "inputs": "inputs.npz" if is_checked else None,
                "outputs": OUTPUTS,
            }
            try:
                printed = conversion.run_script(
                    "rknn_toolkit", request, work, build.python, self._timeout
                )
            except conversion.ConverterError as error:
                raise RunError(
                    f"The model did not run on the board ({error}). Check that adb devices lists "
                    f"it, that it is a {build.chip} and that rknn_server is running there."
                ) from error
            if is_checked:
                self._outputs = read_outputs(work / OUTPUTS)
        return printed


def time_kernels(
    job: Job, graph: Graph | None, runs: int, timeout: float | None
) -> tuple[Kernel, ...]:
    with trace_job(job, runs, timeout) as trace:
        model = job.context.model
    if graph is None or model is None:
        return trace.kernels
    ran = graph if model is job.loaded else _readers.read(model)
    known = {op.name for op in ran.ops}
    hints = [_node_named(kernel.name, known) for kernel in trace.kernels]
    kernels = assign_kernels_to_ops(trace.kernels, ran, hints)
    return kernels if ran is graph else map_to_source_graph(kernels, ran, graph)


def _node_named(full_name: str, known: set[str]) -> list[str]:
    """A row is "Type:node", with words added to the node's name as it is fused or rewritten."""
    name = full_name.partition(":")[2]
    ends = [
        len(name),
        *reversed([cut.start() for cut in re.finditer(r"#|[_-](?!\d+(_|#|$))", name)]),
    ]
    return [name[:end] for end in ends if name[:end] in known][:1]
