"""Shortens the paths of files, which would fill the page's tables and charts."""

import re
from collections import Counter
from dataclasses import replace

from layerscope._records import ReportData

_FILE = re.compile(r"(?!\w\w+:).*[/\\].*\.\w+(:\w+)?")  # not a name on a hub, as in hf:org/net-v1.5


def find_short_names(report: ReportData) -> dict[str, str]:
    """Map each path to the shortest end of it that no other name has."""
    names = [model.name for model in report.models] + [run.model for run in report.runs]
    if report.comparison:
        names += [report.comparison.a, report.comparison.b]
    ends = {name: _ends(name) for name in names}
    uses = Counter(end for found in ends.values() for end in found)
    short = {name: next((end for end in ends[name] if uses[end] == 1), name) for name in ends}
    return {name: end for name, end in short.items() if end != name}


def _ends(name: str) -> list[str]:
    starts = [found.end() for found in re.finditer(r"[/\\]", name)] if _FILE.fullmatch(name) else []
    return [name[start:] for start in reversed([0, *starts])]


def rename_models(report: ReportData, names: dict[str, str]) -> ReportData:
    def short(name: str) -> str:
        return names.get(name, name)

    def subject(text: str) -> str:
        """Shorten a check's subject, which is a model's name or a run's title."""
        name = max((name for name in names if text.startswith(name)), key=len, default="")
        return short(name) + text.removeprefix(name)

    pair = report.comparison
    return replace(
        report,
        models=tuple(replace(model, name=short(model.name)) for model in report.models),
        runs=tuple(replace(run, model=short(run.model)) for run in report.runs),
        checks=tuple(replace(check, subject=subject(check.subject)) for check in report.checks),
        comparison=pair and replace(pair, a=short(pair.a), b=short(pair.b)),
    )
