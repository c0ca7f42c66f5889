"""Writes a model that generates as ONNX files with a cache, and checks them token by token."""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from layerscope import _readers
from layerscope._analysis.outputs.comparison import outputs_check
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError, RunError
from layerscope._base.files import PathLike, atomic_file, protect_inputs, scratch_folder
from layerscope._convert.generative import CacheExportError, as_float32
from layerscope._measure.accuracy_checks import judge_change
from layerscope._measure.export import RANDOM_WEIGHTS
from layerscope._measure.generation import generate_tokens
from layerscope._measure.token_agreement import TokenEvaluator, open_samples
from layerscope._onnx.decoder_files import encoder_path
from layerscope._onnx.file import onnx_files
from layerscope._readers.generative import Generator, as_generator
from layerscope._readers.generative.files import DecoderFiles, find_decoder_files
from layerscope._records import Check, ReportData, Run
from layerscope._request import Feeds, Loaded, Source, Target
from layerscope._request.data import DataOptions
from layerscope._request.lengths import DEFAULT_NEW_TOKENS, Lengths
from layerscope._runtimes.generation import prepare_generator
from layerscope._sessions.job import Job

_FREE = (
    "The key-value cache is an input and an output, and the batch and the lengths are free. "
    "--arg use_cache=false exports a single pass instead."
)


def find_generator(loaded: Loaded, dynamic: bool) -> Generator | None:
    """Return the model as a generator, unless it is none or the user asked for a single pass.

    Input shapes ask for one, unless they are to be `dynamic`. So does naming an encoder's file.
    """
    source = loaded.source
    is_sized = bool(source.inputs or source.args or source.kwargs)
    if loaded.format == "torch":
        wanted = bool((source.arg or {}).get("use_cache", dynamic or not is_sized))
    else:
        files = find_decoder_files(loaded.path) if loaded.path else None
        wanted = files is not None and files.decoder == loaded.path and not is_sized
    with suppress(LayerscopeError):
        return as_generator(loaded) if wanted else None
    return None


def export_generator(
    generator: Generator,
    target: Target,
    path: Path,
    sources: Sequence[PathLike],
    data: DataOptions | None = None,
) -> ReportData:
    """Write the decoder to `path` and any encoder beside it. None may replace one of `sources`."""
    loaded, subject = generator.loaded, f"{path.name} on {target.runtime}"
    with scratch_folder() as folder:
        made = prepare_generator(generator, target, folder).job
        staged = _stage(made, Path(tempfile.mkdtemp(dir=folder), path.name))
        progress.step(f"Checking {path.name}")
        reference, job, checks = check_export(generator, staged, subject, made.precision, folder)
        report = ReportData("export", output=str(path), notes=(*made.notes, _FREE))
        if data:
            dataset = open_samples(staged, loaded.source, data.data)
            evaluator = TokenEvaluator(
                dataset, data, reference, generator.config.get("eos_token_id")
            )
            before, after = evaluator.score_reference(), evaluator.score(job)
            run = Run(path.name, target.runtime, target.device, precision=made.precision)
            checks = judge_change(subject, checks, before, after, data, target.int8 or target.fp16)
            runs = (replace(run, accuracy=after.accuracy()),)
            report = replace(report, runs=runs, notes=(*report.notes, *evaluator.notes))
        notes = publish_files(staged, path, sources)
    warnings = [*made.warnings, *[RANDOM_WEIGHTS] * loaded.random_weights]
    if not all(check.passed for check in checks):
        warnings.append(f"{path} does not give the model's outputs. Do not deploy it.")
    notes = (*report.notes, *notes)
    return replace(report, checks=tuple(checks), notes=notes, warnings=tuple(warnings))


def check_export(
    generator: Generator, files: DecoderFiles, subject: str, precision: str | None, folder: Path
) -> tuple[Job, Job, Sequence[Check]]:
    """Generate with the model and with its files. Return the job of each, and the checks."""
    try:
        reference = prepare_reference(generator, folder)
        job = prepare_files(files, reference, Target(""), folder)
        return reference, job, _check_tokens(subject, reference, job, precision)
    except RunError as error:
        name = generator.loaded.name
        raise CacheExportError(f"{name} can't generate with a cache in ONNX. {error}") from error


