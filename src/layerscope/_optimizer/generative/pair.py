"""Optimises an encoder and then its decoder. Both are judged by the tokens that result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from layerscope._analysis.metrics.scores import Scores
from layerscope._base import units
from layerscope._measure.export_generative import prepare_files
from layerscope._measure.token_agreement import TokenEvaluator
from layerscope._optimizer.generative.calls import DecoderCalls
from layerscope._optimizer.int8.layers import check_patterns, find_paths, match_layers
from layerscope._optimizer.options import OptimizeOptions
from layerscope._optimizer.run import optimize_model
from layerscope._readers.generative.files import DecoderFiles
from layerscope._readers.generative.onnx import OnnxGenerator
from layerscope._records import ReportData
from layerscope._request import Dataset, Loaded, Schedule, Target
from layerscope._request.data.options import DEFAULT_MAX_DROP, DataOptions
from layerscope._sessions.job import Job


@dataclass
class _PartEvaluator:
    """Scores a candidate for one part, in the whole model that `assemble` makes of its file."""

    tokens: TokenEvaluator
    dataset: Dataset
    assemble: Callable[[Path], Job]
    warnings: tuple[str, ...] = ()

    @property
    def notes(self) -> tuple[str, ...]:
        return self.tokens.notes

    def score(self, job: Job, part: Dataset) -> Scores:
        assert job.loaded.path
        return self.tokens.score(self.assemble(job.loaded.path), self._select(part))

    def score_reference(self, part: Dataset) -> Scores:
        return self.tokens.score_reference(self._select(part))

    def _select(self, part: Dataset) -> Dataset:
        return replace(self.dataset, numbers=part.numbers)


@dataclass
class Pair:
    """`reference` generates with the original files, which `generator` has."""

    generator: OnnxGenerator
    reference: Job
    calls: DecoderCalls
    options: OptimizeOptions
    target: Target
    schedule: Schedule
    folder: Path

    def optimize(
        self, step: Loaded, output: DecoderFiles, data: Dataset | None, calibration: Dataset | None
    ) -> ReportData:
        """The encoder may use half of the limit. The decoder's accuracy is that of both results."""
        assert self.calls.encoder and output.encoder
        files, options, timing = self.generator.files, self.options, (self.target, self.schedule)
        encoder = replace(self.calls.encoder, name=f"{step.name} (encoder)")
        first = second = answers = None
        if data and options.data:
            end = self.generator.config.get("eos_token_id")
            tokens = TokenEvaluator(data, options.data, self.reference, end, self.schedule.timeout)
            first = _PartEvaluator(
                tokens, data, lambda p: self._assemble(files._replace(encoder=p))
            )
            second = _PartEvaluator(
                tokens,
                data,
                lambda p: self._assemble(DecoderFiles(p, output.encoder, files.prefill)),
            )
            answers = self.calls.follow_encoder(data, tokens)
        early, late = _divide_options(options, encoder, step)
        before = optimize_model(
            encoder, output.encoder, early, *timing, data, calibration, evaluator=first
        )
        after = optimize_model(step, output.decoder, late, *timing, answers, evaluator=second)
        return _add_encoder(after, before)

    def _assemble(self, files: DecoderFiles) -> Job:
        return prepare_files(files, self.reference, self.target, self.folder)


def _divide_options(
    options: OptimizeOptions, encoder: Loaded, decoder: Loaded
) -> tuple[OptimizeOptions, OptimizeOptions]:
    """Give each part half of the time, and the patterns that name its own layers."""
    options = replace(options, time_limit=options.time_limit and options.time_limit / 2)
    first, second = (_find_matching(options.keep_float, part) for part in (encoder, decoder))
    check_patterns([p for p in options.keep_float if p not in (*first, *second)], decoder)
    data = options.data and _halve_limit(options.data)
    return replace(options, data=data, keep_float=first), replace(options, keep_float=second)


def _find_matching(patterns: Sequence[str], part: Loaded) -> tuple[str, ...]:
    paths = find_paths(part) if patterns else {}
    return tuple(pattern for pattern in patterns if match_layers([pattern], paths))


def _halve_limit(data: DataOptions) -> DataOptions:
    limit = DEFAULT_MAX_DROP if data.max_drop is None else data.max_drop
    return replace(data, max_drop=limit / 2 if limit < 1 else limit)


def _add_encoder(report: ReportData, encoder: ReportData) -> ReportData:
    """Add the encoder's checks, its runs before and after, and a note that sums them up."""
    original, chosen = encoder.candidates[0], next(row for row in encoder.candidates if row.chosen)
    places = dict.fromkeys(row.run for row in (original, chosen) if row.run is not None)
    runs = [encoder.runs[place] for place in places]
    note = "The tables show the decoder. The encoder is unchanged."
    if chosen is not original:
        times = " to ".join(units.duration(run.total_us or 0) for run in runs)
        verdict = f" Its latency went from {times} ({chosen.verdict})." if len(runs) == 2 else ""
        changes = ", ".join(chosen.steps) or chosen.name
        note = f"The tables show the decoder. Changes to the encoder: {changes}.{verdict}"
    warnings = (
        f"For the encoder: {text}" for text in encoder.warnings if text not in report.warnings
    )
    return replace(
        report,
        runs=(*report.runs, *runs),
        checks=(*report.checks, *encoder.checks),
        notes=(note, *report.notes),
        warnings=(*report.warnings, *warnings),
    )
