"""Finds the layers at which a model begins to differ from its reference, for `--layers`."""

import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from layerscope import _runtimes
from layerscope._analysis.layer_errors.errors import LayerErrors
from layerscope._analysis.layer_errors.pairing import Pairs, pair_taps
from layerscope._analysis.layer_errors.taps import Replay, Taps, find_sinks
from layerscope._analysis.outputs.comparison import TOLERANCES, compare_outputs
from layerscope._base import progress
from layerscope._base import units as units
from layerscope._base.errors import LayerscopeError
from layerscope._measure.inspection import (
    REPLAYABLE_FORMATS,
    Inspected,
    open_inspected,
    open_replayable,
)
from layerscope._measure.output_checks import reference_outputs
from layerscope._records import Comparison, ReportData
from layerscope._request import Array, Dataset, Feeds, Loaded, Outputs
from layerscope._sessions.job import Job
from layerscope._sessions.opening import open_session

MAX_SAMPLES = 4
_NOT_COMPARED = "The layers were not compared: "


def check_inspectable(reference: Loaded, runtime_name: str) -> None:
    """Refuse `--layers` before any slow work, where it can't be done."""
    if reference.format not in REPLAYABLE_FORMATS:
        raise LayerscopeError(
            f"--layers runs the layers of the first model one by one, which needs an ONNX file or "
            f"a PyTorch model, and {reference.name} is neither. Give such a model first."
        )
    runtime = _runtimes.RUNTIMES[runtime_name]
    has_reader = runtime.expose_taps or runtime.analyse_layers
    if not has_reader and REPLAYABLE_FORMATS.isdisjoint(runtime.native_formats):
        raise LayerscopeError(
            f"--layers can't read the tensors inside a model on {runtime.name}. Leave it out, or "
            "compare with the model as an ONNX file."
        )


def add_layer_errors(
    report: ReportData,
    reference: Loaded,
    job: Job,
    dataset: Dataset | None,
    folder: Path,
    timeout: float | None = None,
) -> ReportData:
    """Add the error of each layer of `job`, and findings for the layers that do the harm."""
    progress.step(f"Comparing the layers of {reference.name}")
    try:
        if job.runtime.analyse_layers:
            rows, findings = job.runtime.analyse_layers(job, Path(tempfile.mkdtemp(dir=folder)))
            count, warnings = 1, list[str]()
        else:
            job = job if job.converted else job.with_options(optimize=False)
            outputs = reference_outputs(reference, folder), _run_plainly(job, folder, timeout)
            a = open_replayable(reference, folder)
            with open_inspected(job, folder, timeout) as b:
                errors, warnings = _collect(a, b, outputs, dataset.feeds() if dataset else ())
            rows, findings, count = errors.rows(), errors.findings(), errors.samples
    except LayerscopeError as error:
        return replace(report, warnings=(*report.warnings, f"{_NOT_COMPARED}{error}"))
    comparison = report.comparison or Comparison(reference.name, Path(report.output or "").name)
    note = f"The layers were compared on {units.plural(count, 'input')}."
    if not findings:
        note += " No single layer adds an error that matters to the outputs."
    return replace(
        report,
        comparison=replace(comparison, layer_errors=rows),
        findings=(*findings, *report.findings),
        notes=(*report.notes, note),
        warnings=(*report.warnings, *warnings),
    )


def _run_plainly(job: Job, folder: Path, timeout: float | None) -> Outputs:
    """Run the job without reading any inner tensor."""
    if job.live:
        return reference_outputs(job.loaded, folder)
    with open_session(job.with_options(untimed=True), timeout) as session:
        return session.infer()


def _collect(
    a: Inspected, b: Inspected, outputs: tuple[Outputs, Outputs], samples: Iterable[Feeds]
) -> tuple[LayerErrors, list[str]]:
    """Pair the taps on the models' own input, and measure them on the samples, or else on that."""
    (seen_a, expected), (seen_b, actual) = a.run(a.feeds, {}), b.run(b.feeds, {})
    if not (a.taps and b.taps):
        raise LayerscopeError("there is no float tensor inside the model to read.")
    if compare_outputs(
        _name_like(outputs[0], seen_a), _name_like(outputs[0], a.run(a.feeds, {})[0])
    ).fault:
        raise LayerscopeError("the reference gives other outputs in each run.")
    warnings = _check_undisturbed(outputs, seen_a, seen_b)
    pairs = pair_taps(a.taps, b.taps, expected, actual, _replay(a, a.feeds))
    if compare_outputs(*outputs).fault:
        warnings += _describe_gaps(a.taps, b.taps, pairs)
    errors = LayerErrors(a.taps, b.taps, pairs)
    for sample in islice(samples, MAX_SAMPLES):
        replay_a, replay_b = (_replay(side, _feed_like(side.feeds, sample)) for side in (a, b))
        errors.add_sample(
            replay_a({}), replay_b({}), replay_a, replay_b if b.is_replayable else None
        )
    if not errors.samples:
        replay_a, replay_b = _replay(a, a.feeds), _replay(b, b.feeds)
        errors.add_sample(expected, actual, replay_a, replay_b if b.is_replayable else None)
    return errors, warnings


def _describe_gaps(a: Taps, b: Taps, pairs: Pairs) -> list[str]:
    """Warn where too little was paired to explain why the outputs differ."""
    warnings = []
    weighted = [name for name, tap in a.items() if tap.weighted]
    if 2 * len(pairs) < len(weighted) or not pairs:
        warnings.append(
            f"Only {len(pairs)} of the {len(a)} tensors inside the reference have a match in "
            "the other model. The two may differ in many layers, and only the first is named."
        )
    for side, taps, paired in (("reference", a, pairs), ("other model", b, pairs.values())):
        if ends := [taps[name] for name in find_sinks(taps) if name not in paired]:
            warnings.append(
                f"The {side} ends in {ends[0].op} ({ends[0].path}), which matches no layer on the "
                "other side. An error that starts there is not shown."
            )
    return warnings


def _replay(model: Inspected, feeds: Feeds) -> Replay:
    return lambda given: model.run(feeds, given)[1]


def _feed_like(own: Feeds, sample: Feeds) -> Feeds:
    """Give a sample the names and types of a model's own inputs."""
    values = [sample[name] for name in own] if own.keys() <= sample.keys() else sample.values()
    return {n: np.asarray(value, own[n].dtype) for n, value in zip(own, values, strict=False)}


def _name_like(outputs: Outputs, values: Sequence[Array]) -> Outputs:
    return dict(zip(outputs, map(np.asarray, values), strict=False))


def _check_undisturbed(
    outputs: tuple[Outputs, Outputs], seen_a: Sequence[Array], seen_b: Sequence[Array]
) -> list[str]:
    """Reading a tensor stops the runtime from fusing layers there, which can hide a fault."""
    before = compare_outputs(*outputs).relative
    after = compare_outputs(_name_like(outputs[0], seen_a), _name_like(outputs[1], seen_b)).relative
    if before is None or after is None:
        is_same = before == after
    else:
        is_same = max(before, after) <= 2 * min(before, after) + TOLERANCES["float32"]
    if is_same:
        return []
    texts = ["NaN or another shape" if e is None else units.percent(e) for e in (before, after)]
    return [
        "Reading the inner tensors changed the error of the outputs from {} to {}, because it "
        "stops the runtime from fusing layers. The layer errors describe the unfused model.".format(
            *texts
        )
    ]
