from typing import Any, Unpack

from layerscope import _readers
from layerscope._analysis.budget import Budget, parse_budget
from layerscope._analysis.chips import as_precision
from layerscope._analysis.model import analyse
from layerscope._api.limits import add_budget_checks
from layerscope._api.report import Report
from layerscope._records import View
from layerscope._render.rows import check_view
from layerscope._request import ModelOptions, Source
from layerscope._request.lengths import parse_one_length, refuse_with_lengths


def summary(
    model: Any,
    input: Any = None,
    *,
    prompt: int | str | None = None,
    generate: int | None = None,
    train: bool = False,
    weights: bool = False,
    strict: bool = False,
    budget: Budget | None = None,
    chip: str | None = None,
    precision: str | None = None,
    depth: int | None = None,
    ops: bool = False,
    sort: str | None = None,
    top: int | None = None,
    fold: bool = True,
    **options: Unpack[ModelOptions],
) -> Report:
    """Count each layer's parameters, MACs, FLOPs and memory. Nothing is timed.

    `model` is a module, a path or a MODEL string. `input` is a shape with its batch, a tensor, or
    a list or dict of them; pass `args=` and `kwargs=` for any other call. `train` adds the
    backward pass and `weights` lists each weight with its statistics. `strict` and `budget` add
    to `report.checks`. `chip` adds the shortest time that its peak rates allow, and findings.
    For a model that generates, it also adds `report.fit`, after `prompt` and `generate` tokens.
    With a profile as `chip`, the model gets a `prediction`, and each layer a `predicted_us`.
    `depth`, `ops`, `sort`, `top` and `fold` choose the rows that are printed.
    """
    peaks = profile = None
    if chip or precision:  # these parts are slow to import, and most calls need none
        from layerscope._analysis.prediction.catalog import parse_chip

        peaks, profile = parse_chip(chip, precision)
    view = check_view(View(depth, ops, sort, top, fold), timed=False, predicted=bool(profile))
    limits = parse_budget(budget, timed=bool(profile))
    source = Source.of(model, input, options)
    if lengths := parse_one_length(prompt, generate, default=1):
        from layerscope._measure.fit import count_generation

        refuse_with_lengths(train=train, weights=weights)
        loaded, graphs = count_generation(source, lengths)
    else:
        loaded = _readers.load(source, run=weights)
        graphs = [_readers.read(loaded, train=train, values=weights)]
    if profile and not (peaks and (lengths or graphs[0].decode)):  # which get `fit` instead
        from layerscope._analysis.prediction.predict import analyse_and_predict

        is_optional = peaks is not None  # as the chip's name was valid before it had a profile
        models = [analyse_and_predict(g, profile, precision, weights, is_optional) for g in graphs]
    else:
        models = [analyse(graph, list_weights=weights) for graph in graphs]
    report = Report("summary", models=tuple(models), view=view)
    if peaks:
        from layerscope._measure.advice import add_findings
        from layerscope._measure.fit import add_fit

        report = add_findings(
            report, graph=graphs[0], loaded=loaded, chip=peaks, precision=precision
        )
        report = add_fit(report, graphs, peaks, precision)
    return add_budget_checks(report, limits, strict, as_precision(precision))
