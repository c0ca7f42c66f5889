"""Keeps the candidates: makes each in the sandbox, checks it, and remembers how that went."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from layerscope import _readers
from layerscope._base import progress
from layerscope._base.errors import LayerscopeError, RunError
from layerscope._base.files import PathLike, atomic_file
from layerscope._onnx.file import onnx_bytes, onnx_files, read_structure
from layerscope._optimizer import checks, probes, steps
from layerscope._optimizer.checks import Outcome
from layerscope._optimizer.engines import ENGINES
from layerscope._optimizer.options import FREEZE, OptimizeOptions
from layerscope._optimizer.sandbox import Sandbox
from layerscope._readers.onnx import ports
from layerscope._readers.onnx.arrays import make_feeds
from layerscope._request import Loaded, Source, parse_inputs
from layerscope._request.calibration import calibration_feeds

ORIGINAL = "original"
_STEP_SECONDS, _BYTES_A_SECOND = 120, 2 * 10**6


@dataclass(frozen=True, eq=False)
class Entry:
    """A candidate. One that is the same graph as an earlier one shares that one's `path`."""

    name: str
    path: Path
    steps: tuple[str, ...] = ()
    nodes: int | None = None
    file_bytes: int | None = None
    outcome: Outcome = Outcome()  # noqa: RUF009 (a tuple)
    failure: str | None = None

    @property
    def passed(self) -> bool:
        return not (self.failure or self.outcome.fault)

    @property
    def lossy(self) -> bool:
        return any(map(steps.is_lossy, self.steps))