def prepare_reference(generator: Generator, folder: Path) -> Job:
    """Return a job that generates with the model on its own runtime. A module runs in float32."""
    if (module := generator.loaded.module) is not None:
        generator = as_generator(replace(generator.loaded, module=as_float32(module)))
    count = min(DEFAULT_NEW_TOKENS, max((generator.context_length or 2**31) // 2, 1))
    with progress.details():
        job = prepare_generator(generator, Target(""), folder).make_job(Lengths(None, count))
    return replace(job, feeds=_vary_prompt(generator, job.feeds))


def _vary_prompt(generator: Generator, feeds: Feeds) -> Feeds:
    """A generated prompt has only the tokens 0 and 1, which would leave much unchecked."""
    source, vocabulary = generator.loaded.source, generator.config.get("vocab_size")
    is_given = source.sample or source.args or any(s.data is not None for s in source.inputs)
    if is_given or not (generator.reads_text and vocabulary):
        return feeds
    tokens = np.random.default_rng(0).integers(vocabulary, size=feeds["input_ids"].shape)
    return {**feeds, "input_ids": tokens}


def prepare_files(files: DecoderFiles, like: Job, target: Target, folder: Path) -> Job:
    """Return a job that makes the same generation as `like`, with these ONNX files."""
    from layerscope._readers.generative.onnx import OnnxGenerator

    assert like.generation
    given = {name: a for name, a in like.feeds.items() if not name.startswith("decoder_")}
    with progress.details():
        loaded = _readers.load(Source.of(files.encoder or files.decoder, given, {}), run=True)
        prepared = prepare_generator(OnnxGenerator(loaded, files), target, folder)
    return replace(prepared.make_job(Lengths(None, like.generation.new_tokens)), feeds=like.feeds)


def _check_tokens(subject: str, reference: Job, job: Job, precision: str | None) -> list[Check]:
    """Generate with both, and compare the scores and the choice of each token.

    The job reads the reference's tokens. If it chooses each of them too, it generates the same.
    """
    expected = generate_tokens(reference, logits=True)
    actual = generate_tokens(job, forced=expected["tokens"], logits=True)
    scores = outputs_check(
        subject, {"logits": expected["logits"]}, {"logits": actual["logits"]}, precision
    )
    same, count = int((actual["tokens"] == expected["tokens"]).sum()), expected["tokens"].size
    if same == count:
        message = f"it generates the same {count} tokens as {reference.runtime.name}"
        return [scores, Check("tokens", subject, True, message)]
    message = f"it chooses {count - same} of {count} tokens differently"
    if scores.passed:  # by rounding or by a lower precision, so the scores decide
        message += ", where the best scores lie within the error of the outputs"
    return [scores, Check("tokens", subject, scores.passed, message, conclusive=not scores.passed)]


def _stage(job: Job, path: Path) -> DecoderFiles:
    """Save the job's files under their final names, to which a large model's data file refers."""
    from layerscope._onnx import storage

    storage.save(storage.load(job.files[0]), path)
    if "encoder" not in job.parts:
        return DecoderFiles(path)
    storage.save(storage.load(job.parts["encoder"][0]), encoder_path(path))
    return DecoderFiles(path, encoder_path(path))


def publish_files(staged: DecoderFiles, path: Path, sources: Sequence[PathLike]) -> tuple[str, ...]:
    """Copy the files to the folder of `path`. Return a note on each that goes with the decoder."""
    models = [model for model in (staged.decoder, staged.encoder) if model]
    finals = {file: path.with_name(file.name) for model in models for file in onnx_files(model)}
    protect_inputs(list(finals.values()), sources, "-o")
    with ExitStack() as stack:  # no file gets its name until all have been copied
        for file, final in finals.items():
            shutil.copyfile(file, stack.enter_context(atomic_file(final)))
    return tuple(
        f"{path} is the decoder. The encoder is {final}; keep both names and keep them together."
        if file == staged.encoder
        else f"The weights are in {final}, which must stay beside the model."
        for file, final in list(finals.items())[1:]
    )
