"""Collects the checks, notes, warnings and errors from all parts of a report."""

from collections import defaultdict
from collections.abc import Iterator

from layerscope._records import Check, Model, ReportData, Run, run_title
from layerscope._render.blocks import Facts, Message
from layerscope._render.sections.prediction import warn_of_unfamiliar

MAX_LISTED_LIMITS = 6
_MAX_SUBJECTS = {"note": 2, "warning": 4}


def check_facts(report: ReportData) -> Facts:
    """List the checks, with failures last. Many limits that were met share one line."""
    met = sum(map(_is_met_limit, report.checks))
    folded = met > MAX_LISTED_LIMITS
    listed = [check for check in report.checks if not (folded and _is_met_limit(check))]
    results = [
        (_verdict(check), f"{check.subject}: {check.message}")
        for check in sorted(listed, key=lambda check: not check.passed)
    ]
    summed = [("passed", f"{met} checks of --budget or --strict")] if folded else []
    return Facts.of("Checks", *summed, *results)


def _verdict(check: Check) -> str:
    if check.passed and not check.conclusive:
        return "not checked" if check.name == "outputs" else "undecided"
    return "passed" if check.passed else "FAILED"


def _is_met_limit(check: Check) -> bool:
    return check.passed and check.name.startswith(("budget:", "strict"))


def messages(report: ReportData) -> list[Message]:
    """List each message once. It names its model or run, unless it applies to all of them."""
    found = [Message(note, "note") for note in report.notes]
    found += [Message(warning, "warning") for warning in report.warnings]
    groups: list[list[tuple[str, Model | Run]]] = [
        [(model.name, model) for model in report.models],
        [(run_title(run), run) for run in report.runs],
    ]
    general = set(found)
    for parts in groups:
        about: dict[Message, list[str]] = defaultdict(list)
        for name, part in parts:
            for message in _own_messages(part):
                if message not in general:
                    about[message].append(name)
        for message, names in about.items():
            prefix = "" if len(names) >= len(parts) else _subjects(names, message)
            found.append(Message(prefix + message.text, message.level))
    order = ("note", "warning", "error")
    return sorted(dict.fromkeys(found), key=lambda message: order.index(message.level))


def _subjects(names: list[str], message: Message) -> str:
    if len(names) > _MAX_SUBJECTS.get(message.level, len(names)):
        return f"{names[0]} and {len(names) - 1} more: "
    return "; ".join(dict.fromkeys(names)) + ": "


def _own_messages(part: Model | Run) -> Iterator[Message]:
    yield from (Message(note, "note") for note in part.notes)
    yield from (Message(warning, "warning") for warning in part.warnings)
    if part.error:
        yield Message(part.error, "error")
    if isinstance(part, Model) and part.prediction and part.prediction.unfamiliar:
        yield Message(warn_of_unfamiliar(part.prediction), "warning")
    if isinstance(part, Model) and part.uncounted:
        names = ", ".join(entry.op for entry in part.uncounted)
        yield Message(
            f"No cost is known for {names}, so the totals are lower bounds. "
            "You can add a rule with layerscope.register_cost.",
            "warning",
        )