class CandidateStore:
    """`entries` starts with the original. Every file is called `file_name`, in a folder of its
    own, so that a large model's reference to its data file holds wherever it is copied."""

    def __init__(
        self, wishes: OptimizeOptions, sandbox: Sandbox, folder: Path, file_name: str
    ) -> None:
        self.entries: list[Entry] = []
        self.notes: tuple[str, ...] = ()
        self._wishes, self._sandbox = wishes, sandbox
        self._folder, self._file_name = folder, file_name
        self._by_fingerprint: dict[str, Entry] = {}

    def take(self, loaded: Loaded) -> None:
        """Settle the input sizes, and record what the original gives."""
        progress.step(f"Running {loaded.name} for reference")
        assert loaded.path
        file, graph, errors = loaded.path, read_structure(loaded.path).graph, []
        self._samples: list[probes.Feeds] = []
        if self._wishes.calibration:
            loaded = self._with_samples(loaded, graph, self._wishes.calibration)
        for usual in probes.USUAL_SIZES:
            source, picked = probes.sized(graph, loaded.source, usual)
            try:
                path = self._adopt(file, source)
                break
            except RunError as error:
                errors.append(error)
                if not picked or usual == probes.USUAL_SIZES[-1]:
                    if not picked:  # the reader can name a damaged graph or a wrong shape
                        _readers.read(loaded)
                    raise _unrunnable(loaded.name, bool(picked), errors[0]) from error
        guess = f"Free dimensions were taken as {picked}. Set them with --input."
        self.notes = (guess,) if picked else loaded.notes
        made = self._sandbox.call(steps.described, path)
        original = Entry(ORIGINAL, path, (), made.nodes, made.file_bytes, Outcome(None, 0.0, 0.0))
        self.entries.append(self._by_fingerprint.setdefault(made.fingerprint, original))

    def _with_samples(self, loaded: Loaded, graph: onnx.GraphProto, path: PathLike) -> Loaded:
        """Read the calibration data. Where the user gave no sizes, it is the best guess at them."""
        source, picked = probes.sized(graph, loaded.source, probes.USUAL_SIZES[0])
        free = probes.free_axes(graph) if picked and not loaded.source.inputs else {}
        self._samples = calibration_feeds(path, make_feeds(ports.bind(graph, source)), free)
        if not free:
            return loaded
        sizes = probes.in_words(self._samples[0])
        note = f"Free dimensions were taken from the first calibration sample: {sizes}."
        source = Source(source.model, parse_inputs(self._samples[0]))
        return replace(loaded, source=source, notes=(note,))

    def _adopt(self, path: Path, source: Source) -> Path:
        wishes = self._wishes
        binding = ports.bind(read_structure(path).graph, source)
        self.feeds = make_feeds(binding)
        if wishes.fix_shapes or FREEZE in wishes.apply or len(onnx_files(path)) > 1:
            pinned = {name: spec.shape for name, spec in binding.specs.items() if not spec.items}
            copy = self._new_path()
            shapes = pinned if wishes.fix_shapes else {}
            try:
                self._sandbox.call(steps.adapt, path, copy, shapes, FREEZE in wishes.apply)
            except RunError as error:
                raise LayerscopeError(
                    f"Can't make a working copy of {path.name} ({error}). It needs room in "
                    f"{self._folder.parent}; TMPDIR names another folder."
                ) from error
            path = copy
        found = probes.probes(read_structure(path).graph, source, self._samples)
        self.reference = self._sandbox.call(checks.reference, path, found, wishes.runtime_ops)
        if self.reference.facts.switches and not self.reference.facts.draws:
            with suppress(RunError):  # a branch that is forced may crash or never end
                self.reference = self._sandbox.call(checks.with_branches, path, self.reference)
        return path

    def attempt(self, base: Entry, engine: str = "", wanted: Sequence[str] = ()) -> Entry | None:
        """Run an engine or some steps on `base`. None where the steps find nothing to change."""
        stem = [engine] if engine else [] if base.name == ORIGINAL else [base.name]
        name, path = " + ".join([*stem, *wanted]), self._new_path()
        progress.step(f"Trying {name}")
        run = ENGINES[engine].run if engine else None
        samples = self._samples if "int8" in wanted else ()
        recipe = steps.Recipe(base.path, run, tuple(wanted), self._wishes.rewrites, samples)
        try:
            if not (made := self._sandbox.call(steps.make, recipe, self.entries[0].path, path)):
                return None
            name = " + ".join([*stem, *(step for step in made.steps if step in wanted)])
            entry = Entry(name, path, base.steps + made.steps, made.nodes, made.file_bytes)
            entry = self._checked(entry, made.fingerprint)
        except RunError as error:
            entry = Entry(name, path, (*base.steps, *wanted), failure=str(error))
        if not entry.passed or entry.path != path:
            shutil.rmtree(path.parent, ignore_errors=True)
        if known := next((other for other in self.entries if other.name == name), None):
            return known
        self.entries.append(entry)
        return entry

    def _checked(self, entry: Entry, fingerprint: str) -> Entry:
        if twin := self._by_fingerprint.get(fingerprint):
            return replace(twin, name=entry.name, steps=entry.steps)
        progress.step(f"Checking {entry.name}")
        outcome = self._sandbox.call(checks.check, entry.path, self.reference, entry.lossy)
        entry = replace(entry, outcome=outcome)
        if entry.passed:
            self._by_fingerprint[fingerprint] = entry
        return entry

    def loaded(self, entry: Entry, name: str) -> Loaded:
        """The candidate, bound to the inputs that are timed."""
        return replace(_readers.load(Source.of(entry.path, self.feeds, {}), run=True), name=name)

    def _new_path(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder), self._file_name)


def _unrunnable(name: str, guessed: bool, error: RunError) -> RunError:
    return RunError(
        f"ONNX Runtime can't run {name}{' at the usual sizes' * guessed}, so no change to it "
        f"could be checked ({error}). If it needs certain sizes or values, give them with --input."
    )


@contextmanager
def opened(
    loaded: Loaded, wishes: OptimizeOptions, folder: Path, file_name: str, timeout: float | None
) -> Iterator[CandidateStore]:
    """A workshop for an ONNX model. Its files go into `folder`."""
    assert loaded.path
    size = onnx_bytes(loaded.path)
    sandbox = Sandbox(folder, timeout or _STEP_SECONDS + size // _BYTES_A_SECOND)
    try:
        workshop = CandidateStore(wishes, sandbox, folder, file_name)
        workshop.take(replace(loaded, path=loaded.path.absolute()))
        yield workshop
    finally:
        sandbox.close()


def publish(entry: Entry, output: Path) -> None:
    """No file takes its name until all are whole, and the model's comes last."""
    model, *data = onnx_files(entry.path)
    with atomic_file(output) as partial:
        shutil.copyfile(model, partial)
        for file in data:
            with atomic_file(output.with_name(file.name)) as partial_data:
                shutil.copyfile(file, partial_data)
