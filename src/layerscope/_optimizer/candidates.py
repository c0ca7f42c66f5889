"""Keeps the candidate files. Each is made and checked in a child process."""

import shutil
import tempfile
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from layerscope import _readers
from layerscope._analysis.outputs.comparison import TOLERANCES
from layerscope._base import progress, units
from layerscope._base.child import Child
from layerscope._base.errors import LayerscopeError, RunError
from layerscope._base.files import atomic_file
from layerscope._onnx.file import onnx_files, read_structure
from layerscope._optimizer import build, checks, probes
from layerscope._optimizer.checks import Outcome
from layerscope._optimizer.deadline import Deadline
from layerscope._optimizer.execution import Execution, can_describe_execution, describe_execution
from layerscope._optimizer.options import FREEZE, OptimizeOptions
from layerscope._optimizer.steps import Float16, Int4, Quantize, Replace, Rewrite, Step
from layerscope._readers.onnx import ports
from layerscope._readers.onnx.arrays import make_feeds
from layerscope._records import Effect, Status
from layerscope._request import Dataset, Feeds, Loaded, Source, Target
from layerscope._request.calibration import read_calibration

MAX_LOSSY_ERROR = 0.5
"""Without data, a lower precision with a larger relative error is written only with `--apply`."""
_CHECKED_SAMPLES = 4
_PRECISIONS: dict[type[Step], str] = {Quantize: "int8", Int4: "int4", Float16: "float16"}


@dataclass(eq=False)
class CandidateFile:
    """One form of the model. If it is the same graph as an earlier one, it shares that `path`."""

    name: str
    path: Path
    steps: tuple[Step, ...] = ()
    nodes: int | None = None
    file_bytes: int | None = None
    outcome: Outcome = Outcome()  # noqa: RUF009 (a tuple)
    status: Status = "passed"
    reason: str | None = None
    execution: Execution | None = None

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def timing_key(self) -> Hashable:
        """Equal for candidates that run alike, and so share one timing."""
        return self.execution or self.path

    @property
    def effect(self) -> Effect:
        return next((step.effect for step in self.steps if step.effect != "rounding"), "rounding")

    @property
    def lossy(self) -> bool:
        return self.effect != "rounding"

    @property
    def precision(self) -> str | None:
        """The lower precision that a step gave it."""
        return next((name for kind, name in _PRECISIONS.items() if self.has(kind)), None)

    @property
    def exceeds_error_limit(self) -> bool:
        """Whether a lower precision changed the outputs more than `export` and `compare` allow.

        There is no limit for int4: it can shift all of a language model's scores without harm.
        """
        if not self.precision or self.has(Replace) or self.has(Int4):
            return False
        return (self.outcome.relative_error or 0) > TOLERANCES[self.precision]

    def has(self, kind: type[Step]) -> bool:
        return any(isinstance(step, kind) for step in self.steps)

    def refuse(self, reason: str) -> None:
        self.status, self.reason = "refused", reason

    def copy_to(self, output: Path) -> None:
        """Write the files. None takes its name until all are complete, and the model is last."""
        model, *data = onnx_files(self.path)
        with atomic_file(output) as partial:
            shutil.copyfile(model, partial)
            for file in data:
                with atomic_file(output.with_name(file.name)) as partial_data:
                    shutil.copyfile(file, partial_data)


