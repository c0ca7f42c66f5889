"""Optimises each file of a model that generates, and writes them together."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, takewhile
from pathlib import Path

from layerscope import _readers
from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike, scratch_folder
from layerscope._measure import export_generative as exporting
from layerscope._onnx.decoder_files import encoder_path
from layerscope._onnx.file import onnx_files
from layerscope._optimizer.engines import OWN_ENGINE
from layerscope._optimizer.generative.calls import DecoderCalls
from layerscope._optimizer.generative.pair import Pair
from layerscope._optimizer.options import OptimizeOptions
from layerscope._optimizer.run import describe_random_weights, optimize_model
from layerscope._readers import samples
from layerscope._readers.generative import Generator
from layerscope._readers.generative.files import DecoderFiles
from layerscope._readers.generative.onnx import OnnxGenerator
from layerscope._records import Check, ReportData
from layerscope._request import Dataset, Schedule, Source, Target
from layerscope._request.data.options import Data
from layerscope._request.lengths import DEFAULT_PROMPT
from layerscope._runtimes.generation import prepare_generator
from layerscope._sessions.job import Job

MAX_TOKENS, MAX_ANSWERS = 12_000, 200
"""The most of the data that is used: tokens for a decoder, and samples after an encoder."""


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
            _open_data(files, generator.loaded.source, given)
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
    reference = exporting.prepare_reference(generator, folder)
    if isinstance(generator, OnnxGenerator):
        return generator, reference, (), ()
    exported = prepare_generator(generator, Target("onnxruntime"), folder)
    assert isinstance(exported.runs, OnnxGenerator)
    job = exporting.prepare_files(exported.runs.files, reference, Target(""), folder)
    checks = exporting.check_tokens(f"{generator.loaded.name} as exported", reference, job, None)
    return exported.runs, job, checks, exported.job.notes


def _open_data(generator: OnnxGenerator, source: Source, data: Data | None) -> Dataset | None:
    """Open the samples of the first file, and keep a random part of very many."""
    if data is None:
        return None
    if generator.files.prefill:
        raise LayerscopeError(
            f"{generator.files.decoder.name} can't read a prompt, so it takes no samples. "
            "Give the merged decoder, or the Hugging Face model as hf:NAME."
        )
    path = generator.files.encoder or generator.files.decoder
    plain = Source(path, preprocess=source.preprocess, tokenizer=source.tokenizer)
    dataset = samples.open_dataset(_readers.load(plain, run=True), data)
    total, count = dataset.count(), MAX_ANSWERS
    if not generator.has_encoder:
        sizes = accumulate(item.feeds["input_ids"].size for item in dataset.split(total)[0].items())
        count = len(list(takewhile(lambda size: size <= MAX_TOKENS, sizes)))
    if count >= total:
        return dataset
    note = f"{count:,} random samples of the {total:,} in {dataset.name} were used."
    return replace(dataset.split(max(count, 2))[0], notes=(*dataset.notes, note))
