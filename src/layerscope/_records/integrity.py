"""Checks that the parts of a report fit together, which their types alone do not show."""

from collections.abc import Iterable, Sized

from layerscope._records.model import Model
from layerscope._records.report import ReportData
from layerscope._records.verdicts import Ratio


def check_integrity(report: ReportData) -> None:
    """Raise a ValueError that names the first key that is wrong."""
    for index, model in enumerate(report.models):
        _check_layers(model, f"models[{index}]")
    for index, run in enumerate(report.runs):
        joined = (model for model in report.models if model.name == run.model and model.operators)
        operators = [operator for kernel in run.kernels for operator in kernel.operators]
        for model in joined:
            _check_indices(operators, model.operators, f"runs[{index}].kernels[].operators")
        times = [run.total_us, *run.samples_us, *(kernel.time_us for kernel in run.kernels)]
        if any(time is not None and time < 0 for time in times):
            raise ValueError(f"runs[{index}] has a negative time")
    for index, finding in enumerate(report.findings):
        _check_indices([finding.run], report.runs, f"findings[{index}].run")
        if finding.run is not None:
            kernels = report.runs[finding.run].kernels
            _check_indices(finding.kernels, kernels, f"findings[{index}].kernels")
    for index, candidate in enumerate(report.candidates):
        _check_indices([candidate.run], report.runs, f"candidates[{index}].run")
        _check_ratio(candidate.ratio, f"candidates[{index}].ratio")
    _check_ratio(report.comparison.latency if report.comparison else None, "comparison.latency")


def _check_indices(indices: Iterable[int | None], items: Sized, key: str) -> None:
    for index in indices:
        if index is not None and not 0 <= index < len(items):
            raise ValueError(f"{key} is {index}, but the list it points to has {len(items)} items")


def _check_ratio(ratio: Ratio | None, key: str) -> None:
    if ratio and min(ratio.low, ratio.value, ratio.high) <= 0:
        raise ValueError(f"{key} is not above 0")


def _check_layers(model: Model, key: str) -> None:
    """Check that the layers form one tree, and that each operator belongs to one of them."""
    depths: dict[str | None, int] = {None: -1}
    for index, layer in enumerate(model.layers):
        is_placed = layer.parent in depths and layer.depth == depths[layer.parent] + 1
        if not is_placed or layer.path in depths or (index == 0) != (layer.parent is None):
            raise ValueError(f"{key}.layers[{index}] does not fit into the tree of layers")
        depths[layer.path] = layer.depth
    for index, operator in enumerate(model.operators):
        if operator.path not in depths:
            raise ValueError(f"{key}.operators[{index}].path names no layer")
