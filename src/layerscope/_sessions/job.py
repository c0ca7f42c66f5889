"""A runtime, and a model that is ready for it. This file imports no framework."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from layerscope._analysis.layer_errors.taps import Taps
from layerscope._records import Finding, Generation, Graph, Kernel, LayerError, Placement, Run
from layerscope._records.traits import Traits
from layerscope._request import Array, Feeds, Loaded, Outputs, Port, Schedule, Source, Target

LayerAnalysis = tuple[tuple[LayerError, ...], tuple[Finding, ...]]

RunFields = Mapping[str, Any]
"""Some fields of a Run, by name."""


@dataclass(frozen=True)
class Runtime:
    """All that is known of a runtime. Other code reads this record, and never tests the name."""

    name: str
    prepare: Callable[["Job", Path], "Job"]
    """Fills in a job, converting its model if need be. The folder lasts as long as the job."""
    adapter: str | None
    """The module whose `Adapter` runs the model. A relative name is in `_worker.adapters`."""
    native_formats: tuple[str, ...]
    """The formats of which this is the default runtime."""
    converts: tuple[str, ...] = ()
    """The other formats that it takes."""
    package: str | None = None
    """What must be importable wherever the model runs."""
    distributions: tuple[str, ...] = ()
    """The names under which pip has that package, the usual one first."""
    extra: str = "all"
    install_hint: str | None = None
    """How to get a runtime that no extra installs."""
    converter: str | None = None
    """A further package that converting needs."""
    generator: str | None = None
    """Like `adapter`, the module that generates tokens."""
    shares_cache: bool = False
    """Whether its GroupQueryAttention can append to a key-value cache in place."""
    cuda: bool = False
    providers: Mapping[str, "Provider"] = field(default_factory=dict)
    """What `--provider` may name."""
    kernels: Callable[["Job", Graph | None, int, float | None], tuple[Kernel, ...]] | None = None
    """Times the kernels in some runs, within a time limit, and assigns them to the graph."""
    kernels_note: str | None = None
    """What a reader of the report must know about how the adapter times them."""
    expose_taps: Callable[["Job", Path], tuple["Job", Taps]] | None = None
    """Returns a job that also outputs the model's inner tensors, with its files in the folder."""
    analyse_layers: Callable[["Job", Path], LayerAnalysis] | None = None
    """Gets the error of each layer from the runtime's own tool instead."""
    write: Callable[["Job", Path], "Export"] | None = None
    """Writes the model for `export`. By default the job's files are copied."""
    paired_suffix: str | None = None
    """The extension of a model file that keeps its weights in a .bin beside it."""
    export_refusal: str | None = None
    exports_native: bool = False
    """Whether `export` has work to do on a model that is native already."""
    tool: "Tool | None" = None
    """The vendor's benchmark program."""
    has_own_runner: bool = False
    """Whether `build-runner` makes a program for it."""
    toolkit: Callable[["Job", float], "Program"] | None = None
    """Opens a job on a toolkit that reaches the device by itself."""
    peak_probes: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """For a unit and a precision whose peak rate is measured on this runtime, the probe's dtype."""
    traits: Traits = field(default_factory=Traits)

    @property
    def formats(self) -> tuple[str, ...]:
        return self.native_formats + self.converts


class Provider(NamedTuple):
    """An execution provider, a delegate or a device. `name` is what the runtime calls it.

    One that `splits` a model may leave layers to the CPU, so its kernels are examined first.
    One with a thread pool of its own gets `--threads` as its `threads_option`.
    """

    name: str
    splits: bool = True
    threads_option: str | None = None


def deferred(package: str, name: str) -> Callable[..., Any]:
    """Return the function "module.function" of a package, importing it only when it is called."""
    module, _, function = name.rpartition(".")

    def call(*arguments: object) -> object:
        return getattr(importlib.import_module(f"{package}.{module}"), function)(*arguments)

    return call


class LiveModel(NamedTuple):
    """How to run a model that has no file. Both functions are pickled for a child process.

    `enter` gives (module, args, kwargs) ready for inference, and undoes any change afterwards.
    Its second argument says whether it may copy the weights to that end. `with_values` gives
    (args, kwargs) with other values in their tensors.
    """

    enter: Callable[[Loaded, bool], AbstractContextManager[Any]]
    with_values: Callable[[Any, Sequence[Array]], Any]


