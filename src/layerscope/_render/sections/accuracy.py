"""Shows the accuracy of runs: beside their latency, or alone where there is no such table."""

from collections.abc import Sequence

from layerscope._base.units import plural
from layerscope._records import Accuracy, Run, describe_accuracy, format_share, run_title
from layerscope._render.blocks import Column, Facts


def accuracy_columns(runs: Sequence[Run]) -> list[Column[Run]]:
    """Return no columns unless a run has an accuracy. Each run names its metric if they differ."""
    kinds = {_describe_method(run.accuracy) for run in runs if run.accuracy}

    def value(run: Run) -> str:
        return format_share(run.accuracy.value) if run.accuracy else "not measured"

    def interval(run: Run) -> str:
        found = run.accuracy
        return f"{format_share(found.low)} to {format_share(found.high)}" if found else ""

    def method(run: Run) -> str:
        return _describe_method(run.accuracy) if run.accuracy and len(kinds) > 1 else ""

    columns = [
        Column("Accuracy", value, value=lambda run: run.accuracy.value if run.accuracy else None),
        Column("95% interval", interval),
        Column("Metric", method, number=False),
    ]
    return columns if kinds else []


def accuracy_caption(runs: Sequence[Run]) -> str:
    kinds = {_describe_method(run.accuracy) for run in runs if run.accuracy}
    return f"Accuracy is {min(kinds)}." if len(kinds) == 1 else ""


def accuracy_facts(runs: Sequence[Run]) -> Facts:
    found = [(run, run.accuracy) for run in runs if run.accuracy]
    return Facts.of("Accuracy", *((run_title(run), describe_accuracy(a)) for run, a in found))


def _describe_method(accuracy: Accuracy) -> str:
    against = "the labels" if accuracy.against == "labels" else "the original model"
    return f"{accuracy.metric} against {against}, on {plural(accuracy.samples, 'sample')}"
