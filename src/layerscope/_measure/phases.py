"""Profiles a model that generates: its encoder, its prefill and one decoding step, each apart."""

from dataclasses import replace
from pathlib import Path

from layerscope import _readers
from layerscope._analysis.chips import Chip
from layerscope._analysis.decoder_parts import sum_parts
from layerscope._analysis.model import analyse
from layerscope._analysis.verdict import judge_run
from layerscope._base.errors import LayerscopeError
from layerscope._measure.advice import add_findings
from layerscope._measure.generation import check_generation, schedule_generations
from layerscope._measure.kernels import add_kernels
from layerscope._measure.latency import measure
from layerscope._readers.generative import load_generator
from layerscope._readers.generative.generator import decoder_prompt
from layerscope._records import Latency, Phase, ReportData, Run
from layerscope._request import Schedule, Source, Target
from layerscope._request.lengths import Lengths
from layerscope._runtimes.generation import prepare_generator

_TITLES = {"encoder": "encoder", "prefill": "prefill", "decode": "decoding step"}


def profile_phases(
    source: Source,
    lengths: Lengths,
    target: Target,
    schedule: Schedule,
    folder: Path,
    chip: Chip | None,
    precision: str | None,
) -> ReportData:
    """Return a model and a run for each phase. Their latencies come from whole generations.

    The step that is profiled is the middle one, as the latency is the median of all steps.
    """
    if lengths.new_tokens < 2:
        raise LayerscopeError(
            "The first token comes from the prefill, so a decoding step needs --generate 2 or more."
        )
    generator = load_generator(source, run=True)
    generator.make_feeds(lengths)  # refuses a prompt that is too long before any slow work
    ready = prepare_generator(generator, target, folder, schedule.timeout)
    job = ready.make_job(lengths)
    whole, checks = check_generation(job, measure([job], schedule_generations(schedule))[0], folder)
    if whole.error:
        return ReportData("profile", runs=(whole,))
    report = ReportData("profile", checks=checks)
    context = decoder_prompt(job.feeds).shape[1] + (lengths.new_tokens - 2) // 2
    for phase, loaded in ready.runs.load_phases(job.feeds, context).items():
        loaded = replace(loaded, name=f"{whole.model} ({_TITLES[phase]})")
        graph = replace(_readers.read(loaded), decode=None, notes=())
        run = _select_phase(replace(whole, model=loaded.name), phase, context)
        run = add_kernels(run, ready.make_phase_job(loaded, folder), graph, schedule.timeout)
        assert run.generation
        parts = sum_parts(graph, run.kernels, has_head=phase != "encoder")
        run = replace(run, generation=replace(run.generation, parts=parts))
        one = add_findings(
            ReportData("profile", (analyse(graph),), (run,)),
            graph=graph,
            loaded=generator.loaded,
            chip=chip,
            precision=precision,
            target=job.target,
        )
        report = _append(report, one)
    return report


def _select_phase(whole: Run, phase: Phase, context: int) -> Run:
    assert whole.generation
    samples = whole.generation.samples_us[phase]
    cached = context if phase == "decode" else 0
    return replace(
        whole,
        latency_us=Latency.of(samples),
        samples_us=samples,
        round_sizes=(len(samples),),
        generation=replace(whole.generation, phase=phase, context=cached, samples_us={}),
    )


def _append(report: ReportData, phase: ReportData) -> ReportData:
    """Add a phase, with the findings of its own run."""
    own = (finding for finding in phase.findings if finding.run is not None)
    findings = [replace(finding, run=len(report.runs)) for finding in own]
    run = _bound_by_bandwidth(phase.runs[0])
    run = replace(run, verdict=run.verdict and judge_run(run, findings))
    return replace(
        report,
        models=(*report.models, *phase.models),
        runs=(*report.runs, run),
        findings=(*report.findings, *findings),
    )


def _bound_by_bandwidth(run: Run) -> Run:
    """Where no compute rate is known, the bandwidth bounds a decoding step, but no other phase."""
    roofline = run.roofline
    if not (roofline and roofline.min_latency_us and run.generation) or roofline.peak_flops_per_s:
        return run
    if run.generation.phase == "decode":
        return replace(run, roofline=replace(roofline, doubt=None))
    return replace(run, roofline=replace(roofline, min_latency_us=None, limit=None, distance=None))