@dataclass(frozen=True)
class Job:
    """A model on a target. `files` are the model and then its companions, which stay beside it.

    `options` go to the adapter. `converted` says that the outputs are to be checked against the
    source model's. `context` is whatever the runtime's own functions need later. A job with a
    `generation` generates tokens, and `parts` has the files of its other phases.
    """

    runtime: Runtime
    loaded: Loaded
    target: Target
    files: tuple[Path, ...] = ()
    feeds: Feeds = field(default_factory=dict)
    live: LiveModel | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    converted: bool = False
    precision: str | None = None
    batch: int | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    context: Any = None
    placement: Placement | None = None
    declared: Sequence[Port] | None = None
    generation: Generation | None = None
    parts: Mapping[str, tuple[Path, ...]] = field(default_factory=dict)

    @property
    def is_resized(self) -> bool:
        """Whether the user gave a runtime's own file other input sizes than it `declared`."""
        source = self.loaded.source
        if self.converted or not (source.inputs or source.args or source.kwargs or source.batch):
            return False
        shapes = [array.shape for array in self.feeds.values()]
        return self.declared is None or shapes != [port.dims for port in self.declared]

    def with_options(self, **options: object) -> "Job":
        return replace(self, options={**self.options, **options})


class Export(NamedTuple):
    """The files that were written, and what runs them: a job, or else a source to load."""

    files: tuple[Path, ...]
    runnable: Job | Source
    warnings: tuple[str, ...] = ()


class Trace(NamedTuple):
    """What a profiler saw in `runs` runs: a program's `kernels`, or else an adapter's `events`.

    `optimized` is the model file as the runtime rewrote it.
    """

    runs: int
    kernels: tuple[Kernel, ...] = ()
    events: Sequence[dict[str, Any]] = ()
    optimized: Path | None = None


class Program:
    """An outside program that times a model by itself, and can't run it on other inputs."""

    def benchmark(self, schedule: Schedule) -> Run:
        raise NotImplementedError

    def trace(self, runs: int) -> Trace:
        raise NotImplementedError

    def outputs(self) -> Outputs | None:
        """Return the outputs on the timed input, if the program gave them."""
        return None

    def close(self) -> None:
        pass


class Invocation(NamedTuple):
    """One start of a vendor's program. `model` is the path on the device.

    `fast_cores` counts the cores outside a slow cluster. `ignored` are the flags that the program
    said it does not know, in an earlier start.
    """

    job: Job
    model: str
    warmup: int
    runs: int
    threads: int
    fast_cores: int
    profile: bool = False
    ignored: frozenset[str] = frozenset()


class Tool(NamedTuple):
    """A vendor's benchmark program. `_logs` reads what it prints.

    `files` is the name that the model gets on the device, or a function that names all the files
    to upload, the model first. A program that does not `warm_up` times those runs with the others.
    `ignored_flags` is a pattern whose group is the flags that the program says it does not know.
    `silent` is the remedy for one that prints no time.
    """

    name: str
    files: str | Callable[[Job, Path], dict[str, Path]]
    flags: Callable[[Invocation], list[str]]
    warms_up: bool = True
    times_layers: bool = False
    prefers_float16: bool = False
    ignored_flags: str | None = None
    note: str = ""
    silent: str = "Check that it is the right program."


def plan_run(job: Job) -> Run:
    """Return what is known of a run before it starts."""
    target = job.target
    files = [*job.files, *(file for part in job.parts.values() for file in part)]
    files = files or ([job.loaded.path] if job.loaded.path else [])
    return Run(
        model=job.loaded.name,
        runtime=target.runtime,
        device=target.device,
        threads=target.threads,
        batch=job.batch or job.loaded.source.batch or _find_batch(job.feeds),
        precision=job.precision,
        file_bytes=sum(file.stat().st_size for file in files) or None,
        notes=job.loaded.notes + job.notes,
        warnings=job.warnings,
        provider=target.provider,
        placement=job.placement,
        size=job.loaded.source.size,
        generation=job.generation,
    )


def _find_batch(feeds: Feeds) -> int | None:
    """Return None for 3xHxW: an exported detector's image can't be told from a batch of three."""
    shape = next((array.shape for array in feeds.values() if getattr(array, "ndim", 0)), None)
    return None if shape is None or (len(shape), shape[0]) == (3, 3) else int(shape[0])


def update_run(run: Run, fields: RunFields) -> Run:
    """Set fields of a run. Notes, warnings and the environment add up; None replaces nothing."""
    changes = {name: value for name, value in fields.items() if value is not None}
    for name in changes.keys() & {"notes", "warnings"}:
        changes[name] = tuple(dict.fromkeys((*getattr(run, name), *changes[name])))
    if run.generation and (speed := changes.get("generation")):
        samples = {phase: tuple(times) for phase, times in speed["samples_us"].items()}
        changes["generation"] = replace(run.generation, **{**speed, "samples_us": samples})
    changes["environment"] = {**run.environment, **changes.get("environment", {})}
    return replace(run, **changes)
