"""Shows a model that generates: its speed, the parts of its phases, and whether it fits a chip."""

from collections.abc import Iterator, Sequence
from typing import get_args

from layerscope._base import units
from layerscope._records import Fit, Generation, Part, PartName, ReportData, Run, describe_run
from layerscope._render.blocks import Block, Column, Facts, Table, optional

_PHASES = {"encoder": "Encoder", "prefill": "Prefill", "decode": "Step"}
_GIB = 2**30
_UNKNOWN = "not known: give --chip a TOML file with {}"


def phase_runs(report: ReportData) -> list[tuple[Run, Generation]]:
    """Return the runs of a profile that are each one phase of a generation."""
    return [(run, run.generation) for run in report.runs if run.generation and run.generation.phase]


def whole_name(run: Run) -> str:
    """Return a model's name without the phase that follows it."""
    is_phase = run.generation and run.generation.phase
    return run.model.rpartition(" (")[0] if is_phase else run.model


def describe_speeds(runs: Sequence[Run]) -> Iterator[str]:
    """Give the highest rate of new tokens, or else of reading a prompt, and then the lowest."""
    rows = [(run, run.generation) for run in runs if run.generation]
    writing = [row for row in rows if row[1].decoding_rate] or rows
    ranked = sorted(writing, key=lambda row: -(row[1].tokens_per_s or 0))
    run, best = ranked[0]
    subject, wait = f"{whole_name(run)} on {describe_run(run)}", units.duration(best.first_token_us)
    if not best.tokens_per_s:
        yield f"{subject} gives its first token after {wait}"
        return
    text = f"{subject} {'generates' if best.decoding_rate else 'processes'} {_rate(best)}"
    yield text + f", and its first token takes {wait}" * bool(
        best.first_token_us and best.decoding_rate
    )
    if best.phase:
        yield _describe_step(*rows[-1])
    elif len(ranked) > 1:
        slowest, worst = ranked[-1]
        name = f"{slowest.model} on " * (slowest.model != run.model) + describe_run(slowest)
        yield f"The slowest of {len(ranked):,} such rows is {name}, with {_rate(worst)}"


def _rate(generation: Generation) -> str:
    return f"{units.rate(generation.tokens_per_s)} tokens a second"


def _describe_step(run: Run, step: Generation) -> str:
    if not run.kernel_sum_us:
        return ""
    part = max(step.parts, key=lambda part: part.time_us or 0)
    name = {"other": "other operators", "feed-forward": "the feed-forward layers"}.get(
        part.name, "the " * (part.name == "output head") + part.name
    )
    share = units.percent((part.time_us or 0) / run.kernel_sum_us)
    return f"In a decoding step, {share} of the kernels' time goes to {name}"


def phase_blocks(report: ReportData) -> Iterator[Block]:
    if not (phases := phase_runs(report)):
        return
    used = {p.name for _, phase in phases for p in phase.parts if p.time_us or p.macs}
    columns: list[Column[PartName]] = [
        Column("Part", lambda name: name[0].upper() + name[1:], number=False)
    ]
    for run, phase in phases:
        columns += _part_columns(run, phase)
    yield Table.of(
        "Time by part",
        columns,
        [name for name in get_args(PartName) if name in used],
        "The times are those of the kernels, over all blocks. Attention includes its projections. "
        "Other is embeddings, normalisation and residual sums.",
    )
    yield _speed_facts(phases)


def _part_columns(run: Run, phase: Generation) -> list[Column[PartName]]:
    parts, title = {part.name: part for part in phase.parts}, _PHASES[phase.phase or "decode"]
    total = run.kernel_sum_us

    def part(name: PartName) -> Part:
        return parts.get(name) or Part(name, None, 0, 0)

    def share(name: PartName) -> float | None:
        return time / total if total and (time := part(name).time_us) else None

    columns: list[Column[PartName]] = [
        Column.figure(title, units.duration, lambda name: part(name).time_us or None),
        Column.figure(f"%{title}", units.percent, share),
        Column.figure(f"{title} MACs", units.count, lambda name: part(name).macs or None, spare=2),
    ]
    if phase.phase == "decode":
        columns.append(
            Column.figure("Weights read", units.size, lambda n: part(n).weight_bytes or None, 1)
        )
    return columns


