"""Predicts the time of a model and of each operator, from shapes and a profile."""

from collections import defaultdict
from dataclasses import replace

from layerscope._analysis.chips import as_precision
from layerscope._analysis.cost import cost
from layerscope._analysis.kernels import weights_precision
from layerscope._analysis.model import Predicted, analyse
from layerscope._analysis.prediction.costs import Costs
from layerscope._analysis.prediction.profile import Profile
from layerscope._analysis.prediction.steps import list_steps
from layerscope._analysis.prediction.work import list_work
from layerscope._base.errors import LayerscopeError
from layerscope._base.gc import pause_gc
from layerscope._records import Graph, Model, Prediction

FAR_LONGER = 10
"""A kernel that takes this many times as long as any measured one of its kind is unfamiliar."""
NAMED_SHARE = 0.01
"""Unfamiliar layers are named if those of their kind could together take this share."""


def analyse_and_predict(
    graph: Graph,
    profile: Profile,
    precision: str | None = None,
    list_weights: bool = False,
    is_optional: bool = False,
) -> Model:
    """Count a model and predict its time. If that `is_optional`, a refusal is only a note."""
    try:
        predicted = predict(graph, profile, precision)
    except LayerscopeError as error:
        if not is_optional:
            raise
        model = analyse(graph, list_weights=list_weights)
        return replace(model, notes=(*model.notes, f"No time is predicted. {error}"))
    model = analyse(graph, list_weights=list_weights, predicted=predicted)
    if graph.backward:
        return replace(model, notes=(*model.notes, "The predicted time is for inference only."))
    return model


def _check_precision(profile: Profile, precision: str, is_stated: bool) -> None:
    """Refuse another precision than the profile's. It `is_stated` if `--precision` gave it.

    A runtime converts float32 weights to 16 bits when it loads them, but never to integers.
    """
    precision = as_precision(precision) or precision
    converts = precision == "float32" and "16" in profile.precision and not is_stated
    if precision == profile.precision or converts:
        return
    cause = f"--precision says {precision}" if is_stated else f"the model is {precision}"
    remedy = (
        "Leave out --precision"
        if is_stated
        else f"Give --precision {profile.precision} if the model will be converted"
    )
    raise LayerscopeError(
        f"The profile {profile.name} is for {profile.precision}, but {cause}. A time in one "
        f"precision says little about another. {remedy}, or measure it with layerscope bench."
    )


@pause_gc()
def predict(graph: Graph, profile: Profile, precision: str | None = None) -> Predicted:
    """Predict for the `precision` that the model will be converted to, or else for its own."""
    _check_precision(profile, precision or weights_precision(graph), precision is not None)
    costs, fused = Costs(profile.costs, profile.general_costs), set(profile.fused)
    works = list_work(list_steps(graph), profile.channel_block)
    times = [0.0] * len(graph.ops)
    unfamiliar: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for work in works:
        kind, time = costs.find_time(work)
        main = works[work.host] if work.host is not None and work.kind in fused else work
        times[main.operators[0]] += time
        if time > FAR_LONGER * profile.longest_us.get(kind, 0) * work.counts["calls"]:
            unfamiliar[kind].append((work.operators[0], time))
    errors, total = profile.errors, sum(times)
    sums = {kind: sum(time for _, time in found) for kind, found in unfamiliar.items()}
    doubtful = sum(sums.values())
    named = [
        index
        for kind, found in unfamiliar.items()
        if sums[kind] * errors.unfamiliar > NAMED_SHARE * total
        for index, _ in found
    ]
    named += [n for n, op in enumerate(graph.ops) if op.kind == "unknown" and cost(op) is None]
    prediction = Prediction(
        total,
        (total - doubtful + doubtful / errors.unfamiliar) / errors.interval,
        (total - doubtful + doubtful * errors.unfamiliar) * errors.interval,
        profile.source,
        profile.name,
        profile.runtime,
        profile.threads,
        profile.precision,
        errors.median,
        tuple(dict.fromkeys(graph.ops[index].path for index in sorted(named))),
    )
    return Predicted(prediction, times)
