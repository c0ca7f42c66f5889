"""Words the answer that every report begins with: what failed, and then the result."""

from collections.abc import Iterator

from layerscope._analysis.rollup import by_kind
from layerscope._base import units
from layerscope._records import (
    Accuracy,
    Candidate,
    Comparison,
    Model,
    ReportData,
    Run,
    describe_accuracy,
    describe_run,
    format_share,
    run_title,
)
from layerscope._render.blocks import Message
from layerscope._render.sections.candidates import chosen_candidate, format_error, run_of
from layerscope._render.sections.generation import describe_fit, describe_speeds
from layerscope._render.sections.prediction import answer_by_prediction
from layerscope._render.sections.runs import format_real_time, short_titles
from layerscope._render.sections.speed import Speed

MAX_LISTED_STEPS = 5
_KINDS = {
    "convolution": "convolutions",
    "matmul": "matrix multiplications",
    "elementwise": "element-wise operators",
    "copy": "copying data",
    "unknown": "operators of an unknown kind",
}


def answer_messages(report: ReportData) -> list[Message]:
    failures = [Message(text, "failure") for text in _failures(report)]
    result = " ".join(map(_sentence, filter(None, _result(report))))
    return [*failures, Message(result, "answer")] if result else failures


def _sentence(text: str) -> str:
    return text if text.endswith((".", "?", "!")) else f"{text}."


def _failures(report: ReportData) -> Iterator[str]:
    if failed := [check for check in report.checks if not check.passed]:
        start = "A check failed" if len(failed) == 1 else f"{len(failed)} checks failed, the first"
        yield _sentence(f"{start} for {failed[0].subject}: {failed[0].message}")
    names = [run_title(run) for run in report.runs if run.error]
    names = names or [model.name for model in report.models if model.error]
    if names:
        others = f" and {units.plural(len(names) - 1, 'other row')}" * (len(names) > 1)
        yield f"There is no result for {names[0]}{others}. The errors below say why."


def _result(report: ReportData) -> Iterator[str]:
    runs = [run for run in report.runs if not run.error]
    timed = [run for run in runs if run.total_us]
    models = [model for model in report.models if not model.error]
    if chosen := chosen_candidate(report):
        yield from _optimised(report, chosen)
    elif _is_prediction(report):
        yield from answer_by_prediction(report)
        yield from _counted(models[0]) if report.command == "summary" else ()
    elif report.output:
        yield f"{report.output} was written"
        yield _quality(report)
    elif report.comparison:
        yield from _compared(report, report.comparison)
    elif generating := [run for run in runs if run.generation]:
        yield from describe_speeds(generating)
        yield _describe_sound(generating)
    elif len(timed) > 1:
        yield from _ranked_runs(timed)
    elif runs:
        yield from _timed(report, (timed or runs)[0])
    elif report.fit:
        yield from describe_fit(models[0].name, report.fit)
    elif len(models) > 1 and report.command != "summary":
        yield _ranked_models(models)
    elif models:
        yield from _counted(models[0])


def _is_prediction(report: ReportData) -> bool:
    """Whether predicted times are the result. Saved reports of two chips are compared by counts."""
    sources = {
        model.prediction and model.prediction.source for model in report.models if not model.error
    }
    is_measured = bool(report.runs) and report.command != "characterize"
    return len(sources) == 1 and None not in sources and not is_measured


def _optimised(report: ReportData, chosen: Candidate) -> Iterator[str]:
    if chosen is report.candidates[0]:
        run = run_of(report, chosen)
        time = f" ({units.duration(run.total_us)})" if run else ""
        yield (
            f"The model is unchanged: nothing that passed was faster than the original{time}, or "
            "as fast and smaller"
        )
        return
    speed = Speed.of(report.comparison) if report.comparison else Speed(None, None, chosen.ratio)
    effect = _effect_clause(report, chosen)
    yield f"The optimised model {_speed_clause(speed, 'the original')}{effect}"
    steps = chosen.steps[:MAX_LISTED_STEPS]
    more = len(chosen.steps) - len(steps)
    layers = report.layer_precisions
    if quantised := [layer for layer in layers if layer.reason is None]:
        precisions = " or ".join(sorted({layer.precision for layer in quantised}))
        yield f"{len(quantised)} of its {len(layers)} layers with weights are {precisions}"
    elif steps:
        yield f"Changes: {', '.join(steps)}" + f" and {more} more" * (more > 0)


def _effect_clause(report: ReportData, chosen: Candidate) -> str:
    after = run_of(report, chosen)
    if chosen.effect == "retrain":
        return ", but it computes something else and needs retraining"
    if chosen.effect in ("exact", "rounding"):
        if not all(check.conclusive for check in report.checks if check.name == "outputs"):
            return ", but its outputs could not be checked"
        if after and (found := after.accuracy):
            name, samples = _metric_name(found), units.plural(found.samples, "sample")
            return f", with the same outputs ({name} is {format_share(found.value)} on {samples})"
        return ", with the same outputs"
    if accuracy := _accuracy_change(run_of(report, report.candidates[0]), after):
        return f", and its {accuracy}"
    error = chosen.relative_error
    amount = f" by {format_error(error)}" if error else ""
    return f", but its outputs differ{amount}, and its accuracy was not checked"


def _metric_name(accuracy: Accuracy) -> str:
    return accuracy.metric + " agreement" * (accuracy.against == "reference")


def _accuracy_change(before: Run | None, after: Run | None) -> str:
    """Return a text such as "top1 is 97.5% (...) on 600 samples, against 98.0% before"."""
    if not (after and after.accuracy):
        return ""
    text = describe_accuracy(after.accuracy)
    if before and before.accuracy and before.accuracy.against == "labels":
        return f"{text}, against {format_share(before.accuracy.value)} before"
    return text


