"""Optimises each file of a model that generates, and writes them together."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from layerscope._base.files import PathLike, scratch_folder
from layerscope._measure import export_generative as exporting
from layerscope._measure.token_agreement import open_samples
from layerscope._onnx.decoder_files import encoder_path
from layerscope._onnx.file import onnx_files
from layerscope._optimizer.engines import OWN_ENGINE
from layerscope._optimizer.generative.calls import DecoderCalls
from layerscope._optimizer.generative.pair import Pair
from layerscope._optimizer.options import OptimizeOptions
from layerscope._optimizer.run import describe_random_weights, optimize_model
from layerscope._readers.generative import Generator
from layerscope._readers.generative.files import DecoderFiles
from layerscope._readers.generative.onnx import OnnxGenerator
from layerscope._records import Check, ReportData
from layerscope._request import Schedule, Target
from layerscope._request.lengths import DEFAULT_PROMPT
from layerscope._runtimes.generation import prepare_generator
from layerscope._sessions.job import Job


def optimize_generator(
    generator: Generator,
    output: Path,
    options: OptimizeOptions,
    target: Target,
    schedule: Schedule,
    sources: Sequence[PathLike],
) -> ReportData:
    """Write the decoder to `output` and any encoder beside it. The report is the decoder's."""
    if not options.only:  # the others take minutes for a large model, and find nothing more
        options = replace(options, engines=(OWN_ENGINE,), missing_engines=())
    name, context = generator.loaded.name, _choose_context(generator)
    with scratch_folder() as folder:
        files, reference, checks, notes = _as_files(generator, folder)
        data, calibration = (
            None if given is None else open_samples(files.files, generator.loaded.source, given)
            for given in (options.data.data if options.data else None, options.calibration)
        )
        sources = [
            *sources,
            *(file for dataset in (data, calibration) if dataset for file in dataset.files),
        ]
        sources += [file for part in files.files if part for file in onnx_files(part)]
        staged = DecoderFiles(Path(tempfile.mkdtemp(dir=folder), output.name))
        calls = DecoderCalls(files, reference.feeds, context, folder)
        step = replace(calls.load_step(), name=name)
        if calls.encoder is None or files.files.prefill:
            report = optimize_model(
                step, staged.decoder, options, target, schedule, data, calibration
            )
        else:
            staged = staged._replace(encoder=encoder_path(staged.decoder))
            pair = Pair(files, reference, calls, options, target, schedule, folder)
            report = pair.optimize(step, staged, data, calibration)
        notes += exporting.publish_files(staged, output, sources)
    notes += (f"The decoder's latency is that of one token, with {context:,} in its cache.",)
    if files.files.prefill:
        notes += (
            f"Only this file was optimised, and not {files.files.prefill.name} or an encoder.",
        )
    return replace(
        report,
        output=str(output),
        checks=(*report.checks, *checks),
        notes=(*notes, *report.notes),
        warnings=(*describe_random_weights(generator.loaded), *report.warnings),
    )


def _choose_context(generator: Generator) -> int:
    return max(min(DEFAULT_PROMPT, (generator.context_length or 2**31) // 2), 1)


def _as_files(
    generator: Generator, folder: Path
) -> tuple[OnnxGenerator, Job, Sequence[Check], tuple[str, ...]]:
    """Return the model as ONNX and a job that generates with that. An export is checked first."""
    if isinstance(generator, OnnxGenerator):
        return generator, exporting.prepare_reference(generator, folder), (), ()
    exported = prepare_generator(generator, Target("onnxruntime"), folder)
    assert isinstance(exported.runs, OnnxGenerator)
    subject = f"{generator.loaded.name} as exported"
    _, job, checks = exporting.check_export(generator, exported.runs.files, subject, None, folder)
    return exported.runs, job, checks, exported.job.notes
