"""Generates tokens on a target, and checks a converted model that generates."""

from dataclasses import replace
from pathlib import Path

from layerscope._analysis.outputs.comparison import outputs_check
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError
from layerscope._convert.generative import as_float32
from layerscope._measure.latency import Measurement
from layerscope._measure.output_checks import open_as_reference, warn_of_failures
from layerscope._readers.generative import as_generator
from layerscope._records import Check, Run, run_title
from layerscope._request import Array, Feeds, Loaded, Outputs, Schedule, Target
from layerscope._request.lengths import Lengths
from layerscope._runtimes.generation import Timed, prepare_generator
from layerscope._sessions.job import Job
from layerscope._worker.generators.onnx_decoder import PAST

FEWEST_GENERATIONS = 3


def prepare_generation(
    loaded: Loaded, target: Target, folder: Path, lengths: Lengths, timed: Timed = "generation"
) -> Job:
    """Return a job for `measure`, each of whose runs is a whole generation or one decoding step."""
    return prepare_generator(as_generator(loaded), target, folder).make_job(lengths, timed)


def is_one_pass(job: Job) -> bool:
    """Whether a job runs a model only once that is meant to generate."""
    has_cache = any(name.startswith(PAST) for name in job.feeds)
    is_hub_model = all(hasattr(job.loaded.module, name) for name in ("generate", "config"))
    return not job.generation and (has_cache or is_hub_model)


def schedule_generations(schedule: Schedule) -> Schedule:
    """Time fewer runs by default, as each holds many steps."""
    return replace(schedule, fewest=FEWEST_GENERATIONS)


def generate_tokens(
    job: Job,
    feeds: Feeds | None = None,
    *,
    forced: "Array | None" = None,
    logits: bool = False,
    timeout: float | None = None,
) -> Outputs:
    """Generate once, untimed. Return "tokens" (batch, new tokens), and if wanted their "logits".

    `feeds` replace those of the job. `forced` tokens are fed back in place of the chosen ones.
    """
    assert job.generation
    given = {**job.feeds, **(feeds or {})}
    with open_as_reference(job.with_options(untimed=True), timeout) as session:
        return session.generate(given, job.generation.new_tokens, forced, logits)


def check_generation(
    job: Job, measured: Measurement, folder: Path
) -> tuple[Run, tuple[Check, ...]]:
    """Compare a converted model's logits with its source's, in the prefill and the first steps."""
    run = measured.run
    if not (measured.outputs and job.generation) or run.error:
        return run, ()
    progress.step(f"Running {job.loaded.name} for reference")
    try:
        lengths = Lengths(job.generation.prompt_tokens, job.generation.new_tokens)
        source = job.loaded
        if source.module is not None:  # as it was exported, since bfloat16 would hide faults
            source = replace(source, module=as_float32(source.module))
        own = prepare_generation(source, Target(""), folder, lengths)
        with open_as_reference(own.with_options(optimize=False, untimed=True)) as session:
            expected = session.infer()
    except LayerscopeError as error:
        warning = f"The converted model's outputs were not checked: {error}"
        return replace(run, warnings=(*run.warnings, warning)), ()
    check = outputs_check(run_title(run), expected, measured.outputs, run.precision)
    if check.passed and not check.conclusive:
        check = replace(check, message=f"{check.message}, without --prompt and --generate")
    return warn_of_failures(run, [check]), (check,)