def _speed_facts(phases: Sequence[tuple[Run, Generation]]) -> Facts:
    times = {phase.phase: units.duration(run.total_us) for run, phase in phases}
    run, step = phases[-1]
    first = (
        f"{units.duration(step.first_token_us)} after {units.plural(step.prompt_tokens, 'token')}"
    )
    if "encoder" in times:
        first += f" (encoder {times['encoder']}, prefill {times['prefill']})"
    return Facts.of(
        f"Generating {units.plural(step.new_tokens, 'token')}",
        ("First token", first),
        ("Decoding step", f"{times['decode']} with {step.context:,} tokens in the cache"),
        ("Speed", _rate(step)),
        ("Bandwidth", _describe_bandwidth(run)),
        ("Peak memory", optional(units.size, run.peak_memory_bytes)),
    )


def _describe_bandwidth(run: Run) -> str | None:
    bound = run.roofline
    if not (bound and bound.min_latency_us and bound.peak_bytes_per_s and bound.limit == "memory"):
        return None
    nbytes = bound.min_latency_us / 1e6 * bound.peak_bytes_per_s
    return (
        f"A step reads {units.size(nbytes)} of weights and cache, so "
        f"{units.size(bound.peak_bytes_per_s)}/s allows at most "
        f"{units.rate(1e6 / bound.min_latency_us)} tokens a second."
    )


def describe_fit(name: str, fit: Fit) -> Iterator[str]:
    yield (
        f"In {fit.precision} with {units.plural(fit.context, 'token')} of context, {name} needs "
        f"about {units.size(fit.total_bytes)}, {_verdict(fit)}"
    )
    if fit.max_tokens_per_s and (fit.sufficient_memory_bytes or not fit.memory_bytes):
        yield f"The bandwidth allows at most {units.rate(fit.max_tokens_per_s)} tokens a second"


def _verdict(fit: Fit) -> str:
    enough = fit.sufficient_memory_bytes
    if not fit.memory_bytes:
        return f"and the memory of {fit.chip} is not known"
    if not enough:
        most = "at most " * (len(fit.memory_bytes) > 1) + _memory(max(fit.memory_bytes))
        return f"so it does not fit {fit.chip}, which has {most}"
    more = " or more" * (len(enough) > 1)
    return f"so it fits {fit.chip} with {_memory(min(enough))} of memory{more}"


def _memory(nbytes: int) -> str:
    return f"{nbytes / _GIB:g} GiB"


def fit_facts(report: ReportData) -> Iterator[Facts]:
    if not (fit := report.fit):
        return
    fits = "no" if fit.memory_bytes else _UNKNOWN.format("memory_gb")
    if memory := min(fit.sufficient_memory_bytes, default=None):
        spare = units.size(memory - fit.total_bytes)
        fits = f"yes, with {_memory(memory)}, which leaves {spare} for the system and the runtime"
    speed = f"at most {units.rate(fit.max_tokens_per_s)} tokens a second"
    yield Facts.of(
        f"Estimate for {fit.chip}, with {units.plural(fit.context, 'token')} of context",
        ("Weights", f"{units.size(fit.weight_bytes)} in {fit.precision}"),
        ("KV cache", f"{units.size(fit.cache_bytes)} in {fit.cache_precision}"),
        ("Activations", f"{units.size(fit.activation_bytes)} at the peak of the prefill"),
        ("Total", units.size(fit.total_bytes)),
        ("Fits", fits),
        ("Read for each token", units.size(fit.step_bytes)),
        ("Speed", speed if fit.max_tokens_per_s else _UNKNOWN.format("gb_per_s")),
    )
