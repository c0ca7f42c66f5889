"""Adds a profile's prediction to a report of `profile` or `explain`, and judges its runs by it."""

from dataclasses import replace

from layerscope._analysis.chips import as_precision
from layerscope._analysis.prediction.deviations import find_slow_layers, judge_time
from layerscope._analysis.prediction.predict import analyse_and_predict
from layerscope._analysis.prediction.profile import Profile
from layerscope._analysis.roofline import whole_us
from layerscope._analysis.verdict import judge_run
from layerscope._measure.advice import AnyReport
from layerscope._records import Graph, Run, Verdict, describe_run


def add_expectations(report: AnyReport, graph: Graph | None, profile: Profile | None) -> AnyReport:
    """`graph` is that of the report's one model. A run of another kind keeps its own verdict."""
    if profile is None:
        return report
    if graph is None:
        return _add_note(report, f"To compare with the prediction for {profile.name}, add --model.")
    timed = {
        n: run for n, run in enumerate(report.runs) if run.model == graph.name and not run.error
    }
    fitting = {index: run for index, run in timed.items() if _is_like(run, profile)}
    if not fitting:
        ran = " and ".join(dict.fromkeys(map(describe_run, timed.values())))
        note = (
            f"The profile {profile.name} is for {profile.describe_runtime()}, and the model ran on "
            f"{ran}. So its time is not compared with a prediction."
        )
        return _add_note(report, note) if timed else report
    if other := _find_other_device(next(iter(fitting.values())), profile):
        report = _add_note(report, other)
    model = analyse_and_predict(graph, profile, is_optional=True)
    if not (prediction := model.prediction):
        return replace(report, models=(model,))
    runs, findings = list(report.runs), list(report.findings)
    for index, run in fitting.items():
        if run.noisy or not (time := whole_us(run)):
            continue
        findings += filter(None, [find_slow_layers(model, prediction, run, index)])
        findings.sort(key=lambda found: (found.run or 0, -(found.max_saving_us or 0)))
        outlook = judge_run(run, [found for found in findings if found.run == index]).outlook
        runs[index] = replace(run, verdict=Verdict(*judge_time(model, prediction, time), outlook))
    return replace(report, models=(model,), runs=tuple(runs), findings=tuple(findings))


def _add_note(report: AnyReport, note: str) -> AnyReport:
    return replace(report, notes=(*report.notes, note))


def _is_like(run: Run, profile: Profile) -> bool:
    """Whether a run had the profile's settings. A log does not state them all."""
    return (
        (run.runtime, run.provider) == (profile.runtime, profile.provider)
        and (None in (run.threads, profile.threads) or run.threads == profile.threads)
        and as_precision(run.precision) in (None, profile.precision)
    )


def _find_other_device(run: Run, profile: Profile) -> str | None:
    for key in ("gpu", "soc", "processor"):
        ours, theirs = run.environment.get(key), profile.environment.get(key)
        if ours and theirs and ours != theirs:
            return f"The profile {profile.name} was made on {theirs}, and the model ran on {ours}."
    return None
