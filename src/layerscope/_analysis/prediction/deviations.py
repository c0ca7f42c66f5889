"""Holds a measured run against the prediction for it: the whole time, and each layer's."""

from collections import defaultdict
from typing import NamedTuple

from layerscope._base import units
from layerscope._records import Answer, Finding, Model, Prediction, Run

RULE = "slower-than-predicted"
FAR_SLOWER = 3
LEAST_SHARE = 0.02
"""A layer is named if it takes `FAR_SLOWER` times its prediction, and loses this share by it."""
MAX_NAMED = 3


class LayerTimes(NamedTuple):
    """The times of a layer's kernels, which are given by their places in the run."""

    path: str
    kernels: list[int]
    predicted_us: float
    measured_us: float


def pair_times(model: Model, run: Run) -> list[LayerTimes]:
    """Pair each layer's measured time with the predicted time of all that was fused into it."""
    kernels: dict[str, list[int]] = defaultdict(list)
    for index, kernel in enumerate(run.kernels):
        if kernel.operators and kernel.layers and kernel.time_us:
            kernels[kernel.layers[0]].append(index)
    pairs = []
    for path, indices in kernels.items():
        operators = {op for index in indices for op in run.kernels[index].operators}
        predicted = sum(model.operators[op].predicted_us or 0 for op in operators)
        measured = sum(run.kernels[index].time_us or 0 for index in indices)
        pairs += [LayerTimes(path, indices, predicted, measured)] * bool(predicted)
    return pairs


def judge_time(model: Model, prediction: Prediction, time_us: float) -> tuple[Answer, str]:
    """Answer "Is this normal?". Twice as far out as the interval reaches is a clear no."""
    expected, high = prediction.latency_us, prediction.high_us
    interval = f"{units.duration(prediction.low_us)} to {units.duration(high)}"
    evidence = (
        f"it takes {units.duration(time_us)}, and the prediction for {prediction.chip} is "
        f"{units.duration(expected)} ({interval})"
    )
    if time_us < prediction.low_us:
        return "yes", f"Yes, it is even faster than predicted: {evidence}."
    if time_us <= high:
        return "yes", f"Yes: {evidence}."
    if model.uncounted or not expected:
        return "unknown", f"Can't tell: {evidence}, which leaves out the uncounted operators."
    slower = f"{evidence}, so it is {units.rate(time_us / expected)} times as slow"
    if time_us / high <= high / expected:
        return "unlikely", f"Probably not: {slower}."
    return "no", f"No: {slower}."


def find_slow_layers(model: Model, prediction: Prediction, run: Run, index: int) -> Finding | None:
    """Name the layers that are far slower than predicted, and than the other layers are.

    If all are slow alike, the cause is the device and not a layer. `index` is that of the run.
    """
    pairs = [pair for pair in pair_times(model, run) if pair.path not in prediction.unfamiliar]
    whole = run.kernel_sum_us or 0
    usual = max(_find_usual_ratio(pairs), 1)
    slow = [
        pair
        for pair in sorted(pairs, key=lambda pair: pair.predicted_us - pair.measured_us)
        if pair.measured_us > FAR_SLOWER * usual * pair.predicted_us
        if pair.measured_us - pair.predicted_us > LEAST_SHARE * whole
    ]
    if not slow:
        return None
    listed = ", ".join(
        f"{pair.path or '(model)'} takes {units.duration(pair.measured_us)} against "
        f"{units.duration(pair.predicted_us)}"
        for pair in slow[:MAX_NAMED]
    )
    subject = "1 layer is" if len(slow) == 1 else f"{len(slow)} layers are"
    lost = sum(pair.measured_us - pair.predicted_us for pair in slow)
    return Finding(
        RULE,
        f"{subject} far slower than predicted for {prediction.chip}: {listed}",
        "Layers of these kinds and sizes were faster when the device was measured. Look for "
        "denormal weights with summary --weights, for an unusual shape or attribute, and for a "
        "layer that the runtime leaves to a slower kernel.",
        None if run.partial else lost * min((run.total_us or whole) / whole, 1),
        "depends",
        prediction.source,
        layers=tuple(pair.path for pair in slow),
        run=index,
        kernels=tuple(kernel for pair in slow for kernel in pair.kernels),
    )


def _find_usual_ratio(pairs: list[LayerTimes]) -> float:
    """Return the median of measured over predicted time, with the long layers counting for more."""
    half = sum(pair.predicted_us for pair in pairs) / 2
    for pair in sorted(pairs, key=lambda pair: pair.measured_us / pair.predicted_us):
        if (half := half - pair.predicted_us) <= 0:
            return pair.measured_us / pair.predicted_us
    return 1
