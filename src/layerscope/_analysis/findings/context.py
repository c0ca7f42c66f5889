"""What the rules look at, and the arithmetic of shares and savings that they share."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from math import fsum
from typing import NamedTuple

from layerscope._analysis.adjacency import Adjacency
from layerscope._analysis.chips import Chip, as_precision
from layerscope._analysis.decoder_parts import classify_operators
from layerscope._analysis.findings.commands import Commands
from layerscope._analysis.roofline import whole_us
from layerscope._base import units as units
from layerscope._records import Effect, Finding, Graph, Kernel, Op, PartName, Run, Traits

OWN_RULE = "this run's own times"
MOST_NAMES = 3


class RewriteMatch(NamedTuple):
    """A rewrite of `optimize` that matches the model `places` times, and changes these `nodes`.

    One that `fuses` gains nothing if the runtime already runs each place as one kernel. One that
    is `optional` needs a newer opset or operators of one runtime, so only `flags` make it.
    """

    name: str
    advice: str
    flags: tuple[str, ...]
    nodes: frozenset[str]
    places: int
    fuses: bool = False
    optional: bool = False


class RunContext:
    """One run, as the rules see it. A model that was not run has an untimed kernel per operator.

    Rules refer to kernels by their indices in `kernels`. If a log has only totals by operator
    type, each total stands for a kernel and `ordered` is False. `graph` is given only if the
    kernels are matched to it. `run_index` is the run's index in the report, and `commands` is
    None for a model that `optimize` and `export` can't take.
    """

    def __init__(
        self,
        run: Run,
        traits: Traits,
        run_index: int | None = None,
        graph: Graph | None = None,
        chip: Chip | None = None,
        commands: Commands | None = Commands(),  # noqa: B008 (a tuple)
        rewrites: Sequence[RewriteMatch] = (),
    ) -> None:
        self.run, self.run_index, self.graph, self.chip = run, run_index, graph, chip
        self.traits, self.commands, self.rewrites = traits, commands, rewrites
        self.ordered = not run.op_totals or (bool(run.kernels) and not run.partial)
        self.partial = run.partial and self.ordered
        self.kernels = run.kernels if self.ordered else _kernels_from_totals(run)
        self.precision = as_precision(run.precision)
        self.sum_us = self.time(range(len(self.kernels)))
        self.timed = self.sum_us > 0
        self.whole_us = whole_us(run)
        self.phase = run.generation.phase if run.generation else None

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
    def adjacency(self) -> Adjacency | None:
        return Adjacency(self.graph) if self.graph else None

    @cached_property
    def parts(self) -> list[PartName]:
        """For a phase of a generation, the part of the transformer that each operator is in."""
        return classify_operators(self.graph, self.phase != "encoder") if self.graph else []

    @cached_property
    def _by_operator(self) -> dict[int, list[int]]:
        indices: dict[int, list[int]] = {}
        for index, kernel in enumerate(self.kernels):
            if kernel.operators:
                indices.setdefault(kernel.operators[0], []).append(index)
        return indices

    def kernels_of(self, operators: Iterable[int]) -> list[int]:
        """The kernels whose main operator has one of these indices in the graph."""
        return [index for op in operators for index in self._by_operator.get(op, ())]

    def operator(self, kernel: Kernel) -> Op | None:
        return self.graph.ops[kernel.operators[0]] if self.graph and kernel.operators else None

    def select(self, test: Callable[[Kernel], object]) -> list[int]:
        return [index for index, kernel in enumerate(self.kernels) if test(kernel)]

    def time(self, indices: Iterable[int]) -> float:
        return fsum(self.kernels[index].time_us or 0 for index in indices)

    def share(self, indices: Iterable[int]) -> float:
        return self.share_of(self.time(indices))

    def share_of(self, time_us: float) -> float:
        """The share of the kernels' sum, or of the printed total if rows are missing."""
        total = max(self.whole_us or 0, self.sum_us) if self.partial else self.sum_us
        return time_us / total if total else 0.0

    def is_significant(self, indices: Sequence[int], least: float) -> bool:
        """Whether these kernels take the share `least`. In an untimed run, whether they exist."""
        return bool(indices) and (not self.timed or self.share(indices) >= least)

    def is_mostly(self, indices: Sequence[int], pattern: str) -> bool:
        """Whether the kernels whose type matches `pattern` take most of these kernels' time."""
        types = {n: (self.kernels[n].op or self.kernels[n].name).lower() for n in indices}
        matching = [n for n in indices if re.search(pattern, types[n])]
        return not pattern or self.time(matching) > self.time(indices) / 2

    def describe_time(self, indices: Sequence[int]) -> str:
        """Such as "685 ms (19.3% of the time)"."""
        whole = "the rows shown" if self.partial and not self.whole_us else "the time"
        share = units.percent(self.share(indices))
        return f"{units.duration(self.time(indices))} ({share} of {whole})"

    def time_suffix(self, indices: Sequence[int]) -> str:
        """The end of a sentence of evidence: ": 685 ms (19.3% of the time)", if it is known."""
        return f": {self.describe_time(indices)}" if self.timed else ""

    def count_layers(self, indices: Iterable[int]) -> int:
        """A row of a summary stands for as many layers as it has calls."""
        is_summary = self.traits.counts_calls or not self.ordered
        return sum(self.kernels[index].calls if is_summary else 1 for index in indices)

    def count_suffix(self, indices: Iterable[int], noun: str) -> str:
        """Such as " in 72 layers". It is empty if a log's totals have no counts."""
        count = self.count_layers(indices)
        return f" in {units.plural(count, noun)}" if count else ""

    def describe_types(self, indices: Iterable[int]) -> str:
        """The operator types, the costliest first."""
        ranked = sorted(indices, key=lambda index: -(self.kernels[index].time_us or 0))
        found = list(dict.fromkeys(type_name(self.kernels[index]) for index in ranked))
        return ", ".join(found[:MOST_NAMES]) + (" and others" if len(found) > MOST_NAMES else "")

    def with_conversions(self, indices: Iterable[int]) -> set[int]:
        """Add the copies that the runtime inserted next to these kernels, which may go too."""
        found = set(indices)
        for step in (-1, 1) if self.ordered else ():
            for index in sorted(found):
                near = index + step
                while 0 <= near < len(self.kernels) and near not in found:
                    if not is_conversion(self.kernels[near]):
                        break
                    found.add(near)
                    near += step
        return found

    def make_finding(
        self,
        rule: str,
        indices: Sequence[int],
        *,
        message: str,
        advice: str,
        effect: Effect,
        source: str,
        saving_us: float | None,
        flags: Sequence[str] | None = None,
        removes_macs: bool = False,
    ) -> Finding:
        """Build a finding that saves `saving_us` at most. `optimize` applies it with `flags`."""
        saving = self._limit_saving(saving_us, same_work=effect != "calibrate" and not removes_macs)
        whole = self.whole_us or 0
        layers = (self.kernels[index].layers[:1] for index in indices)
        for own in self.traits.advice:
            if own.rule == rule and self.is_mostly(indices, own.operators):
                advice, source = own.text or advice, own.source or source
                effect = own.effect or effect
                break
        return Finding(
            rule,
            message,
            advice,
            saving,
            effect,
            source,
            max_speedup=whole / (whole - saving) if saving and saving < whole else None,
            command=self.commands.optimize(*flags) if self.commands and flags is not None else None,
            layers=tuple(dict.fromkeys(path for first in layers for path in first)),
            run=self.run_index,
            kernels=tuple(indices) if self.ordered and self.run_index is not None else (),
        )

    def _limit_saving(self, saving_us: float | None, same_work: bool) -> float | None:
        """Keep a saving within what the run can lose. It is unknown if rows are missing."""
        if not saving_us or self.partial:
            return None
        if not self.whole_us:
            return saving_us
        if self.run.samples_us and self.timed:
            saving_us *= min(self.whole_us / self.sum_us, 1)  # profiling slows the kernels
            bound = self.run.roofline
            needed = bound.min_latency_us if bound and bound.limit == "compute" else None
            if same_work and needed and needed < self.whole_us:
                saving_us = min(saving_us, self.whole_us - needed)
        return min(saving_us, self.whole_us)


def is_boundary(kernel: Kernel) -> bool:
    """Whether a kernel only passes the model's inputs or outputs, which no change removes."""
    return kernel.op in ("InputOperator", "OutputOperator", "feed", "fetch")


def is_conversion(kernel: Kernel) -> bool:
    return kernel.inserted and not is_boundary(kernel)


def type_name(kernel: Kernel) -> str:
    if kernel.op and kernel.op != "unknown":
        return kernel.op
    return "reformat" if kernel.inserted else kernel.function or kernel.kind


def _kernels_from_totals(run: Run) -> tuple[Kernel, ...]:
    return tuple(
        Kernel(row.op, row.op, row.kind, row.time_us, function=row.function, calls=row.count or 0)
        for row in run.op_totals
    )
