from collections.abc import Mapping
from dataclasses import replace

from layerscope._analysis.budget import limit_checks, mark_within_budget
from layerscope._api.report import Report


def add_budget_checks(
    report: Report, limits: Mapping[str, float], strict: bool = False, precision: str | None = None
) -> Report:
    """Return the report with a check for `strict` and for each limit of a parsed budget."""
    checks = tuple(limit_checks(report, limits, strict, precision))
    runs = mark_within_budget(report, limits) if limits else report.runs
    return replace(report, checks=(*report.checks, *checks), runs=runs)
