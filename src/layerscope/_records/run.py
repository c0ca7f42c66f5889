"""What was measured, here or in a vendor's log: the `runs[]` of a report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import fsum
from typing import Literal

from layerscope._base.units import plural
from layerscope._records.generation import Generation
from layerscope._records.model import Kind, Shape
from layerscope._records.normality import Verdict
from layerscope._records.placement import Placement

NO_RUNTIME = "unknown"  # of a model that failed before its own runtime was known

Against = Literal["labels", "reference"]


@dataclass(frozen=True, slots=True)
class Latency:
    """Microseconds for one inference. `spread` is the interquartile range."""

    median: float | None = None
    p90: float | None = None
    mean: float | None = None
    min: float | None = None
    max: float | None = None
    spread: float | None = None

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Latency":
        if not samples:
            return cls()
        ordered = sorted(samples)
        return cls(
            median=_quantile(ordered, 0.5),
            p90=_quantile(ordered, 0.9),
            mean=fsum(ordered) / len(ordered),
            min=ordered[0],
            max=ordered[-1],
            spread=_quantile(ordered, 0.75) - _quantile(ordered, 0.25),
        )


def _quantile(ordered: Sequence[float], share: float) -> float:
    below, part = divmod(share * (len(ordered) - 1), 1)
    low, high = ordered[int(below)], ordered[min(int(below) + 1, len(ordered) - 1)]
    return low + (high - low) * part


@dataclass(frozen=True, slots=True)
class Kernel:
    """What a runtime timed as one piece. `time_us` covers all its `calls` in one inference.

    `function` names the activation ("mish") of a kernel that is, or is a part of, one. `unit` is
    where it ran ("CPU", "NPU", "GPU"). `details` holds a source's further columns.

    Joining a model fills in `layers` (the main operator's first: it is charged the time),
    `operators` (places in the model's list, likewise) and the costs. An `inserted` kernel is the
    runtime's own, such as a layout change. A roofline fills in `bound` and `efficiency`.
    """

    name: str
    op: str | None
    kind: Kind
    time_us: float | None
    layers: tuple[str, ...] = ()
    function: str | None = None
    unit: str | None = None
    calls: int = 1
    inserted: bool = False
    dtype: str | None = None
    input_shapes: tuple[Shape | None, ...] = ()
    output_shapes: tuple[Shape | None, ...] = ()
    cycles: int | None = None
    details: Mapping[str, float | str] = field(default_factory=dict)
    operators: tuple[int, ...] = ()
    macs: int | None = None
    flops: int | None = None
    bytes_moved: int | None = None
    bound: str | None = None
    efficiency: float | None = None


@dataclass(frozen=True, slots=True)
class OpTotal:
    """A row of the per-operator-type table that a log printed, for one inference."""

    op: str
    kind: Kind
    time_us: float
    count: int | None = None
    function: str | None = None


@dataclass(frozen=True, slots=True)
class Roofline:
    """The peak rates of a chip, and the shortest time that they allow a model.

    `limit` is the rate that sets that time, "compute" or "memory". `distance` is the run's time
    over it. `doubt` says why the distance can't show whether the run is normal. The rates are
    those of all `cores` of an NPU, of which a model gets one unless it asks for more.
    """

    chip: str
    precision: str | None
    peak_flops_per_s: float | None
    peak_bytes_per_s: float | None
    source: str
    min_latency_us: float | None = None
    macs: int | None = None
    limit: str | None = None
    distance: float | None = None
    doubt: str | None = None
    cores: int = 1
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Accuracy:
    """A metric from 0 to 1 on the user's samples, with its 95% interval.

    It is measured `against` their labels, or else against the answers of the original model.
    """

    metric: str
    value: float
    low: float
    high: float
    samples: int
    against: Against


@dataclass(frozen=True, slots=True)
class Run:
    """One model on one runtime and device.

    `samples_us` are the raw whole-model times with profiling off, in order; they were taken in
    turn with other runs', `round_sizes` at a time. `reported_total_us` is the whole-model time
    that a log printed. `partial` says that kernels are missing, and `unread_lines` counts the lines
    of a log's table that could not be read. `environment` holds versions and hardware.
    `precision` is a dtype name, such as "float16". `noisy` says that the machine was busy or noisy.
    `audio_us` is the length of the sound that one run reads or makes, and `real_time_factor` is
    the latency over that length.
    """

    model: str
    runtime: str
    device: str | None = None
    threads: int | None = None
    batch: int | None = None
    precision: str | None = None
    latency_us: Latency = Latency()
    reported_total_us: float | None = None
    load_us: float | None = None
    first_run_us: float | None = None
    file_bytes: int | None = None
    peak_memory_bytes: int | None = None
    gpu_memory_bytes: int | None = None
    error: str | None = None
    kernels: tuple[Kernel, ...] = ()
    op_totals: tuple[OpTotal, ...] = ()
    partial: bool = False
    noisy: bool = False
    unread_lines: int = 0
    roofline: Roofline | None = None
    accuracy: Accuracy | None = None
    verdict: Verdict | None = None
    generation: Generation | None = None
    samples_us: tuple[float, ...] = ()
    round_sizes: tuple[int, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    provider: str | None = None
    placement: Placement | None = None
    size: int | None = None
    within_budget: bool | None = None
    audio_us: float | None = None
    real_time_factor: float | None = None

    @property
    def kernel_sum_us(self) -> float | None:
        times = [kernel.time_us for kernel in self.kernels if kernel.time_us is not None]
        return fsum(times) if times else None

    @property
    def total_us(self) -> float | None:
        """The best whole-model time that there is: measured, else printed."""
        known = (self.latency_us.median, self.reported_total_us, self.latency_us.mean)
        return next((time for time in known if time is not None), None)


def describe_run(run: Run) -> str:
    """Such as "onnxruntime (cpu, 2 threads, batch 8, float32)"."""
    threads = plural(run.threads, "thread") if run.threads else None
    batch = f"batch {run.batch}" if run.batch and run.batch > 1 else None
    size = f"size {run.size}" if run.size else None
    lengths = _describe_lengths(run.generation) if run.generation else ()
    known = (run.provider or run.device, threads, batch, size, *lengths, run.precision)
    remote = run.device if run.provider and run.device != "cpu" else None
    details = ", ".join(filter(None, (remote, *known)))
    return f"{run.runtime} ({details})" if details else run.runtime


def _describe_lengths(generation: Generation) -> list[str]:
    context = None if generation.phase else generation.context
    lengths = {"context": context, "prompt": generation.prompt_tokens}
    return [f"{name} {tokens}" for name, tokens in lengths.items() if tokens]


def format_share(share: float) -> str:
    """Format an accuracy, with more digits near 100%. Only a perfect one is shown as 100%."""
    if 0.9999 < share < 1 - 1e-7:
        return "99.99%"
    return f"{share:.2%}" if 0.99 < share < 1 - 1e-7 else f"{share:.1%}".replace("100.0", "100")


def describe_accuracy(accuracy: Accuracy) -> str:
    """Such as "top1 is 97.5% (95.9% to 98.5%) on 600 samples"."""
    name = accuracy.metric + " agreement with the original" * (accuracy.against == "reference")
    value, low, high = map(format_share, (accuracy.value, accuracy.low, accuracy.high))
    return f"{name} is {value} ({low} to {high}) on {plural(accuracy.samples, 'sample')}"


def kernel_title(kernel: Kernel) -> str:
    """The layer that is charged its time, or else its own name."""
    return (kernel.layers and kernel.layers[0]) or kernel.name


def run_title(run: Run) -> str:
    """Tells a run from the others of its table."""
    return run.model if run.runtime == NO_RUNTIME else f"{run.model} on {describe_run(run)}"
