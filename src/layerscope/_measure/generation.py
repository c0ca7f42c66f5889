"""Generates tokens on a target, and checks a converted model that generates."""

from dataclasses import replace
from pathlib import Path

from layerscope._analysis.outputs.comparison import outputs_check
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError
from layerscope._measure.latency import Measurement
from layerscope._measure.output_checks import open_as_reference, warn_of_failures
from layerscope._readers.generative import as_generator
from layerscope._records import DTYPE_BITS, Check, Run, run_title
from layerscope._request import Array, Feeds, Loaded, Outputs, Schedule, Target
from layerscope._request.lengths import Lengths
from layerscope._runtimes.generation import Timed, prepare_generator
from layerscope._sessions.job import Job

FEWEST_GENERATIONS = 3


def prepare_generation(
    loaded: Loaded, target: Target, folder: Path, lengths: Lengths, timed: Timed = "generation"
) -> Job:
    """Return a job for `measure`, each of whose runs is a whole generation or one decoding step."""
    return prepare_generator(as_generator(loaded), target, folder).make_job(lengths, timed)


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
        own = prepare_generation(job.loaded, Target(""), folder, lengths)
        with open_as_reference(own.with_options(optimize=False, untimed=True)) as session:
            expected = session.infer()
    except LayerscopeError as error:
        warning = f"The converted model's outputs were not checked: {error}"
        return replace(run, warnings=(*run.warnings, warning)), ()
    # An export is float32 even where its source is not, and the coarser one sets the tolerance.
    precision = min(run.precision, own.precision, key=lambda name: DTYPE_BITS.get(name or "", 32))
    checks = (outputs_check(run_title(run), expected, measured.outputs, precision),)
    return warn_of_failures(run, checks), checks
