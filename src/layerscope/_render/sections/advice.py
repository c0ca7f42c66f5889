"""The blocks for "Is this normal?" and for the findings."""

from collections.abc import Iterator, Mapping

from layerscope._analysis.roofline import rate_text, whole_us
from layerscope._analysis.verdict import judge_run
from layerscope._base import units as units
from layerscope._records import Effect, Finding, ReportData, Roofline, Run, run_title
from layerscope._render.blocks import Block, Command, Facts, Message, optional
from layerscope._render.sections.kernels import exact_time

MOST_LAYERS = 3

EFFECTS: Mapping[Effect, str] = {
    "exact": "stay the same",
    "rounding": "stay the same, to rounding",
    "calibrate": "change a little: needs calibration samples",
    "retrain": "change: needs retraining",
    "depends": "may change, depending on how it is done",
}


def advice_blocks(report: ReportData, *, list_findings: bool = True) -> Iterator[Block]:
    listed = report.findings if list_findings else ()
    runs = [(n, run) for n, run in enumerate(report.runs) if _shows_verdict(report, run)]
    detailed = [n for n, run in enumerate(report.runs) if run.kernels or run.op_totals]
    for index, run in runs:
        own = [finding for finding in report.findings if finding.run == index]
        if len(runs) > 1:
            numbered = index in detailed and len(detailed) > 1  # as above its tables
            start = f"Run {detailed.index(index) + 1}: " if numbered else ""
            yield Message(start + run_title(run), "heading")
        yield _verdict_facts(run, own)
        yield from _finding_blocks([f for f in listed if f.run == index], run)
    if report.roofline:
        yield Facts.of(f"On {report.roofline.chip}", *_roofline_pairs(report.roofline, None))
    shown = {index for index, _ in runs}
    yield from _finding_blocks([f for f in listed if f.run not in shown], None)


def _shows_verdict(report: ReportData, run: Run) -> bool:
    """In a table of many models, only a run with kernels or a bound shows its verdict."""
    if run.error or report.command not in ("explain", "profile", "demo"):
        return False
    model = report.model_of(run)
    bounded = bool((run.roofline and run.roofline.macs) or (model and model.prediction))
    alone = len(report.runs) == 1 and report.command == "explain" and not run.generation
    return bool(run.kernels or run.op_totals or bounded or alone)


def _verdict_facts(run: Run, findings: list[Finding]) -> Facts:
    verdict = run.verdict or judge_run(run, findings)  # older reports have none
    pairs = _roofline_pairs(run.roofline, whole_us(run)) if run.roofline else []
    return Facts.of(
        "Is this normal?", ("Answer", f"{verdict.message} {verdict.outlook}".strip()), *pairs
    )


def _roofline_pairs(roofline: Roofline, whole: float | None) -> list[tuple[str, str | None]]:
    return [
        ("Fastest possible", _fastest(roofline, whole)),
        ("Peak", _peaks(roofline)),
        ("Source", roofline.source if _peaks(roofline) else None),
        *(("Note", note) for note in roofline.notes),
    ]


def _fastest(roofline: Roofline, whole: float | None) -> str | None:
    if roofline.min_latency_us is None:
        return None if whole else f"not known: {roofline.doubt}"
    reason = {
        "compute": f"{units.count(roofline.macs)} MACs at the peak rate",
        "memory": "moving the weights, inputs and outputs once",
    }.get(roofline.limit or "", "the peak rates")
    unknown = roofline.peak_flops_per_s is None
    caveat = ". No compute rate is known, so the true minimum may be much longer" * unknown
    against = f", against {units.duration(whole)} here" if whole else ""
    return f"{units.duration(roofline.min_latency_us)} for {reason}{against}{caveat}"


def _peaks(roofline: Roofline) -> str | None:
    compute, bandwidth = roofline.peak_flops_per_s, roofline.peak_bytes_per_s
    if not (compute or bandwidth):
        return None
    precision = roofline.precision
    rate = f"{rate_text(compute, precision)} in {precision}" if compute else "compute unknown"
    return f"{rate}, " + (f"{units.size(bandwidth)}/s" if bandwidth else "bandwidth unknown")


def _finding_blocks(findings: list[Finding], run: Run | None) -> Iterator[Block]:
    if findings:
        ranked = any(finding.max_saving_us for finding in findings) and len(findings) > 1
        yield Message("What to change" + ", by the most each could save" * ranked, "heading")
    for rank, finding in enumerate(findings, 1):
        yield Facts.of(
            f"{rank}. {finding.message}",
            ("Advice", finding.advice),
            ("Saves", _saving(finding, run)),
            ("Outputs", EFFECTS.get(finding.effect, finding.effect)),
            ("Layers", _layers(finding)),
            ("Command", Command(finding.command or "")),
            ("Source", finding.source),
        )


def _saving(finding: Finding, run: Run | None) -> str | None:
    if finding.max_saving_us is None:
        return "not known, as rows are missing" if run and run.partial else None
    speedup = optional(lambda ratio: f", a speed-up of {units.rate(ratio)}x", finding.max_speedup)
    return f"at most {exact_time(finding.max_saving_us)}{speedup}"


def _layers(finding: Finding) -> str:
    names = [path or "(model)" for path in finding.layers]
    more = f" and {len(names) - MOST_LAYERS:,} more" if len(names) > MOST_LAYERS else ""
    return ", ".join(names[:MOST_LAYERS]) + more
