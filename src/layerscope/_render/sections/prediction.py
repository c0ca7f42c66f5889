"""Words predicted times. They always say that they are predicted, and by what."""

from collections.abc import Iterator, Sequence

from layerscope._base import units
from layerscope._records import Model, Prediction, ReportData
from layerscope._render.blocks import Facts
from layerscope._render.sections.speed import format_factor

MAX_NAMED = 5


def describe_chip(prediction: Prediction) -> str:
    """Such as "raspberry-pi-4 (ncnn, 4 threads, float16)"."""
    threads = units.plural(prediction.threads, "thread") if prediction.threads else None
    details = ", ".join(filter(None, (prediction.runtime, threads, prediction.precision)))
    return f"{prediction.chip} ({details})"


def describe_interval(prediction: Prediction) -> str:
    return f"{units.duration(prediction.low_us)} to {units.duration(prediction.high_us)}"


def describe_latency(model: Model) -> str:
    """Such as "12.0 ms (10.4 ms to 13.8 ms)". With uncounted operators it is a lower bound."""
    if not (prediction := model.prediction):
        return ""
    if model.uncounted:
        return f"{units.duration(prediction.latency_us)}, and more for the uncounted operators"
    return f"{units.duration(prediction.latency_us)} ({describe_interval(prediction)})"


def answer_by_prediction(report: ReportData) -> Iterator[str]:
    """Word the answer of a report that has predicted times, and no measured ones."""
    models = [model for model in report.models if model.prediction]
    if not (first := models[0].prediction if models else None):
        return
    chip = describe_chip(first)
    if report.command == "characterize":
        yield (
            f"{report.output} predicts times on {chip}. Its median error on networks that were "
            f"left out of the fit is {units.percent(first.median_error)}"
        )
    elif report.comparison and len(models) == 2:
        yield from _compare(models[0], models[1], chip)
    elif len(models) > 1 and report.command != "summary":
        fastest, *_, slowest = sorted(models, key=_latency)
        yield (
            f"Of {len(models):,} models on {chip}, {fastest.name} has the lowest predicted latency,"
            f" {describe_latency(fastest)}, and {slowest.name} has the highest, "
            f"{describe_latency(slowest)}"
        )
    else:
        yield f"{models[0].name} is predicted to take {describe_latency(models[0])} on {chip}"


def _latency(model: Model) -> float:
    return model.prediction.latency_us if model.prediction else 0


def _compare(before: Model, after: Model, chip: str) -> Iterator[str]:
    """Call one model faster only if the intervals are apart."""
    a, b = before.prediction, after.prediction
    assert a and b
    is_apart = (b.high_us < a.low_us and not after.uncounted) or (
        a.high_us < b.low_us and not before.uncounted
    )
    if is_apart and a.latency_us and b.latency_us:
        ratio = b.latency_us / a.latency_us
        speed = f"{format_factor(max(ratio, 1 / ratio))} times as {'slow' if ratio > 1 else 'fast'}"
        times = f"{units.duration(a.latency_us)} to {units.duration(b.latency_us)}"
        yield f"{after.name} is predicted to be {speed} as {before.name} on {chip} ({times})"
        return
    yield (
        f"On {chip}, {after.name} is predicted to take {describe_latency(after)}, and "
        f"{before.name} {describe_latency(before)}"
    )
    yield "The intervals overlap, so only a measurement can say which is faster"


def prediction_facts(report: ReportData) -> Iterator[Facts]:
    """Yield the facts of each profile that was used, with the latencies if there are few."""
    by_source: dict[tuple[str, str], list[Model]] = {}
    for model in report.models:
        if model.prediction:
            by_source.setdefault((model.prediction.chip, model.prediction.source), []).append(model)
    for models in by_source.values():
        prediction = models[0].prediction
        assert prediction
        error = units.percent(prediction.median_error)
        yield Facts.of(
            f"Predicted for {describe_chip(prediction)}",
            *(_list_latencies(models) if report.command != "sweep" and len(models) < 3 else ()),
            ("Error", f"{error} at the median, on families of networks that the fit did not see"),
            ("Interval", "It is as wide as it takes to hold 9 in 10 of their measured times."),
            ("Source", prediction.source),
        )


def _list_latencies(models: Sequence[Model]) -> Iterator[tuple[str, str]]:
    for model, side in zip(
        models, ("Before", "After") if models[1:] else ("Latency",), strict=True
    ):
        yield side, describe_latency(model)


def warn_of_unfamiliar(prediction: Prediction) -> str:
    names = [path or "(model)" for path in prediction.unfamiliar]
    more = f" and {len(names) - MAX_NAMED:,} more" * (len(names) > MAX_NAMED)
    return (
        f"These layers are unlike anything that was measured on {prediction.chip}, so the interval "
        f"is wider for them: {', '.join(names[:MAX_NAMED])}{more}."
    )
