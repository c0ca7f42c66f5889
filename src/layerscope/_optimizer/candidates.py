"""Keeps the candidate files. Each is made and checked in a child process."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from layerscope import _readers
from layerscope._base import progress, units
from layerscope._base.child import Child
from layerscope._base.errors import LayerscopeError, RunError
from layerscope._base.files import PathLike, atomic_file
from layerscope._onnx.file import onnx_bytes, onnx_files, read_structure
from layerscope._optimizer import build, checks, probes
from layerscope._optimizer.checks import Outcome
from layerscope._optimizer.options import FREEZE, OptimizeOptions
from layerscope._optimizer.steps import Replace, Step
from layerscope._readers.onnx import ports
from layerscope._readers.onnx.arrays import make_feeds
from layerscope._records import Effect, Status
from layerscope._request import Loaded, Source, parse_inputs
from layerscope._request.calibration import calibration_feeds
from layerscope._request.dataset import Feeds

MAX_LOSSY_ERROR = 0.5
"""A lower precision with a relative error beyond this is refused, unless `--apply` names it."""
_STEP_SECONDS, _BYTES_A_SECOND = 120, 2 * 10**6


@dataclass(frozen=True, eq=False)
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

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def effect(self) -> Effect:
        return next((step.effect for step in self.steps if step.effect != "rounding"), "rounding")

    @property
    def lossy(self) -> bool:
        return self.effect != "rounding"

    def has(self, kind: type[Step]) -> bool:
        return any(isinstance(step, kind) for step in self.steps)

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

    Each file is called `file_name` and has its own folder, so that a large model's reference to
    its data file holds wherever it is copied.
    """

    def __init__(
        self, options: OptimizeOptions, child: Child, folder: Path, file_name: str
    ) -> None:
        self.candidates: list[CandidateFile] = []
        self.calibration: Sequence[Feeds] = []
        self.folder = folder
        self._options, self._child, self._file_name = options, child, file_name
        self._by_fingerprint: dict[str, CandidateFile] = {}

    def add_original(self, loaded: Loaded) -> None:
        """Settle the input sizes, and record the original's outputs."""
        progress.step(f"Running {loaded.name} for reference")
        assert loaded.path
        file, graph, errors = loaded.path, read_structure(loaded.path).graph, []
        if self._options.calibration:
            loaded = self._read_calibration(loaded, graph, self._options.calibration)
        for usual in probes.USUAL_SIZES:
            source, guessed = probes.fill_free_sizes(graph, loaded.source, usual)
            try:
                path = self._run_original(file, source)
                break
            except RunError as error:
                errors.append(error)
                if not guessed:  # the reader can name a damaged graph or a wrong shape
                    _readers.read(loaded)
                if not guessed or usual == probes.USUAL_SIZES[-1]:
                    raise _cannot_run(loaded.name, bool(guessed), errors[0]) from error
        note = f"Free dimensions were taken as {guessed}. Set them with --input."
        self.notes = (note,) if guessed else loaded.notes
        nodes, size, fingerprint = self._child.call(build.describe_file, path)
        self.original = CandidateFile("original", path, (), nodes, size, Outcome(None, 0.0, 0.0))
        self.candidates.append(self._by_fingerprint.setdefault(fingerprint, self.original))

    def _read_calibration(self, loaded: Loaded, graph: onnx.GraphProto, path: PathLike) -> Loaded:
        """Read the samples. If the user gave no sizes, the first sample gives them."""
        source, guessed = probes.fill_free_sizes(graph, loaded.source, probes.USUAL_SIZES[0])
        free = probes.free_axes(graph) if guessed and not loaded.source.inputs else {}
        self.calibration = calibration_feeds(path, make_feeds(ports.bind(graph, source)), free)
        if not free:
            return loaded
        sizes = probes.describe_shapes(self.calibration[0])
        note = f"Free dimensions were taken from the first calibration sample: {sizes}."
        source = Source(source.model, parse_inputs(self.calibration[0]))
        return replace(loaded, source=source, notes=(note,))

    def _run_original(self, path: Path, source: Source) -> Path:
        options, call = self._options, self._child.call
        binding = ports.bind(read_structure(path).graph, source)
        self.feeds = make_feeds(binding)
        if options.fix_shapes or FREEZE in options.apply or len(onnx_files(path)) > 1:
            pinned = {name: spec.shape for name, spec in binding.specs.items() if not spec.items}
            copy, shapes = self._new_path(), pinned if options.fix_shapes else {}
            try:
                call(build.adapt_interface, path, copy, shapes, FREEZE in options.apply)
            except RunError as error:
                raise LayerscopeError(
                    f"Can't make a working copy of {path.name} ({error}). It needs room in "
                    f"{self.folder.parent}; TMPDIR names another folder."
                ) from error
            path = copy
        inputs = probes.make_probes(read_structure(path).graph, source, self.calibration)
        self.reference = call(checks.run_reference, path, inputs, options.runtime_ops)
        if self.reference.facts.switches and not self.reference.facts.draws:
            with suppress(RunError):  # a branch that is forced may crash or never end
                self.reference = call(checks.add_branch_outputs, path, self.reference)
        return path

    def derive(self, base: CandidateFile, steps: Sequence[Step]) -> CandidateFile | None:
        """Apply steps to `base` and check the result. Return None if they change nothing."""
        name, path = self._name(base, steps), self._new_path()
        progress.step(f"Trying {name}")
        try:
            applied = self._child.call(
                build.apply_steps, base.path, steps, self.original.path, path
            )
            if not applied:
                return None
            name = self._name(base, [step for step in applied if step in steps])
            made = self._check(CandidateFile(name, path, (*base.steps, *applied)))
        except RunError as error:
            made = CandidateFile(name, path, (*base.steps, *steps))
            made = replace(made, status="failed", reason=str(error))
        if not made.passed or made.path != path:
            shutil.rmtree(path.parent, ignore_errors=True)
        if known := next((other for other in self.candidates if other.name == name), None):
            return known
        self.candidates.append(made)
        return made

    def _name(self, base: CandidateFile, steps: Sequence[Step]) -> str:
        names = [step.name for step in steps]
        return " + ".join(names if base is self.original else [base.name, *names])

    def _check(self, made: CandidateFile) -> CandidateFile:
        nodes, size, fingerprint = self._child.call(build.describe_file, made.path)
        if twin := self._by_fingerprint.get(fingerprint):
            return replace(twin, name=made.name, steps=made.steps)
        outcome = self._child.call(checks.check_candidate, made.path, self.reference, made.lossy)
        made = replace(made, nodes=nodes, file_bytes=size, outcome=outcome)
        if reason := outcome.fault or self._excessive_error(made):
            return replace(made, status="refused", reason=reason)
        return self._by_fingerprint.setdefault(fingerprint, made)

    def _excessive_error(self, made: CandidateFile) -> str | None:
        error, last = made.outcome.relative_error or 0, made.steps[-1].name
        if error <= MAX_LOSSY_ERROR or made.has(Replace) or last in self._options.apply:
            return None
        return f"its outputs differ by {units.percent(error)}; --apply {last} writes it anyway"

    def load(self, candidate: CandidateFile) -> Loaded:
        """Load the candidate with the inputs that are timed."""
        loaded = _readers.load(Source.of(candidate.path, self.feeds, {}), run=True)
        return replace(loaded, name=candidate.name)

    def _new_path(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder), self._file_name)


def _cannot_run(name: str, guessed: bool, error: RunError) -> RunError:
    return RunError(
        f"ONNX Runtime can't run {name}{' at the usual sizes' * guessed}, so no change to it "
        f"could be checked ({error}). If it needs certain sizes or values, give them with --input."
    )


@contextmanager
def open_store(
    loaded: Loaded, options: OptimizeOptions, folder: Path, file_name: str, timeout: float | None
) -> Iterator[CandidateStore]:
    """Start a store in `folder`, with an ONNX model as its original."""
    assert loaded.path
    seconds = timeout or _STEP_SECONDS + onnx_bytes(loaded.path) // _BYTES_A_SECOND
    child = Child(seconds, folder, ("onnx_ir", "onnxruntime"))
    try:
        store = CandidateStore(options, child, folder, file_name)
        store.add_original(replace(loaded, path=loaded.path.absolute()))
        yield store
    finally:
        child.close()
