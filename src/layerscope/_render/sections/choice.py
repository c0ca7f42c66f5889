"""Names the best row of a table that was held to a budget."""

from collections.abc import Iterator

from layerscope._base import units
from layerscope._records import ReportData, Run, run_title
from layerscope._render.blocks import Message


def choice_messages(report: ReportData) -> Iterator[Message]:
    judged = [run for run in report.runs if run.within_budget is not None and run.total_us]
    if len(judged) < 2:
        return
    wrong = {check.subject for check in report.checks if not check.passed}
    fitting = [run for run in judged if run.within_budget and run_title(run) not in wrong]
    if not fitting:
        yield Message("No row meets the budget and passes its checks.")
        return
    best = max(fitting, key=_merit)
    reasons = ["the most accurate", "the largest size", "the row with the most items a second"]
    if len({run.batch for run in fitting}) == 1:
        reasons[2] = "the fastest"
    decisive = (why for n, why in enumerate(reasons) if len({_merit(r)[n] for r in fitting}) > 1)
    reason = next(decisive, "the only row")
    yield Message(
        f"Best choice: {run_title(best)}, at {units.duration(best.total_us)}. It is {reason} "
        "within the budget."
    )


def _merit(run: Run) -> tuple[float, float, float]:
    """Rank by accuracy against labels, then by size, and then by speed."""
    has_labels = run.accuracy and run.accuracy.against == "labels"
    accuracy = run.accuracy.value if run.accuracy and has_labels else 0
    return accuracy, run.size or 0, (run.batch or 1) / (run.total_us or 1)
