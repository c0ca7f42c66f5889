"""What the rules look at, and the arithmetic of shares and savings that they have in common."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from math import fsum

from layerscope._analysis.chips import Chip, as_precision
from layerscope._analysis.patterns import Links
from layerscope._analysis.roofline import whole_us
from layerscope._base import units as units
from layerscope._records import Effect, Finding, Graph, Kernel, Op, Run

OPTIMIZE = "layerscope optimize MODEL -o OUT.onnx"
OWN_RULE = "this run's own times"
MOST_NAMES = 3
KNOCK_ON = 0.3
"""The kernels that stay speed up too, as their data stays in cache. A measured run's saving allows
for that with this share of itself, or of the time that could still go if that is less."""
OTHER_RUN = 1.05
"""A log's latency that is this far above its rows' total is of slower runs, which save more."""


class RunContext:
    """One run. A model that was not run has a kernel for each operator, with no times.

    Rules speak of kernels by their numbers in `kernels`. Those are the run's own, unless a log
    has only its totals by operator type: each total then stands as a kernel, and `ordered` is
    False. `graph` is given only where the kernels are joined to it. `number` is the run's place
    in the report, and `optimize` the start of the command that applies a change, if any can.
    """

    def __init__(
        self,
        run: Run,
        number: int | None = None,
        graph: Graph | None = None,
        chip: Chip | None = None,
        optimize: str | None = OPTIMIZE,
    ) -> None:
        self.run, self.number, self.graph, self.chip = run, number, graph, chip
        self.optimize = optimize
        self.ordered = not run.op_totals or (bool(run.kernels) and not run.partial)
        self.partial = run.partial and self.ordered
        self.kernels = run.kernels if self.ordered else _from_totals(run)
        self.precision = as_precision(run.precision)
        self.sum_us = self.time(range(len(self.kernels)))
        self.timed = self.sum_us > 0
        self.whole_us = whole_us(run)

    @cached_property
    def unit(self) -> str:
        """Where the model is meant to run: "NPU", "GPU" or "CPU"."""
        seen = {kernel.unit for kernel in self.kernels} | {(self.run.device or "").upper()[:4]}
        if self.chip and not self.chip.measured:
            seen.add(self.chip.unit)
        if seen & {"NPU", "DLA", "DSP", "TPU", "NNAP", "NNAPI"}:
            return "NPU"
        return "GPU" if seen & {"GPU", "CUDA"} else "CPU"

    @cached_property
    def links(self) -> Links | None:
        return Links(self.graph) if self.graph else None

    @cached_property
    def _by_operator(self) -> dict[int, list[int]]:
        numbers: dict[int, list[int]] = {}
        for number, kernel in enumerate(self.kernels):
            if kernel.operators:
                numbers.setdefault(kernel.operators[0], []).append(number)
        return numbers

    def running(self, places: Iterable[int]) -> list[int]:
        """The kernels whose main operator is at one of these places in the graph."""
        return [number for place in places for number in self._by_operator.get(place, ())]

    def operator(self, kernel: Kernel) -> Op | None:
        return self.graph.ops[kernel.operators[0]] if self.graph and kernel.operators else None

    def where(self, test: Callable[[Kernel], object]) -> list[int]:
        return [number for number, kernel in enumerate(self.kernels) if test(kernel)]

    def time(self, numbers: Iterable[int]) -> float:
        return fsum(self.kernels[number].time_us or 0 for number in numbers)

    def share(self, numbers: Iterable[int]) -> float:
        return self.share_of(self.time(numbers))

    def share_of(self, time_us: float) -> float:
        """Of the kernels' sum; of the printed total where rows are missing and there is one."""
        total = max(self.whole_us or 0, self.sum_us) if self.partial else self.sum_us
        return time_us / total if total else 0.0

    def matters(self, numbers: Sequence[int], least: float) -> bool:
        """Without times, being there is all that can be asked."""
        return bool(numbers) and (not self.timed or self.share(numbers) >= least)

    def cost(self, numbers: Sequence[int]) -> str:
        """Such as "685 ms (19.3% of the time)"."""
        whole = "the rows shown" if self.partial and not self.whole_us else "the time"
        share = units.percent(self.share(numbers))
        return f"{units.duration(self.time(numbers))} ({share} of {whole})"

    def spent(self, numbers: Sequence[int]) -> str:
        """The end of a sentence of evidence: ": 685 ms (19.3% of the time)", if it is known."""
        return f": {self.cost(numbers)}" if self.timed else ""

    def within(self, numbers: Iterable[int], noun: str) -> str:
        """Such as " in 72 layers"; nothing where a log's totals come without counts."""
        count = sum(1 if self.ordered else self.kernels[number].calls for number in numbers)
        return f" in {units.plural(count, noun)}" if count else ""

    def names(self, numbers: Iterable[int]) -> str:
        """The operator types, the costliest first."""
        ranked = sorted(numbers, key=lambda number: -(self.kernels[number].time_us or 0))
        found = list(dict.fromkeys(_type_name(self.kernels[number]) for number in ranked))
        return ", ".join(found[:MOST_NAMES]) + (" and others" if len(found) > MOST_NAMES else "")

    def with_conversions(self, numbers: Iterable[int]) -> set[int]:
        """With the copies that the runtime put next to them, which may go when they do."""
        found = set(numbers)
        for step in (-1, 1) if self.ordered else ():
            for number in sorted(found):
                near = number + step
                while 0 <= near < len(self.kernels) and near not in found:
                    if not is_conversion(self.kernels[near]):
                        break
                    found.add(near)
                    near += step
        return found

    def finding(
        self,
        rule: str,
        numbers: Sequence[int],
        *,
        message: str,
        advice: str,
        effect: Effect,
        source: str,
        saving_us: float | None,
        flags: str | None = None,
    ) -> Finding:
        """`saving_us` is the most kernel time that the advice can remove; `flags` apply it."""
        saving = self._of_whole(saving_us, len(self.with_conversions(numbers)))
        whole = self.whole_us or 0
        layers = (self.kernels[number].layers[:1] for number in numbers)
        return Finding(
            rule,
            message,
            advice,
            saving,
            effect,
            source,
            max_speedup=whole / (whole - saving) if saving and saving < whole else None,
            command=None if flags is None else self.optimize and f"{self.optimize} {flags}".strip(),
            layers=tuple(dict.fromkeys(path for first in layers for path in first)),
            run=self.number,
            kernels=tuple(numbers) if self.ordered and self.number is not None else (),
        )

    @property
    def _room_us(self) -> float:
        """The time that is not needed for the model's products at the device's peak rate."""
        roofline = self.run.roofline
        needed = roofline.min_latency_us if roofline and roofline.limit == "compute" else None
        return (self.whole_us or 0) - (needed or 0)

    def _of_whole(self, saving_us: float | None, kernels: int) -> float | None:
        """Rows that are missing could hold more, so a partial log bounds nothing.

        A latency measured without profiling may exceed the kernels' sum, by a cost for each
        kernel or by a slower machine. The larger of these two parts of it may go too.
        """
        if not saving_us or self.partial:
            return None
        if not self.whole_us:
            return saving_us
        if self.run.samples_us and self.timed:
            part = max(saving_us / self.sum_us, kernels / len(self.kernels))
            saving_us += max(self.whole_us - self.sum_us, 0) * part
            saving_us += KNOCK_ON * max(min(saving_us, self._room_us - saving_us), 0)
            saving_us = min(saving_us, self._room_us) if self._room_us > 0 else saving_us
        elif self.whole_us > OTHER_RUN * (printed := self.run.reported_total_us or self.whole_us):
            saving_us *= self.whole_us / printed
        return min(saving_us, self.whole_us)


def is_boundary(kernel: Kernel) -> bool:
    """Handing over the model's inputs and outputs, which no change to the graph removes."""
    return kernel.op in ("InputOperator", "OutputOperator", "feed", "fetch")


def is_conversion(kernel: Kernel) -> bool:
    return kernel.inserted and not is_boundary(kernel)


def _type_name(kernel: Kernel) -> str:
    if kernel.op and kernel.op != "unknown":
        return kernel.op
    return "reformat" if kernel.inserted else kernel.function or kernel.kind


def _from_totals(run: Run) -> tuple[Kernel, ...]:
    return tuple(
        Kernel(one.op, one.op, one.kind, one.time_us, function=one.function, calls=one.count or 0)
        for one in run.op_totals
    )
