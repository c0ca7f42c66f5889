"""Builds a report's main table with raw figures, for CSV and data frames."""

import csv
import io
from dataclasses import asdict, replace

from layerscope._base import units as units
from layerscope._records import Comparison, Kernel, Model, ReportData, Run, Weight
from layerscope._render.blocks import printable
from layerscope._render.document import detailed_model, matched_run
from layerscope._render.rows import Row, is_ranking, table_rows
from layerscope._render.sections.runs import throughput

Record = dict[str, object]


def main_table(report: ReportData) -> list[Record]:
    if report.candidates:
        return _candidates(report)
    if report.comparison:
        return _changes(report.comparison)
    if report.command != "explain" and (model := detailed_model(report)):
        return list(map(_weight, model.weights)) or _layers(report, model)
    if any(run.kernels for run in report.runs):
        return [_kernel(i, run, k) for i, run in enumerate(report.runs) for k in run.kernels]
    if report.runs:
        return [_run(report, run) for run in report.runs]
    if report.models:
        return [_model(model) | _prediction(report, model) for model in report.models]
    return [asdict(check) for check in report.checks]


def draw_csv(report: ReportData) -> str:
    records, text = main_table(report), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if records:
        writer.writerow(records[0])
    writer.writerows(map(_escape_formula, record.values()) for record in records)
    return text.getvalue().removesuffix("\n")


def _escape_formula(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _pick(record: object, names: str) -> Record:
    return {name: getattr(record, name, None) for name in names.split()}


def _shapes(record: Row | Kernel) -> Record:
    return {
        "input_shapes": " ".join(map(units.shape, record.input_shapes)),
        "output_shapes": " ".join(map(units.shape, record.output_shapes)),
    }


def _layers(report: ReportData, model: Model) -> list[Record]:
    run, view = matched_run(report, model), replace(report.view, fold=False)
    rows = table_rows(model, run.kernels if run else (), view)
    flat = view.ops or is_ranking(view)
    records = []
    for row in rows if flat else [row for row in rows if row.layer]:
        record = _pick(row, "path type settings calls") | _shapes(row)
        if flat:
            record["op"] = None if row.layer else row.label[1:-1]
        record |= _pick(row, "params macs flops output_bytes bytes_read bytes_written live_bytes")
        if not flat:
            record |= _pick(row.layer, "depth own_params own_macs own_flops")
        record["uncounted"] = row.uncounted
        if model.prediction:
            record["predicted_us"] = row.predicted_us
        if run:
            record |= _pick(row, "time_us gflops_per_s fused_into")
        records.append(record)
    return records + (
        _kernels_without_layer(run, records[0]) if run and records and not view.top else []
    )


def _kernels_without_layer(run: Run, example: Record) -> list[Record]:
    """Return a row for each kernel that belongs to no layer, so that its time is not lost."""
    return [
        dict.fromkeys(example)
        | {"path": f"({'inserted' if k.inserted else 'unmatched'}) {k.name}", "type": k.op}
        | {"time_us": k.time_us}
        for k in run.kernels
        if not k.layers
    ]


def _kernel(index: int, run: Run, kernel: Kernel) -> Record:
    return {
        "run": index,
        "model": run.model,
        **_pick(kernel, "name op kind function unit calls time_us cycles dtype inserted"),
        **_shapes(kernel),
        "layers": " ".join(kernel.layers),
        **_pick(kernel, "macs flops bytes_moved bound efficiency"),
    }


def _run(report: ReportData, run: Run) -> Record:
    model = report.model_of(run)
    return {
        **_pick(run, "model runtime device threads batch precision"),
        **(_pick(model and model.totals, "params macs") if report.models else {}),
        **{f"{name}_us": time for name, time in asdict(run.latency_us).items()},
        **_prediction(report, model),
        "items_per_s": throughput(run),
        **(_accuracy(run) if any(other.accuracy for other in report.runs) else {}),
        **_pick(run, "reported_total_us load_us first_run_us file_bytes peak_memory_bytes"),
        **_pick(run, "gpu_memory_bytes error"),
        "warnings": " ".join(run.warnings),
        **{
            key: getattr(run, key)
            for key in ("provider", "size", "within_budget")
            if _is_used(report, key)
        },
    }


def _is_used(report: ReportData, key: str) -> bool:
    return any(getattr(run, key) is not None for run in report.runs)


def _accuracy(run: Run) -> Record:
    details = _pick(run.accuracy, "metric low high samples against")
    value = run.accuracy and run.accuracy.value
    return {"accuracy": value, **{f"accuracy_{name}": cell for name, cell in details.items()}}


def _weight(weight: Weight) -> Record:
    return {
        **_pick(weight, "name path"),
        "shape": units.shape(weight.shape),
        **_pick(weight, "dtype bytes buffer trainable"),
        **_pick(weight.values, "min max mean zeros nans infinities denormals"),
    }


def _model(model: Model) -> Record:
    return {
        "model": model.name,
        "inputs": " ".join(units.shape(port.shape) for port in model.inputs),
        **asdict(model.totals),
        "uncounted": " ".join(entry.op for entry in model.uncounted),
        "error": model.error,
    }


def _prediction(report: ReportData, model: Model | None) -> Record:
    if not any(other.prediction for other in report.models):
        return {}
    figures = _pick(model and model.prediction, "latency_us low_us high_us")
    return {f"predicted_{name.removeprefix('latency_')}": time for name, time in figures.items()}


def _candidates(report: ReportData) -> list[Record]:
    records = []
    for candidate in report.candidates:
        run = None if candidate.run is None else report.runs[candidate.run]
        records.append(
            _pick(candidate, "name chosen passed nodes file_bytes max_abs_error relative_error")
            | {"median_us": run and run.total_us, **_pick(run, "peak_memory_bytes")}
            | {"ratio": candidate.ratio and candidate.ratio.value, "verdict": candidate.verdict}
        )
    return records


def _changes(comparison: Comparison) -> list[Record]:
    groups = [("total", None, comparison.totals), ("operator", None, comparison.operators)]
    layers = [("layer", layer.path, layer.changes) for layer in comparison.layers]
    return [
        {"scope": scope, "path": path, **asdict(change)}
        for scope, path, changes in (*groups, *layers)
        for change in changes
    ]
