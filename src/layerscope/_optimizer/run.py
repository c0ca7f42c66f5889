"""One whole run of the optimiser: export, search, report and write."""

import tempfile
from dataclasses import replace
from pathlib import Path

from layerscope._base.errors import RunError
from layerscope._convert.to_onnx import as_onnx
from layerscope._measure.output_checks import check_outputs, reference_outputs
from layerscope._measure.side_by_side import PROCESSES
from layerscope._optimizer.candidates import CandidateStore, open_store
from layerscope._optimizer.options import OptimizeOptions
from layerscope._optimizer.reporting import build_report
from layerscope._optimizer.search import find_best
from layerscope._optimizer.timing import Timer
from layerscope._records import ReportData
from layerscope._request import Loaded, Schedule, Target


def optimize_model(
    loaded: Loaded,
    output: Path,
    options: OptimizeOptions,
    target: Target,
    schedule: Schedule,
    processes: int = PROCESSES,
) -> ReportData:
    """Write the best candidate to `output`. Finalists are timed in `processes` fresh processes."""
    with tempfile.TemporaryDirectory(prefix="layerscope-") as folder:
        model = as_onnx(loaded, Path(folder))
        with open_store(model, options, Path(folder), output.name, schedule.timeout) as store:
            timer = Timer(store, target, schedule, processes)
            winner = find_best(store, options, timer)
        if run := next((r.run(winner) for r in timer.rounds if r.failed(winner)), None):
            raise RunError(f"Can't time {loaded.name} on {target.runtime}: {run.error}")
        names = (loaded.name, output.name if output.name != loaded.name else f"{output.name} (new)")
        report = build_report(store, winner, timer.rounds, options, names)
        if model is not loaded:
            report = _add_export_check(report, loaded, store)
        warnings = [*model.warnings, *report.warnings, *timer.conversion_warnings(winner)]
        winner.copy_to(output)
    if loaded.random_weights:
        warnings[:0] = [
            f"{loaded.name} was built with random weights, unless its own code loads some, so the "
            "result is only good for timing. Give --checkpoint FILE or --pretrained."
        ]
    return replace(report, output=str(output), warnings=tuple(warnings))


def _add_export_check(report: ReportData, loaded: Loaded, store: CandidateStore) -> ReportData:
    """Check the export against the module. The candidates were only checked against the export."""
    exported, precision = store.reference.cases[0].expected, store.reference.facts.precision
    expected = reference_outputs(loaded, store.folder)
    subject = f"{loaded.name} as exported"
    checks, warnings = check_outputs(subject, loaded, expected, exported, precision, store.folder)
    return replace(report, checks=(*report.checks, *checks), warnings=(*report.warnings, *warnings))
