"""Measures a target, fits its profile and writes it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from datetime import date
from pathlib import Path
from statistics import median
from time import monotonic
from zlib import crc32

from layerscope import _readers
from layerscope._analysis.prediction.counters import AFTER
from layerscope._analysis.prediction.fit import Timing
from layerscope._analysis.prediction.predict import analyse_and_predict
from layerscope._analysis.prediction.profile import Measurement, Profile, write_profile
from layerscope._analysis.prediction.steps import list_steps
from layerscope._analysis.prediction.training import fit_profile
from layerscope._base import progress, units
from layerscope._base.errors import RunError
from layerscope._base.files import scratch_folder
from layerscope._measure.characterization import networks
from layerscope._measure.characterization.journal import Journal
from layerscope._measure.characterization.timing import MAX_DRIFT, Timer, load_network
from layerscope._records import Graph, Latency, Model, ReportData, Run
from layerscope._request import Target

MIN_NETWORKS = 8
FOLDS = 6
FITTING_SHARE = 0.1
"""The share of the time limit that is kept for the fit."""


def characterize_target(target: Target, output: Path, seconds: float) -> ReportData:
    deadline, names = monotonic() + (1 - FITTING_SHARE) * seconds, networks.list_networks()
    with scratch_folder() as folder:
        timer = Timer(target, folder)
        edition = crc32(repr([networks.build_network(name).steps for name in names]).encode())
        settings = {**asdict(target), **_describe_device(timer.run), "networks": edition}
        journal = Journal(output, settings)
        progress.step(f"Timing up to {len(names)} small networks on {target.runtime}")
        timer.time_networks(names, journal, deadline)
        measurements = _drop_slowed(list(journal.measurements.values()))
        if len(measurements) < MIN_NETWORKS or timer.busy > len(measurements):
            raise RunError(timer.describe_stop(_explain_shortage(timer, seconds), journal))
        progress.step(f"Fitting costs to {len(measurements)} networks")
        with progress.details():
            graphs = [_read_graph(each.network, target, folder) for each in measurements]
    timings = list(correct_timings(measurements, graphs))
    profile = _fit(timings, timer.run, output.stem)
    write_profile(output, profile, measurements)
    journal.remove()
    pairs = list(zip(graphs, timings, strict=True))
    return ReportData(
        "characterize",
        models=tuple(_as_row(graph, profile) for graph in graphs),
        runs=tuple(_as_run(timer.run, graph.name, timing) for graph, timing in pairs),
        output=str(output),
        notes=tuple(_list_notes(profile, timer, journal, len(names))),
        warnings=tuple(_list_warnings(timer)),
    )


def _describe_device(run: Run) -> dict[str, str]:
    """Keep the facts that say which device this is, and drop those that change as it runs."""
    return {key: text for key, text in run.environment.items() if "temperature" not in key}


def _drop_slowed(measurements: Sequence[Measurement]) -> list[Measurement]:
    """Drop what was timed while the device was busy. At first there was nothing to tell that by."""
    references = sorted(each.reference_us for each in measurements)
    fast = references[len(references) // 10] if references else 0
    return [each for each in measurements if each.reference_us <= MAX_DRIFT * fast]


def _explain_shortage(timer: Timer, seconds: float) -> str | None:
    if timer.busy >= MIN_NETWORKS:
        return None
    failure = next(iter(timer.failures.values()), None)
    return f"Fewer than {MIN_NETWORKS} networks could be timed in {seconds:g} seconds. " + (
        f"One failed: {failure}" if failure else "Raise --time-limit, or run the command again."
    )


def _read_graph(name: str, target: Target, folder: Path) -> Graph:
    return replace(_readers.read(load_network(name, target.runtime, folder)), name=name)


def correct_timings(
    measurements: Sequence[Measurement], graphs: Sequence[Graph]
) -> Iterator[Timing]:
    """Take the drift out of the whole times, and the profiler's own cost out of the kernels'."""
    usual = median(each.reference_us for each in measurements)
    surpluses = [
        (sum(time for time, _ in each.kernels) - median(each.samples_us)) / len(each.kernels)
        for each in measurements
        if each.kernels
    ]
    overhead = max(median(surpluses or [0]), 0)
    for each, graph in zip(measurements, graphs, strict=True):
        latency = median(each.samples_us) * usual / each.reference_us
        times = [max(time - overhead, time / 10) for time, _ in each.kernels]
        scale = latency / (sum(times) or 1)
        kernels = [(t * scale, ops) for t, (_, ops) in zip(times, each.kernels, strict=True)]
        yield Timing(each.network.partition("-")[0], list_steps(graph), latency, kernels)


def _fit(timings: Sequence[Timing], run: Run, name: str) -> Profile:
    facts = run.environment
    known = (facts[key] for key in ("gpu", "model", "soc", "chip", "processor") if key in facts)
    device = next(known, "a device that gave no name")
    return fit_profile(
        timings,
        FOLDS,
        name=name,
        source=f"{len(timings)} small networks that were timed on {device}, on {date.today()}",
        runtime=run.runtime,
        provider=run.provider,
        threads=run.threads,
        precision=run.precision or "float32",
        environment=_describe_device(run),
    )


def _as_row(graph: Graph, profile: Profile) -> Model:
    model = analyse_and_predict(graph, profile, profile.precision)
    return replace(model, layers=(), operators=(), notes=())


def _as_run(example: Run, name: str, timing: Timing) -> Run:
    settings = {
        key: getattr(example, key) for key in ("device", "threads", "precision", "provider")
    }
    return Run(name, example.runtime, latency_us=Latency(timing.latency_us), **settings)


def _list_notes(profile: Profile, timer: Timer, journal: Journal, count: int) -> Iterator[str]:
    if profile.fused:
        yield f"The runtime fuses {_describe_fusions(profile.fused)}."
    if not any(each.kernels for each in journal.measurements.values()):
        yield "The runtime gave no time for each kernel, so only whole times were fitted."
    if journal.resumed:
        yield f"{journal.resumed} networks were timed by an earlier run of this command."
    if left := count - len(journal.measurements) - len(timer.failures):
        yield (
            f"{left} of the {count} networks were not timed, as the time ran out or the device "
            "was noisy. A longer --time-limit gives a narrower interval."
        )


def _describe_fusions(kinds: Sequence[str]) -> str:
    steps = defaultdict(list)
    for step, _, layer in (kind.partition(AFTER) for kind in kinds):
        steps[layer].append(step)
    return "; ".join(f"{', '.join(names)} into a {layer} layer" for layer, names in steps.items())


def _list_warnings(timer: Timer) -> Iterator[str]:
    if timer.busy:
        yield (
            f"The device was busy or noisy during {units.plural(timer.busy, 'measurement')}. "
            "Those times were not recorded."
        )
    if timer.failures:
        name, failure = next(iter(timer.failures.items()))
        count = units.plural(len(timer.failures), "network")
        yield f"The runtime could not run {count}. The first is {name}: {failure}"