def _speed_clause(speed: Speed, other: str) -> str:
    if not speed.time_ratio:
        return f"was not timed against {other}"
    if speed.before_us == speed.after_us and not speed.ratio:
        return f"takes the same time as {other} ({units.duration(speed.after_us)})"
    if speed.is_noise:
        return f"is not measurably faster or slower than {other}{speed.describe_times()}"
    if not speed.ratio:  # without raw samples nothing is known of the noise, so it is no verdict
        before, after = units.duration(speed.before_us), units.duration(speed.after_us)
        return f"takes {after}, against {before} for {other}"
    return f"is {speed.describe()} as {other}{speed.describe_times()}"


def _compared(report: ReportData, comparison: Comparison) -> Iterator[str]:
    speed = Speed.of(comparison)
    after, before = comparison.b, comparison.a
    if after == before:
        after, before = f"The second {after}", "the first"
    totals = {change.name: change for change in comparison.totals}
    if speed.time_ratio:
        yield f"{after} {_speed_clause(speed, before)}"
    elif figures := [
        f"{name} go from {show(change.before)} to {show(change.after)}"
        if change.before != change.after
        else f"{name} stay at {show(change.after)}"
        for key, name, show in (
            ("kernel_sum_us", "the kernels' times", units.duration),
            ("macs", "the MACs", units.count),
            ("params", "the parameters", units.count),
        )
        if (change := totals.get(key)) and change.before and change.after
    ]:
        yield f"From {comparison.a} to {comparison.b}, {' and '.join(figures)}"
    yield _quality(report)


def _quality(report: ReportData) -> str:
    """Say where a changed model goes wrong, or else how good its outputs are."""
    if found := next((f for f in report.findings if f.rule == "diverging-layer"), None):
        return found.message
    before, after = [None, None, *report.runs][-2:]
    if accuracy := _accuracy_change(before, after):
        return f"Its {accuracy}"
    passed = (check for check in report.checks if check.passed and check.name == "outputs")
    return next((check.message[:1].upper() + check.message[1:] for check in passed), "")


def _ranked_runs(runs: list[Run]) -> Iterator[str]:
    ranked = sorted(
        zip(runs, short_titles(runs), strict=True), key=lambda pair: pair[0].total_us or 0
    )
    (fastest, first), (slowest, last) = ranked[0], ranked[-1]
    yield (
        f"Of {len(runs):,} rows, {first} has the lowest latency, {units.duration(fastest.total_us)}"
        f", and {last} has the highest, {units.duration(slowest.total_us)}"
    )
    yield _describe_sound(runs)
    scored = [(run.accuracy, title) for run, title in ranked if run.accuracy]
    if len({(accuracy.metric, accuracy.against) for accuracy, _ in scored}) == 1:
        values = [format_share(pick(a.value for a, _ in scored)) for pick in (min, max)]
        span = " to ".join(dict.fromkeys(values))
        own = (
            f", and {format_share(fastest.accuracy.value)} for {first}" if fastest.accuracy else ""
        )
        yield f"Their {_metric_name(scored[0][0])} is {span}" + own * (values[0] != values[1])


def _describe_sound(runs: list[Run]) -> str:
    heard = [(run.real_time_factor, run.audio_us) for run in runs if run.real_time_factor]
    if not heard:
        return ""
    factor, length = min(heard)
    return (
        f"The {'lowest ' * (len(heard) > 1)}real-time factor is {format_real_time(factor)} for "
        f"{units.duration(length)} of sound, which is {'faster' if factor < 1 else 'slower'} than "
        "real time"
    )


def _timed(report: ReportData, run: Run) -> Iterator[str]:
    subject = f"In {run.model}, the model" if report.command == "explain" else run.model
    if run.total_us:
        yield f"{subject} takes {units.duration(run.total_us)} on {describe_run(run)}"
    elif run.kernel_sum_us:
        part = "The kernels that are listed" if run.partial else "The kernels"
        yield f"{part} in {run_title(run)} take {units.duration(run.kernel_sum_us)} in total"
    else:
        yield f"{run_title(run)} has no measured time"
    kinds = by_kind(run)
    is_judged = report.command == "explain" or any(model.prediction for model in report.models)
    yield _describe_sound([run])
    if run.accuracy:
        yield f"Its {describe_accuracy(run.accuracy)}"
    elif is_judged and run.verdict and run.verdict.answer != "unknown":
        yield f"Is this normal? {run.verdict.message}"
    elif not run.partial and (total := sum(kind.time_us or 0 for kind in kinds)):
        share, name = units.percent((kinds[0].time_us or 0) / total), kinds[0].name
        yield f"{share} of the kernels' time goes to {_KINDS.get(name, name)}"


def _ranked_models(models: list[Model]) -> str:
    ranked = sorted(models, key=lambda model: model.totals.macs or 0)
    if _macs(ranked[0]) == _macs(ranked[-1]):
        return f"Each of the {len(models):,} models needs {_macs(ranked[0])} MACs"
    return (
        f"Of {len(models):,} models, {ranked[0].name} has the fewest MACs, {_macs(ranked[0])}, "
        f"and {ranked[-1].name} has the most, {_macs(ranked[-1])}"
    )


def _counted(model: Model) -> Iterator[str]:
    params = units.count(model.totals.params)
    yield f"{model.name} has {params} parameters and needs {_macs(model)} MACs"


def _macs(model: Model) -> str:
    return "at least " * bool(model.uncounted) + units.count(model.totals.macs)
