"""Puts accuracy into a report: a figure for each run, and the verdict on a change."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from layerscope._analysis.metrics.scores import Scores, check_drop
from layerscope._base.errors import RunError
from layerscope._base.units import plural
from layerscope._measure.accuracy import Evaluator
from layerscope._records import Check, ReportData, Run
from layerscope._request import Dataset, Loaded, Target
from layerscope._request.data.options import DEFAULT_MAX_DROP, DataOptions
from layerscope._sessions.job import Job, update_run
from layerscope._sessions.session import NoOutputsError

MAX_CALIBRATION_SAMPLES = 100
_RANDOM_WEIGHTS = (
    "The weights are random, unless the model's own code loads them, so its accuracy means little. "
    "Give --checkpoint FILE or --pretrained."
)


def plan_accuracy(
    loaded: Loaded,
    dataset: Dataset | None,
    options: DataOptions | None,
    target: Target,
    folder: Path,
    timeout: float | None = None,
) -> tuple[Target, Evaluator | None]:
    """Return the target to prepare, and the evaluator for the model if there is data."""
    if dataset is None or options is None:
        return target, None
    dataset, target = _hold_out(dataset, options, target)
    return target, Evaluator.for_model(loaded, dataset, options, folder, timeout)


def add_row_accuracy(
    run: Run,
    checks: Sequence[Check],
    job: Job,
    evaluator: Evaluator | None,
    known: Scores | None = None,
) -> tuple[Run, tuple[Check, ...]]:
    """Add accuracy to a timed row. A check that only asks for data is then left out."""
    run, scores = add_accuracy(run, job, evaluator, known=known)
    return run, tuple(check for check in checks if not (scores and _asks_for_data(check)))


def add_accuracy(
    run: Run,
    job: Job,
    evaluator: Evaluator | None,
    dataset: Dataset | None = None,
    known: Scores | None = None,
) -> tuple[Run, Scores | None]:
    """Score a job, unless its scores are `known`. Bad data raises; a runtime fails the run."""
    if evaluator is None or run.error:
        return run, None
    try:
        scores = known or evaluator.score(job, dataset)
    except NoOutputsError as error:
        return update_run(run, {"warnings": [f"Accuracy was not measured. {error}"]}), None
    except RunError as error:
        return replace(run, error=f"Measuring accuracy failed. {error}"), None
    warnings = [*evaluator.warnings]
    if evaluator.is_near_chance(scores):
        warnings.append(_RANDOM_WEIGHTS if job.loaded.random_weights else _near_chance(scores))
    notes = [
        *(dataset or evaluator.dataset).notes,
        *(evaluator.scorer.notes if evaluator.scorer else ()),
    ]
    if scores.against == "reference":
        notes.append(
            f"No labels were used, so accuracy is agreement with {evaluator.original_name} on its "
            "own runtime."
        )
    fields = {"accuracy": scores.accuracy(), "notes": notes, "warnings": warnings}
    return update_run(run, fields), scores


def _near_chance(scores: Scores) -> str:
    return (
        f"{scores.metric} is no better than guessing. Check that --preprocess is what the model "
        "was trained with, and that the labels have the model's class numbers (--classes)."
    )


def judge_change(
    subject: str,
    checks: Sequence[Check],
    before: Scores,
    after: Scores,
    options: DataOptions,
    lossy: bool = True,
) -> tuple[Check, ...]:
    """Let the drop in the metric decide, in place of the `checks` of the distance between tensors.

    One of those stays if it found a broken graph, such as an output of another shape. They still
    decide a lossless change that has no --max-drop, but as they see only one input, a drop on the
    other samples overrules their agreement.
    """
    limit = DEFAULT_MAX_DROP if options.max_drop is None else options.max_drop
    verdict = check_drop(subject, before, after, limit)
    by_metric = lossy or options.max_drop is not None or any(map(_asks_for_data, checks))
    if not by_metric and (verdict.passed or not (checks and checks[0].passed)):
        return tuple(checks)
    for old in checks[:1]:
        verdict = replace(
            verdict, max_abs_error=old.max_abs_error, relative_error=old.relative_error
        )
    return (verdict, *(old for old in checks if not old.passed and old.relative_error is None))


def judge_export(
    subject: str, run: Run, job: Job, checks: Sequence[Check], evaluator: Evaluator | None
) -> tuple[tuple[Run, ...], tuple[Check, ...]]:
    """Measure a written file's accuracy. Return its run, which has no time, and its checks."""
    if evaluator is None:
        return (), tuple(checks)
    (run, scores), options = add_accuracy(run, job, evaluator), evaluator.options
    if scores is None:
        return (run,), (*checks, *_unmeasured(subject, options))
    lossy = job.target.int8 or job.target.fp16
    before = evaluator.score_reference()
    return (run,), judge_change(subject, checks, before, scores, options, lossy)


def judge_pair(
    report: ReportData,
    jobs: Sequence[Job],
    datasets: Sequence[Dataset],
    evaluator: Evaluator,
    *,
    is_meant: bool,
) -> ReportData:
    """Add both models' accuracy to a comparison. If the change `is_meant`, only a limit judges."""
    rows = zip(report.runs, jobs, datasets, strict=True)
    (a, before), (b, after) = (add_accuracy(run, job, evaluator, data) for run, job, data in rows)
    subject, options = f"{b.model} against {a.model}", evaluator.options
    report = replace(report, runs=(a, b))
    if before is None or after is None:
        return replace(report, checks=(*report.checks, *_unmeasured(subject, options)))
    own = [check for check in report.checks if (check.name, check.subject) == ("outputs", subject)]
    others = [check for check in report.checks if not _asks_for_data(check) and check not in own]
    if options.max_drop is not None or not is_meant:
        before = before if after.against == "labels" else evaluator.score_reference()
        own = list(judge_change(subject, own, before, after, options, a.precision != b.precision))
    return replace(report, checks=(*own, *others))


def _asks_for_data(check: Check) -> bool:
    return check.name == "outputs" and not check.conclusive


def _unmeasured(subject: str, options: DataOptions) -> tuple[Check, ...]:
    message = "the accuracy is not known, so it can't be held to --max-drop"
    return () if options.max_drop is None else (Check("accuracy", subject, False, message),)


def _hold_out(dataset: Dataset, options: DataOptions, target: Target) -> tuple[Dataset, Target]:
    """Divide samples that were also given for calibration, so that none is used for both."""
    if not is_same_data(options.data, target.calibration) or (count := dataset.count()) < 2:
        return dataset, target
    calibration, rest = dataset.split(max(min(count // 4, MAX_CALIBRATION_SAMPLES), 1))
    note = (
        f"--calibration and --data are the same, so {plural(calibration.count(), 'sample')} went "
        f"to calibration, and accuracy was measured on the other {rest.count():,}."
    )
    return replace(rest, notes=(*rest.notes, note)), replace(target, calibration=calibration)


def is_same_data(first: object, second: object) -> bool:
    if isinstance(first, str | os.PathLike) and isinstance(second, str | os.PathLike):
        paths = {os.path.realpath(os.path.expanduser(name)) for name in (first, second)}
        return len(paths) == 1
    return first is second
