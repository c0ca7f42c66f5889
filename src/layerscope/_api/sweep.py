import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

from layerscope import _runtimes
from layerscope._analysis.budget import Budget, parse_budget
from layerscope._api.bench import bench
from layerscope._api.limits import add_budget_checks
from layerscope._api.predictions import choose_profile
from layerscope._api.report import Report
from layerscope._api.summary import summary
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike
from layerscope._measure.sweep.models import expand_model_names
from layerscope._measure.sweep.pools import on_cluster, on_this_machine
from layerscope._measure.sweep.store import Store
from layerscope._measure.sweep.task import Task
from layerscope._measure.targets import ALL_RUNTIMES
from layerscope._records import ReportData
from layerscope._request import ModelOptions, Schedule, Target
from layerscope._request.target import DEFAULT_TIMEOUT_S, parse_counts, parse_list
from layerscope._worker.host import usable_cores

COMMANDS: Mapping[str, Callable[..., Report]] = {"summary": summary, "bench": bench}
MAX_DEFAULT_JOBS = 4  # each holds a framework and a model in memory


def sweep(
    models: PathLike | Sequence[PathLike],
    input: object = None,
    *,
    command: str = "summary",
    jobs: int | None = None,
    scheduler: str | None = None,
    store: PathLike | None = None,
    timeout: float | None = None,
    chip: str | None = None,
    strict: bool = False,
    budget: Budget | None = None,
    **options: Any,
) -> Report:
    """Run "summary" or "bench" on names, patterns and `@list.txt` files, into one table.

    `options` are the keywords that build a model and, for "bench", that function's. A model
    that fails is one row. An interrupted sweep resumes when it is run again; `store` keeps the
    results in a folder for good. `scheduler` is the address of a Dask cluster. With a profile
    as `chip`, nothing is run, and each model has a `prediction`.
    """
    flags = {name: options[name] for name in options.keys() - ModelOptions.__optional_keys__}
    _check(command, jobs, options, is_predicted=bool(profile := choose_profile(chip, flags)))
    if profile:
        command, options = "summary", {k: v for k, v in options.items() if k not in flags}
    elif chip and command != "bench":
        raise LayerscopeError(
            f"A sweep predicts by a profile, and {chip} has none. layerscope doctor lists those "
            "that are built in, and layerscope characterize makes one."
        )
    options |= {"chip": chip} if chip else {}
    limits = parse_budget(budget, timed=command == "bench" or profile is not None)
    names = expand_model_names([models] if isinstance(models, str | os.PathLike) else models)
    tasks = _plan_tasks(command, names, input, options, Schedule(timeout=timeout).timeout)
    results = Store(store, tasks)
    reports = {task.model: found for task in tasks if (found := results.get(task))}
    resumed, left = len(reports), [task for task in tasks if task.model not in reports]
    workers = 1 if command == "bench" else jobs or min(usable_cores(), MAX_DEFAULT_JOBS)
    pool = on_cluster(left, scheduler) if scheduler and left else on_this_machine(left, workers)
    progress.step(f"Swept {resumed} of {len(tasks)} models")
    with closing(pool):
        for task, report in pool:
            results.put(task, report)
            reports[task.model] = report
            progress.step(f"Swept {len(reports)} of {len(tasks)} models")
    results.finish()
    return add_budget_checks(
        _merge_reports([reports[name] for name in names], resumed), limits, strict
    )


def _check(command: str, jobs: int | None, options: Mapping[str, Any], is_predicted: bool) -> None:
    """Refuse at once what would fail for every model."""
    if command not in COMMANDS:
        raise LayerscopeError(f"sweep runs summary or bench, not {command}.")
    parse_counts("--jobs", jobs)
    timing = inspect.signature(bench).parameters.keys() - {"models", "input", "options"}
    for name in options.keys() - ModelOptions.__optional_keys__:
        if name not in timing:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if command != "bench" and not is_predicted:
            raise LayerscopeError(f"--{name} is for timing. Write: layerscope sweep bench ...")
    for runtime in parse_list(options.get("runtime")):
        if runtime != ALL_RUNTIMES:
            _runtimes.check_name(runtime)
    for device in parse_list(options.get("device")):
        Target("", device)
    parse_counts("--threads", options.get("threads"))
    Schedule(options.get("warmup"), options.get("runs"))
    if options.keys() & {"batch", "size"}:
        raise LayerscopeError("A sweep has one input shape for each model. Give it in --input.")


def _plan_tasks(
    command: str,
    names: Sequence[str],
    input: object,
    options: Mapping[str, Any],
    limit: float | None,
) -> list[Task]:
    """Make a task for each model. bench limits each row itself, so its task may take longer."""
    whole = limit or DEFAULT_TIMEOUT_S
    if command == "bench":
        options = {**options, "timeout": limit}
        for name in ("runtime", "device", "threads", "provider"):
            whole *= len(parse_list(options.get(name))) or 1
        whole += DEFAULT_TIMEOUT_S
    return [
        Task(command, COMMANDS[command], name, input, options, os.getcwd(), whole) for name in names
    ]


def _merge_reports(reports: Sequence[ReportData], resumed: int) -> Report:
    note = f"{resumed} of {len(reports)} results were stored by an earlier run of this sweep."
    return Report(
        "sweep",
        models=tuple(model for report in reports for model in report.models),
        runs=tuple(run for report in reports for run in report.runs),
        checks=tuple(check for report in reports for check in report.checks),
        notes=(note,) if resumed else (),
    )