class CandidateStore:
    """The original, and every candidate that was derived from it.

    Each file has the name of `output`, in its own folder beside it. So a large model's reference
    to its data file holds wherever it is copied.
    """

    def __init__(
        self,
        options: OptimizeOptions,
        target: Target,
        output: Path,
        child: Child,
        deadline: Deadline,
    ) -> None:
        self.candidates: list[CandidateFile] = []
        self.child, self.folder, self.deadline = child, output.parent, deadline
        self.options, self._file_name = options, output.name
        self._compares_kernels = can_describe_execution(target)
        self._by_fingerprint: dict[str, CandidateFile] = {}
        self._by_recipe: dict[tuple[Path | Step, ...], CandidateFile] = {}

    def add_original(self, loaded: Loaded, samples: Dataset | None) -> None:
        """Settle the input sizes, and record the original's outputs."""
        progress.step(f"Running {loaded.name} for reference")
        assert loaded.path
        file, graph, errors = loaded.path, read_structure(loaded.path).graph, []
        for usual in probes.USUAL_SIZES:
            source, guessed = probes.fill_free_sizes(graph, loaded.source, usual)
            try:
                path = self._run_original(file, source, samples)
                break
            except RunError as error:
                errors.append(error)
                if not guessed:  # the reader can name a damaged graph or a wrong shape
                    _readers.read(loaded)
                if not guessed or usual == probes.USUAL_SIZES[-1]:
                    raise _cannot_run(loaded.name, bool(guessed), errors[0]) from error
        note = f"Free dimensions were taken as {guessed}. Set them with --input."
        self.notes = (note,) if guessed else loaded.notes
        nodes, size, fingerprint = self.child.call(build.describe_file, path)
        self.original = CandidateFile("original", path, (), nodes, size, Outcome(None, 0.0, 0.0))
        self._find_execution(self.original)
        self.candidates.append(self._by_fingerprint.setdefault(fingerprint, self.original))

    def _run_original(self, path: Path, source: Source, samples: Dataset | None) -> Path:
        options, call = self.options, self.child.call
        binding = ports.bind(read_structure(path).graph, source)
        self.feeds = make_feeds(binding)
        if options.fix_shapes or FREEZE in options.apply or len(onnx_files(path)) > 1:
            pinned = {name: spec.shape for name, spec in binding.specs.items() if not spec.items}
            copy, shapes = self.new_path(), pinned if options.fix_shapes else {}
            try:
                call(build.adapt_interface, path, copy, shapes, FREEZE in options.apply)
            except RunError as error:
                raise LayerscopeError(
                    f"Can't make a working copy of {path.name} ({error}). It needs room in "
                    f"{self.folder.parent}; TMPDIR names another folder."
                ) from error
            path = copy
        own = self.read_feeds(samples, _CHECKED_SAMPLES) if samples else []
        inputs = probes.make_probes(read_structure(path).graph, source, own)
        self.reference = call(checks.run_reference, path, inputs, options.runtime_ops)
        if self.reference.facts.switches and not self.reference.facts.draws:
            with suppress(RunError):  # a branch that is forced may crash or never end
                self.reference = call(checks.add_branch_outputs, path, self.reference)
        return path

    def read_feeds(self, samples: Dataset, calls: int | None = None) -> list[Feeds]:
        """Read some random calls, or all, with the names and types of the ONNX inputs."""
        part = samples.split(calls * samples.batch)[0] if calls else samples
        return read_calibration(part, self.feeds)[0]

    def derive(
        self, base: CandidateFile, steps: Sequence[Step], name: str | None = None
    ) -> CandidateFile | None:
        """Apply steps to `base` and check the result.

        Return None if they change nothing, or if time is short and none of them is required.
        """
        is_required = any(step in self.options.required for step in steps)
        if not steps or not (self.deadline.allows_step() or is_required):
            return None
        if known := self._by_recipe.get((base.path, *steps)):
            return known
        path = self.new_path()
        label = " + ".join(step.name for step in steps) if len(steps) < 6 else "all the rewrites"
        progress.step(f"Trying {name or label}")
        try:
            applied = self.child.call(build.apply_steps, base.path, steps, self.original.path, path)
            if not applied:
                return None
            name = name or self._name(base, [step for step in applied if step in steps])
            made = self._check(CandidateFile(name, path, (*base.steps, *applied)))
        except RunError as error:
            made = CandidateFile(name or self._name(base, steps), path, (*base.steps, *steps))
            made.status, made.reason = "failed", str(error)
        if not made.passed or made.path != path:
            shutil.rmtree(path.parent, ignore_errors=True)
        for other in self.candidates:
            if other.name == made.name and (other.path == made.path or not made.passed):
                return other
        self.candidates.append(made)
        if all(isinstance(step, Rewrite | Replace) for step in made.steps[len(base.steps) :]):
            self._by_recipe[base.path, *made.steps[len(base.steps) :]] = made
        return made

    def leave_out(self, step: Step, status: Status, reason: str) -> None:
        """Record a step that made no file."""
        path = self.new_path()
        self.candidates.append(
            CandidateFile(step.name, path, (step,), status=status, reason=reason)
        )

    def _name(self, base: CandidateFile, steps: Sequence[Step]) -> str:
        names = [step.name for step in steps]
        return " + ".join([base.name, *names] if base.steps else names)

    def _check(self, made: CandidateFile) -> CandidateFile:
        made.nodes, made.file_bytes, fingerprint = self.child.call(build.describe_file, made.path)
        if twin := self._by_fingerprint.get(fingerprint):
            return replace(twin, name=made.name, steps=made.steps)
        reference = replace(self.reference, runtime_ops=True) if made.has(Int4) else self.reference
        made.outcome = self.child.call(checks.check_candidate, made.path, reference, made.lossy)
        if reason := made.outcome.fault or self._excessive_error(made):
            made.refuse(reason)
            return made
        self._find_execution(made)
        return self._by_fingerprint.setdefault(fingerprint, made)

    def _find_execution(self, candidate: CandidateFile) -> None:
        if self._compares_kernels and not candidate.lossy:
            with suppress(RunError):  # then it is timed by itself, which shows the error
                candidate.execution = self.child.call(describe_execution, candidate.path)

    def _excessive_error(self, made: CandidateFile) -> str | None:
        error, last, options = made.outcome.relative_error or 0, made.steps[-1].name, self.options
        is_wanted = made.has(Replace) or made.has(Int4) or last in options.apply
        if error <= MAX_LOSSY_ERROR or is_wanted or options.data:
            return None
        return (
            f"its outputs differ by {units.percent(error)}. Give --data to measure the accuracy, "
            f"or --apply {last} to write it anyway"
        )

    def load(self, candidate: CandidateFile) -> Loaded:
        """Load the candidate with the inputs that are timed."""
        given = {name: value for name, value in self.feeds.items() if not isinstance(value, dict)}
        with progress.details():  # a map can't be given, and gets the same entries again
            loaded = _readers.load(Source.of(candidate.path, given, {}), run=True)
        return replace(loaded, name=candidate.name)

    def new_path(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder), self._file_name)


def _cannot_run(name: str, guessed: bool, error: RunError) -> RunError:
    return RunError(
        f"ONNX Runtime can't run {name}{' at the usual sizes' * guessed}, so no change to it "
        f"could be checked ({error}). If it needs certain sizes or values, give them with --input."
    )
